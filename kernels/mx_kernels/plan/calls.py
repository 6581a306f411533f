"""Remembers what an operator does for each signature, so that a call only allocates and launches.

A signature holds all that the checks and the choice of kernels read: shapes, dtypes, devices and settings, and never a
tensor. A call that fails its checks is not remembered.
"""

import functools
import importlib
import math
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from mx_kernels.backends import Operands, aligned, allocator, on_device
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED

MAX_REMEMBERED = 1 << 14
_calls: dict[Hashable, Callable[..., Any]] = {}
find = _calls.get


def remember(signature: Hashable, call: Callable[..., Any]) -> Callable[..., Any]:
    """Each M has its own signature. Dropping them loses no kernel, so it is safe while a graph is being captured."""
    if len(_calls) >= MAX_REMEMBERED:
        _calls.clear()
    _calls[signature] = call
    return call


def forget() -> None:
    """Makes later calls decide everything again."""
    _calls.clear()
    dispatch.plan.cache_clear()
    dispatch.buckets.cache_clear()


def _converter(payload: Tensor, layout: str, wanted: str) -> Callable[[Tensor, Tensor], reference.Quantized]:
    """Puts an activation in the layout that a backend reads. A compiled graph has its producer write that directly."""
    if wanted == FOLDED:
        kernels = importlib.import_module("mx_kernels.backends.triton") if payload.is_cuda else reference
        return functools.partial(kernels.fold, layout=layout)
    if layout == FOLDED:
        raise ValueError(f"layout={layout!r} cannot be converted to {wanted}")
    return lambda data, scales: (
        data,
        reference.arrange_scales(reference.row_major_scales(data, scales, layout), wanted),
    )


def gemm(
    payload: Tensor, layout: str, weight: Tensor, weight_layout: str, out: Tensor, backend: str, options: Options
) -> Callable[..., Tensor]:
    """The ``gemm`` operator, as a function of its five tensors, for checked arguments and a result like these."""
    m, n, allocate = math.prod(out.shape[:-1]), out.shape[-1], allocator(out)
    problem = dispatch.problem_of(machine.device_arch(out.device), payload, weight, weight_layout, n, out.dtype)
    plan = dispatch.plan(problem, options, out.device)
    if out.numel() == 0:
        return lambda *tensors: allocate()
    launch, wanted = plan.at(m, backend), plan.buckets.high.layout or layout
    convert, merge = _converter(payload, layout, wanted) if wanted != layout else None, out.dim() != 2

    def call(payload: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None) -> Tensor:
        if convert:
            payload, scales = convert(payload, scales)
        payload, scales = aligned(payload), scales.contiguous()
        out = rows = allocate()
        if merge:
            payload, rows = payload.view(m, -1), out.view(m, n)
            scales = scales.view(m, -1) if wanted in (FOLDED, "row_major") else scales
        bias = None if bias is None else bias.contiguous()
        launch(Operands(payload, scales, wanted, aligned(weight), aligned(weight_scales), weight_layout, bias, rows))
        return out

    return on_device(out.device, call)

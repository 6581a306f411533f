"""Remembers what an operator does for each signature, so that a call only allocates and launches.

A signature holds all that the checks and the choice of kernels read: shapes, strides, dtypes, devices and settings, and
never a tensor or an address. A call that fails its checks is not remembered.
"""

import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from mx_kernels.backends import Fused, Operands, Problem, aligned, aligned_weight, allocator
from mx_kernels.backends.hopper.layout import shifts_of
from mx_kernels.build import machine
from mx_kernels.plan import dispatch, tuning
from mx_kernels.plan.options import Options
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED, format_of

MAX_REMEMBERED = 1 << 14
_calls: dict[Hashable, Callable[..., Any]] = {}
find = _calls.get
_sites: list["Sites"] = []


def remember(signature: Hashable, call: Callable[..., Any]) -> Callable[..., Any]:
    """Each M has its own signature. Dropping them loses no kernel, so it is safe while a graph is being captured."""
    if len(_calls) >= MAX_REMEMBERED:
        _calls.clear()
    _calls[signature] = call
    return call


class Sites(dict[Hashable, Callable[..., Any]]):
    """An operator's calls, by keys that stand for whole signatures. Generated code has those at no cost."""

    def __init__(self, bind: Callable[..., Callable[..., Any]]) -> None:
        self.bind = bind
        _sites.append(self)

    def __missing__(self, key: Hashable) -> Callable[..., Any]:
        def first(*arguments: object) -> Any:
            if len(self) >= MAX_REMEMBERED:
                self.clear()
            call = self[key] = self.bind(*arguments)
            return call(*arguments)

        return first


def forget() -> None:
    """Makes later calls decide everything again."""
    for remembered in (_calls, *_sites):
        remembered.clear()
    dispatch.forget()


tuning.on_change.append(forget)


def _converter(payload: Tensor, layout: str, wanted: str) -> Callable[[Tensor, Tensor, Tensor], reference.Quantized]:
    """Puts an activation in the layout that a backend reads, given the weight's scales.

    A compiled graph has its producer write that directly.
    """
    if wanted == FOLDED:
        kernels = importlib.import_module("mx_kernels.backends.triton") if payload.is_cuda else reference
        k = payload.shape[-1] * format_of(payload).per_byte
        return lambda data, scales, weight_scales: kernels.fold(data, scales, layout, shifts_of(weight_scales, k))
    if layout == FOLDED:
        raise ValueError(f"layout={layout!r} cannot be converted to {wanted}")
    return lambda data, scales, weight_scales: (
        data,
        reference.arrange_scales(reference.row_major_scales(data, scales, layout), wanted),
    )


def _gemm(
    plan: dispatch.Plan, backend: str, tensors: Sequence[Any], layout: str, weight_layout: str, out: Tensor
) -> Callable[..., Tensor]:
    m, n, allocate = math.prod(out.shape[:-1]), out.shape[-1], allocator(out)
    if out.numel() == 0:
        return lambda *arguments: allocate()
    launch, wanted = plan.at(m, backend), plan.buckets.wanted(weight_layout) or layout
    convert, merge = _converter(tensors[0], layout, wanted) if wanted != layout else None, out.dim() != 2

    def general(
        payload: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, *settings: object
    ) -> Tensor:
        weight, weight_scales = aligned_weight(weight), aligned_weight(weight_scales)
        if convert:
            payload, scales = convert(payload, scales, weight_scales)
        payload, scales = aligned(payload), scales.contiguous()
        out = rows = allocate()
        if merge:
            payload, rows = payload.view(m, -1), out.view(m, n)
            scales = scales.view(m, -1) if wanted in (FOLDED, "row_major") else scales
        bias = None if bias is None else bias.contiguous()
        launch(Operands(payload, scales, wanted, weight, weight_scales, weight_layout, bias, rows))
        return out

    ready = not convert and n % 8 == 0 and all(each is None or each.is_contiguous() for each in tensors)
    if not ready or (direct := plan.direct(m, backend, getattr(tensors[4], "dtype", None))) is None:
        return general

    def call(
        payload: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, *settings: object
    ) -> Tensor:
        x, w, w_scales = payload.data_ptr(), weight.data_ptr(), weight_scales.data_ptr()
        if (x | w | w_scales) & 15:
            return general(payload, scales, weight, weight_scales, bias)
        out = allocate()
        direct(x, scales.data_ptr(), w, w_scales, 0 if bias is None else bias.data_ptr(), out.data_ptr())
        return out

    return call


def problem(payload: Tensor, weight_format: str, weight_layout: str, out: Tensor) -> Problem:
    """The problem of the ``gemm`` operator's arguments, and its result."""
    arch = machine.device_arch(out.device)
    return dispatch.problem_of(arch, payload, weight_format, weight_layout, out.shape[-1], out.dtype)


def gemm(
    problem: Problem, tensors: Sequence[Any], layout: str, out: Tensor, backend: str, options: Options
) -> Callable[..., Tensor]:
    """The ``gemm`` operator, for five checked tensors and a result like these. Their device must be current."""
    return _gemm(dispatch.plan(problem, options, out.device), backend, tensors, layout, problem.weight_layout, out)


def fused_gemm(
    problem: Fused, tensors: Sequence[Any], layout: str, out: Tensor, backend: str, options: Options
) -> Callable[..., Tensor] | None:
    """Like ``gemm``, or None if separate kernels are faster at this M. Either way, any other M is ready afterwards."""
    (plan, spans), m = dispatch.fused_plan(problem, options, out.device), math.prod(out.shape[:-1])
    if not any(m in span for span in spans) or backend not in ("auto", plan.buckets.at(m).name):
        return None
    return _gemm(plan, backend, tensors, layout, problem.weight_layout, out)

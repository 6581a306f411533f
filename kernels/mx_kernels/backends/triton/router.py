"""One kernel before a layer of experts: it adds the residual, applies RMSNorm, and gives the router's logits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mx_kernels.backends import aligned, aligned_weight, allocator
from mx_kernels.backends.triton import launch
from mx_kernels.backends.triton.producer_kernels import _round_to
from mx_kernels.spec.formats import ceil_div

GROUP = 4
"""The experts of one program, which holds their weights in registers."""
MOST_LOGITS = 4096
"""Each token reads the whole weight again. So a batch with more logits than this has only its norm from the kernel."""


@triton.jit
def mx_norm_and_route(
    normed: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    experts: tl.tensor,
    biased: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """A token's programs all compute its norm, and the first stores it. With no ``GROUP`` that is all."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, triton.next_power_of_2(K))
    exists, place = column < K, token * K + column
    gains = tl.load(gain + column, exists, 0.0)
    if GROUP > 0:
        expert = group * GROUP + tl.arange(0, GROUP)
        weights = tl.load(weight + expert[:, None] * K + column, (expert < experts)[:, None] & exists, 0.0)
        biases = tl.load(bias + expert, expert < biased, 0.0)
    if SM >= 90:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()

    sums = tl.load(x + place, exists, 0.0).to(tl.float32) + tl.load(residual + place, exists, 0.0).to(tl.float32)
    values = sums * tl.rsqrt(tl.sum(sums * sums) * (1.0 / K) + eps) * gains.to(tl.float32)
    values = _round_to(values, normed.dtype.element_ty, SM)
    tl.store(total + place, sums, exists & (group == 0))
    tl.store(normed + place, values, exists & (group == 0))
    if GROUP > 0:
        products = tl.sum(weights.to(tl.float32) * values, 1)
        tl.store(logits + token * experts + expert, products + biases.to(tl.float32), expert < experts)


def variants(dtype: torch.dtype, k: int) -> list[launch.Variant]:
    """For the norm alone, and with the logits."""
    pointer = f"*{launch.TYPES[dtype]}"
    signature = *[f"{pointer}:16"] * 6, pointer, pointer, "i32", "i32", "fp32"
    warps = ceil_div(triton.next_power_of_2(k), 512)
    return [
        launch.Variant(mx_norm_and_route, signature, (k, each), warps, dependent_launch=True) for each in (0, GROUP)
    ]


def normalizer(x: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    """The ``add_rms_norm`` operator for tokens like these. The kernel just before must not write its gain."""
    (tokens, k), new_rows = x.shape, allocator(x)
    norm = launch.load(variants(x.dtype, k)[0], x.device)

    def call(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = new_rows(), new_rows()
        held = normed, total, aligned(x), aligned(residual), aligned_weight(gain)
        norm((tokens, 1, 1), *[each.data_ptr() for each in held], 0, 0, 0, 0, 0, eps)
        return normed, total

    return call


def router(x: Tensor, experts: int) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The ``norm_and_route`` operator for tokens like these. The kernel just before must not write its parameters."""
    (tokens, k), new_rows, new_logits = x.shape, allocator(x), allocator(x.new_empty(len(x), experts))
    norm, both = normalizer(x), launch.load(variants(x.dtype, k)[1], x.device)

    def apart(
        x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed, total = norm(x, residual, gain, eps)
        return normed, total, F.linear(normed, weight, bias)

    def joined(
        x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed, total, logits = new_rows(), new_rows(), new_logits()
        parameters, biased = ((gain, weight, gain), 0) if bias is None else ((gain, weight, bias), experts)
        held = normed, total, aligned(x), aligned(residual), *map(aligned_weight, parameters), logits
        both((tokens, ceil_div(experts, GROUP), 1), *[each.data_ptr() for each in held], experts, biased, eps)
        return normed, total, logits

    return joined if tokens * experts <= MOST_LOGITS else apart

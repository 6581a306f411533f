"""Chooses each token's experts from a router's logits, in a kernel that overlaps the one before and the one after."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from mx_kernels.backends.triton import launch

WIDTHS = (32, 128, 256, 512)
"""The most experts of each variant. One warp holds a token's logits."""
MOST_SLOTS = 32


@triton.jit
def mx_choose_experts(
    weights: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    padding: tl.tensor,
    has_padding: tl.tensor,
    stride: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    renormalize: tl.tensor,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Shares are never negative, so their bits keep their order, and a warp finds the largest in one instruction."""
    if SM >= 90:  # Any earlier, the experts' blocks would crowd onto the few multiprocessors that a GEMM leaves free.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    token, expert, slot = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, SLOTS)
    values = tl.load(logits + token * stride + expert, expert < experts, -float("inf")).to(tl.float32)
    is_padding = tl.load(padding + token, has_padding != 0, 0) != 0
    shares = tl.exp(values - tl.max(values))
    total = tl.sum(shares)
    keys = tl.where(expert < experts, tl.where(total > 0, shares, 0.0).to(tl.int32, bitcast=True), -1)
    chosen, chosen_ids, chosen_total = tl.zeros((SLOTS,), tl.float32), tl.zeros((SLOTS,), tl.int32), 0.0
    for turn in range(top_k):
        largest = tl.max(keys)
        best, share = tl.min(tl.where(keys == largest, expert, WIDTH)), largest.to(tl.float32, bitcast=True)
        chosen, chosen_ids = tl.where(slot == turn, share, chosen), tl.where(slot == turn, best, chosen_ids)
        keys, chosen_total = tl.where(expert == best, -1, keys), chosen_total + share
    divisor = tl.where(total > 0, tl.where(renormalize != 0, chosen_total, total), 1.0)
    tl.store(weights + token * top_k + slot, chosen / divisor, slot < top_k)
    tl.store(ids + token * top_k + slot, tl.where(is_padding, -1, chosen_ids), slot < top_k)


@functools.cache
def variant(dtype: torch.dtype, experts: int) -> launch.Variant:
    signature = "*fp32", "*i32", f"*{launch.TYPES[dtype]}", "*u8", "i32", "i64", "i32", "i32", "i32"
    constants = next(each for each in WIDTHS if experts <= each), MOST_SLOTS
    return launch.Variant(mx_choose_experts, signature, constants, warps=1, dependent_launch=True)


def choose(logits: Tensor, top_k: int, renormalize: bool, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """``spec.experts.choose``. The first call for a dtype and a number of experts loads the kernel."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    tokens, experts = logits.shape
    weights, ids = (logits.new_empty((tokens, top_k), dtype=each) for each in (torch.float32, torch.int32))
    kernel = launch.load(variant(logits.dtype, experts), logits.device)
    if tokens:
        marks = (0, 0) if padding is None else (padding.data_ptr(), 1)
        addresses = weights.data_ptr(), ids.data_ptr(), logits.data_ptr()
        kernel((tokens, 1, 1), *addresses, *marks, logits.stride(0), experts, top_k, int(renormalize))
    return weights, ids

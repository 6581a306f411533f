"""One kernel between the qkv GEMM and attention: it rotates queries and keys in place, and caches keys and values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mx_kernels.backends.triton import launch
from mx_kernels.spec.formats import ceil_div

HEAD_SIZES = (64, 128, 256)
GROUP_ELEMENTS = 512
"""A program takes so many of a token's queries, or of both its keys and its values."""


@triton.jit
def _whole_vectors(stride: tl.tensor) -> tl.tensor:
    """The compiler needs to see that a stride is a multiple of eight elements."""
    return (stride >> 3) * 8


@triton.jit
def _angle(pointers: tl.tensor, is_listed: tl.tensor) -> tl.tensor:
    return tl.load(pointers, is_listed, float("nan")).to(tl.float32)


@triton.jit
def mx_rotate_and_cache(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    page_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    positions: tl.tensor,
    table_rows: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    page_size: tl.tensor,
    query_heads: tl.tensor,
    key_heads: tl.tensor,
    HEAD: tl.constexpr,
    GROUP: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """It finds its addresses while the GEMM still runs. Attention may not wait, so it is never started early."""
    HALF: tl.constexpr = HEAD // 2
    query_groups = tl.cdiv(query_heads, GROUP)
    groups = query_groups + tl.cdiv(key_heads, GROUP)
    token, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    is_key = group >= query_groups
    head = (tl.where(is_key, group - query_groups, group) * GROUP + tl.arange(0, GROUP))[:, None]
    column = tl.broadcast_to(tl.arange(0, HALF)[None, :], (GROUP, HALF))
    exists = head < tl.where(is_key, key_heads, query_heads)

    has_table = table_rows > 0
    position = tl.load(positions + token, has_table, token)
    slot = tl.load(slots + token, is_key & (token < slot_count), -1)
    is_listed = (table_rows == 0) | ((position >= 0) & (position < table_rows))
    low_angles = position * HEAD + column
    high_angles = low_angles + tl.where(has_table, 0, 1) * HALF
    place = slot // page_size * _whole_vectors(page_stride) + slot % page_size * _whole_vectors(slot_stride)
    cached, is_cached = cache + place + head * _whole_vectors(head_stride) + column, exists & (slot >= 0)
    row = tl.where(is_key, key + token * _whole_vectors(key_stride), query + token * _whole_vectors(query_stride))
    rotated, values = row + head * HEAD + column, value + token * _whole_vectors(value_stride) + head * HEAD + column
    if SM >= 90:
        tl.extra.cuda.gdc_wait()

    first, second = tl.load(rotated, exists).to(tl.float32), tl.load(rotated + HALF, exists).to(tl.float32)
    low, high = tl.load(values, is_cached), tl.load(values + HALF, is_cached)
    first, second = (
        first * _angle(cos + low_angles, is_listed) - second * _angle(sin + low_angles, is_listed),
        second * _angle(cos + high_angles, is_listed) + first * _angle(sin + high_angles, is_listed),
    )
    tl.store(rotated, first, exists)
    tl.store(rotated + HALF, second, exists)
    tl.store(cached, first, is_cached)
    tl.store(cached + HALF, second, is_cached)
    tl.store(cached + HEAD, low, is_cached)
    tl.store(cached + HEAD + HALF, high, is_cached)


def variant(dtype: torch.dtype, angle_dtype: torch.dtype, head_size: int) -> launch.Variant:
    pointers = (f"*{launch.TYPES[each]}:16" for each in (*[dtype] * 4, angle_dtype, angle_dtype))
    signature = *pointers, *["i64"] * 6, "*i64", "i32", "*i64", *["i32"] * 4
    constants = head_size, GROUP_ELEMENTS // head_size
    return launch.Variant(mx_rotate_and_cache, signature, constants, warps=1, dependent_launch=True)


class Rotary:
    """For one layer, whose tensors are ``[tokens, heads, size]`` with each token's heads contiguous.

    Element i of a head turns with element i + size / 2. Without ``positions``, ``cos`` and ``sin`` have a value for
    each token and element. With them, both are one table whose rows hold size / 2 cosines and then the sines, and a
    position that it lacks gives NaN.

    ``cache`` is ``[pages, heads, slots, 2 * size]``, a key before its value. A token is not cached if its slot is
    negative or past the end of ``slots``. The kernel just before this one must not write ``positions`` or ``slots``.
    """

    def __init__(self, query: Tensor, key: Tensor, cos: Tensor) -> None:
        (_, heads, size), key_heads = query.shape, key.shape[1]
        self.launch = launch.load(variant(query.dtype, cos.dtype, size), query.device)
        self.heads, self.half_row = (heads, key_heads), size // 2 * cos.itemsize
        self.groups = sum(ceil_div(each * size, GROUP_ELEMENTS) for each in self.heads)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        cache: Tensor,
        slots: Tensor | None,
    ) -> None:
        sines, order = sin.data_ptr(), (0, 0)
        if positions is not None:
            sines, order = sines + self.half_row, (positions.data_ptr(), cos.shape[0])
        paging = (0, 0, 0) if slots is None else cache.stride()[:3]
        places = (0, 0, 1) if slots is None else (slots.data_ptr(), slots.shape[0], cache.shape[2])
        addresses = query.data_ptr(), key.data_ptr(), value.data_ptr(), cache.data_ptr(), cos.data_ptr(), sines
        strides = query.stride(0), key.stride(0), value.stride(0), *paging
        self.launch((query.shape[0] * self.groups, 1, 1), *addresses, *strides, *order, *places, *self.heads)

"""One kernel between the qkv GEMM and attention: it rotates queries and keys in place, and caches keys and values.

It may first apply RMSNorm to each head of the queries and keys.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mx_kernels.backends import aligned_weight
from mx_kernels.backends.triton import launch
from mx_kernels.backends.triton.elements import pack_e4m3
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
def _store_e4m3(words: tl.tensor, x: tl.tensor, factor: tl.tensor, mask: tl.tensor, SM: tl.constexpr) -> None:
    """Stores ``[heads, size]`` values as a quarter as many words."""
    packed = pack_e4m3(tl.reshape(x.to(tl.float32) * factor, (x.shape[0] * x.shape[1] // 32, 32)), SM)
    tl.store(words, tl.reshape(packed, (x.shape[0], x.shape[1] // 4)), mask)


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
    quantized: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    HEAD: tl.constexpr,
    GROUP: tl.constexpr,
    FP8: tl.constexpr,
    NORMED: tl.constexpr,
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
    place, is_cached = place + head * _whole_vectors(head_stride), exists & (slot >= 0)
    if FP8:  # The pointers are to words. Queries go to ``quantized`` by the stores that cache the keys.
        within = tl.where(is_key, place, (token * query_heads + head) * HEAD) // 8 * 2
        cached = tl.where(is_key, cache, quantized) + within + tl.arange(0, HALF // 4)[None, :]
    else:
        cached = cache + place + column
    row = tl.where(is_key, key + token * _whole_vectors(key_stride), query + token * _whole_vectors(query_stride))
    rotated, values = row + head * HEAD + column, value + token * _whole_vectors(value_stride) + head * HEAD + column
    if NORMED:
        gains = tl.where(is_key, key_gain, query_gain) + column
        low_gain, high_gain = tl.load(gains), tl.load(gains + HALF)
    if SM >= 90:
        tl.extra.cuda.gdc_wait()

    first, second = tl.load(rotated, exists).to(tl.float32), tl.load(rotated + HALF, exists).to(tl.float32)
    low, high = tl.load(values, is_cached), tl.load(values + HALF, is_cached)
    low_cos, low_sin = _angle(cos + low_angles, is_listed), _angle(sin + low_angles, is_listed)
    high_cos, high_sin = _angle(cos + high_angles, is_listed), _angle(sin + high_angles, is_listed)
    if NORMED:
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) * (1.0 / HEAD) + eps)
        first, second = first * inverse * low_gain.to(tl.float32), second * inverse * high_gain.to(tl.float32)
    first, second = first * low_cos - second * low_sin, second * high_cos + first * high_sin
    tl.store(rotated, first, exists)
    tl.store(rotated + HALF, second, exists)
    if FP8:
        is_stored = tl.where(is_key, is_cached, exists)
        factor, value_factor = 1 / tl.load(tl.where(is_key, key_scale, query_scale)), 1 / tl.load(value_scale)
        _store_e4m3(cached, first.to(query.dtype.element_ty), factor, is_stored, SM)
        _store_e4m3(cached + HALF // 4, second.to(query.dtype.element_ty), factor, is_stored, SM)
        _store_e4m3(cached + HEAD // 4, low, value_factor, is_cached, SM)
        _store_e4m3(cached + (HEAD + HALF) // 4, high, value_factor, is_cached, SM)
    else:
        tl.store(cached, first, is_cached)
        tl.store(cached + HALF, second, is_cached)
        tl.store(cached + HEAD, low, is_cached)
        tl.store(cached + HEAD + HALF, high, is_cached)


def variant(
    dtype: torch.dtype, angle_dtype: torch.dtype, head_size: int, fp8: bool = False, normed: bool = False
) -> launch.Variant:
    heads, angles = (f"*{launch.TYPES[each]}:16" for each in (dtype, angle_dtype))
    pointers = *[heads] * 3, "*i32:16" if fp8 else heads, angles, angles
    signature = *pointers, *["i64"] * 6, "*i64", "i32", "*i64", *["i32"] * 4, "*i32:16", *["*fp32"] * 3
    signature += heads, heads, "fp32"
    constants = head_size, GROUP_ELEMENTS // head_size, fp8, normed
    return launch.Variant(mx_rotate_and_cache, signature, constants, warps=1, dependent_launch=True)


class Fp8(NamedTuple):
    """What attention on an e4m3 cache needs. Each scale is one float32 number, by which values are divided."""

    query: Tensor
    """It receives the rotated queries, contiguous and in e4m3."""
    query_scale: Tensor
    key_scale: Tensor
    value_scale: Tensor


class Norms(NamedTuple):
    """The gains of RMSNorm for a head of the queries and for one of the keys: contiguous, and in their dtype."""

    query_gain: Tensor
    key_gain: Tensor
    eps: float


class Rotary:
    """For one layer, whose tensors are ``[tokens, heads, size]`` with each token's heads contiguous.

    Element i of a head turns with element i + size / 2. Without ``positions``, ``cos`` and ``sin`` have a value for
    each token and element. With them, both are one table whose rows hold size / 2 cosines and then the sines, and a
    position that it lacks gives NaN.

    ``cache`` is ``[pages, heads, slots, 2 * size]``, a key before its value. A token is not cached if its slot is
    negative or past the end of ``slots``. The kernel just before this one must not write ``positions``, ``slots``
    or the gains.

    One that is ``normed`` takes ``Norms`` at each call.

    With ``fp8`` the cache holds e4m3. Rotated values are rounded to 16 bits before they are scaled, and saturate.
    """

    def __init__(self, query: Tensor, key: Tensor, cos: Tensor, fp8: bool = False, normed: bool = False) -> None:
        (_, heads, size), key_heads = query.shape, key.shape[1]
        self.launch = launch.load(variant(query.dtype, cos.dtype, size, fp8, normed), query.device)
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
        fp8: Fp8 | None = None,
        norms: Norms | None = None,
    ) -> None:
        sines, order = sin.data_ptr(), (0, 0)
        if positions is not None:
            sines, order = sines + self.half_row, (positions.data_ptr(), cos.shape[0])
        paging = (0, 0, 0) if slots is None else cache.stride()[:3]
        places = (0, 0, 1) if slots is None else (slots.data_ptr(), slots.shape[0], cache.shape[2])
        addresses = query.data_ptr(), key.data_ptr(), value.data_ptr(), cache.data_ptr(), cos.data_ptr(), sines
        strides = query.stride(0), key.stride(0), value.stride(0), *paging
        scaled = (0, 0, 0, 0) if fp8 is None else (each.data_ptr() for each in fp8)
        gains = () if norms is None else (aligned_weight(norms.query_gain), aligned_weight(norms.key_gain))
        normed = (0, 0, 0.0) if norms is None else (*(each.data_ptr() for each in gains), norms.eps)
        grid = query.shape[0] * self.groups, 1, 1
        self.launch(grid, *addresses, *strides, *order, *places, *self.heads, *scaled, *normed)

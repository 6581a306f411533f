"""What the rotary kernel must do, and its tests for any device."""

import pytest
import torch

from mx_kernels.backends.triton.rotary import Fp8, Norms, Rotary
from tests.matrix import matrix

HEADS = [(32, 8, 128), (64, 8, 64), (7, 1, 128), (9, 3, 64), (10, 5, 256)]
"""Query heads, key heads and their size."""


def write(key, value, cache, slots):
    kept = (slots >= 0).nonzero()[:, 0]
    cache[slots[kept] // cache.shape[2], :, slots[kept] % cache.shape[2]] = torch.cat([key, value], -1)[kept]


def e4m3(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def reference(query, key, value, cos, sin, positions, cache, slots, fp8=None, norms=None):
    if positions is not None:
        cos, sin = (each.repeat(1, 2) for each in cos[positions].chunk(2, -1))
    cos, sin = (each.reshape(len(query), 1, -1).double() for each in (cos, sin))
    for index, heads in enumerate((query, key)):
        wide = heads.double()
        if norms:
            wide = wide * (wide.square().mean(-1, keepdim=True) + norms.eps).rsqrt() * norms[index]
        first, second = wide.chunk(2, -1)
        heads.copy_(wide * cos + torch.cat([-second, first], -1) * sin)
    if fp8:
        fp8.query.view(torch.uint8).copy_(e4m3(query, fp8.query_scale))
        key, value = e4m3(key, fp8.key_scale), e4m3(value, fp8.value_scale)
    if slots is not None:
        write(key, value, cache, slots)


def check(device, heads, tokens, dtype, table_dtype, by_slot=True, cached=True, scales=None):
    """With no ``table_dtype`` each token has its own angles. Values are small multiples of 1/8, so results are exact.

    The last token is padding, as is every fifth. ``scales`` are for FP8 queries, keys and values.
    """
    torch.manual_seed(tokens)
    query_heads, key_heads, size = heads
    pages = tokens // 16 + 2
    qkv = torch.randint(-7, 8, (tokens, query_heads + 2 * key_heads, size)).to(dtype)
    angles = torch.randint(-8, 9, (2, 50 if table_dtype else tokens, size)).to(table_dtype or dtype) / 8
    positions = torch.randint(50, (tokens,))
    slots = torch.randperm(pages * 16)[: max(1, tokens - 1)]
    slots[4::5] = -1
    cache = torch.ones(
        pages, *((16, key_heads) if by_slot else (key_heads, 16)), 2 * size, dtype=torch.uint8 if scales else dtype
    )
    cache, results = cache.transpose(1, 2) if by_slot else cache, []
    for where in ("cpu", device):
        whole, written, cos, sin, *rest = (
            each.to(where, copy=True) for each in (qkv, cache, *angles, positions, slots)
        )
        query, key, value = whole.split([query_heads, key_heads, key_heads], 1)
        run = Rotary(query, key, cos, bool(scales)) if results else reference
        given = (cos, cos, rest[0]) if table_dtype else (cos, sin, None)
        quantized = torch.ones(query.shape, dtype=torch.uint8, device=where)
        fp8 = scales and Fp8(quantized, *(torch.tensor(each, device=where) for each in scales))
        run(query, key, value, *given, written, rest[1] if cached else None, fp8)
        results.append((whole.cpu(), written.cpu(), quantized.cpu()))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert not results[1][0].equal(qkv) and results[1][1].equal(cache) != cached


class TestRotary:
    @matrix(
        heads=HEADS, dtype=[torch.bfloat16, torch.float16], table=["none", "alike", "float32"], by_slot=[True, False]
    )
    def test_a_small_batch_is_rotated_in_place_and_cached_but_for_padding(self, device, heads, dtype, table, by_slot):
        table_dtype = {"alike": dtype, "float32": torch.float32}.get(table)
        for tokens in (1, 7) if device.type == "cpu" else (1, 7, 1100):
            check(device, heads, tokens, dtype, table_dtype, by_slot)

    @matrix(heads=HEADS, dtype=[torch.bfloat16, torch.float16], by_slot=[True, False])
    def test_a_small_batch_is_scaled_into_an_fp8_cache_with_its_queries(self, device, heads, dtype, by_slot):
        """The keys' scale makes many of them saturate."""
        for tokens in (7,) if device.type == "cpu" else (1, 7, 1100):
            check(device, heads, tokens, dtype, torch.float32 if by_slot else None, by_slot, scales=(0.25, 2**-6, 2.0))

    @pytest.mark.parametrize("scales", [None, (0.5, 1.0, 1.0)], ids=["16 bits", "fp8"])
    def test_a_small_batch_without_slots_is_only_rotated(self, device, scales):
        check(device, HEADS[2], 3, torch.bfloat16, None, cached=False, scales=scales)

    @matrix(heads=HEADS, dtype=[torch.bfloat16, torch.float16])
    def test_a_small_batch_has_each_head_normed_by_its_own_gain_first(self, device, heads, dtype):
        """Heads differ in size, and the smallest feel epsilon. One gain starts off a 16-byte boundary."""
        (query_heads, key_heads, size), results = heads, []
        qkv = torch.randn(5, query_heads + 2 * key_heads, size) * 4.0 ** torch.randint(-4, 4, (5, 1, 1))
        qkv *= 2.0 ** torch.randint(-2, 3, (qkv.shape[1], 1))
        given = qkv, torch.rand(9, size), torch.randn(2 * size + 1), torch.zeros(1, key_heads, 16, 2 * size)
        for where in ("cpu", device):
            whole, table, gains, cache = (each.to(where, dtype, copy=True) for each in given)
            query, key, value = whole.split([query_heads, key_heads, key_heads], 1)
            order, norms = torch.arange(5, device=where), Norms(gains[:size], gains[-size:], 1e-3)
            run = Rotary(query, key, table, normed=True) if results else reference
            run(query, key, value, table, table, order, cache, order, None, norms)
            results.append((whole.cpu(), cache.cpu()))
        torch.testing.assert_close(results[1], results[0], rtol=torch.finfo(dtype).eps, atol=1e-5)

    def test_a_position_that_the_table_lacks_gives_nan(self, device):
        query, key, value, table = torch.ones(4, 3, 1, 64, dtype=torch.bfloat16, device=device)
        positions = torch.tensor([-1, 2, 3], device=device)
        Rotary(query, key, table)(query, key, value, table, table, positions, value[:0], None)
        assert query.isnan().all(-1)[:, 0].tolist() == [True, False, True]

"""FP8 weights on every backend. `make sanitize` runs the tests with "small" in their names."""

import dataclasses

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Shape, random_tokens
from mx_kernels import ops
from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.ops import moe
from mx_kernels.plan import dispatch, options
from mx_kernels.spec.experts import Gating, activate
from mx_kernels.spec.formats import FOLDED
from tests.gpu.test_hopper_gemms import BACKENDS, BOUND, gemm_of, linear, random, run_tile, uneven, worst_row
from tests.gpu.test_moe import backend, device, tiles_of  # noqa: F401
from tests.matrix import matrix
from tests.moe.cases import check_each_gemm
from tests.runtime import uneven_weights
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.fp8_cases import BLOCKS, Stack, TestExperts, TestTriton, formats, patchy, quantized  # noqa: F401

pytestmark = pytest.mark.gpu

hopper = pytest.mark.parametrize("kernel", BACKENDS)


@pytest.fixture
def token_counts():
    return 150, 1, 257, 2500


def weight_of(values, block, **settings):
    """A prepared weight, and the checkpoint's float64 values."""
    payload, scales, exact = quantized(values, block)
    return mx.prepare_weight(payload, scales, "fp8", block=block, **settings), exact


def every_tile(gemm, m):
    return {gemm.default(m), gemm.invariant(), *gemm.candidates(m)}


@formats
def test_a_small_weight_is_packed_as_on_the_cpu(simulate, format):
    *given, _ = quantized(uneven_weights.drawn(1, 200, 416, *uneven_weights.WEAK_COLUMNS), BLOCKS[format])
    on_gpu = mx.prepare_weight(*(each.cuda() for each in given), "fp8", block=BLOCKS[format])
    simulate("sm_90")
    on_cpu = mx.prepare_weight(*given, "fp8", block=BLOCKS[format])
    assert_same_bytes((on_gpu.data, on_gpu.scales, on_gpu.unpack()[0]), (on_cpu.data, on_cpu.scales, given[0]))


@matrix(kernel=["triton", *BACKENDS], block=[None, (128, 128)], shape=[(4096, 14336), (6144, 4096), (576, 7168)])
def test_every_row_is_within_the_bound_and_repeats(kernel, block, shape):
    weight, values = weight_of(patchy(*shape, "cuda"), block, gemm_backend=kernel)
    for m in (1, 31, 33, 129, 1024, 8192):
        x, bias = uneven(m, shape[1]), random(shape[0]) if m % 2 else None
        out = linear(x, weight, bias)
        assert worst_row(out, x, values, bias) < BOUND, m
        assert torch.equal(out, linear(x, weight, bias)), m


@hopper
@pytest.mark.parametrize(("n", "k"), [(136, 1376), (208, 4096 + 96), (64, 32)])
def test_every_tile_of_small_shapes_writes_its_output_and_no_more(kernel, n, k):
    weight, values = weight_of(patchy(n, k, "cuda"), (8, 128))
    gemm, bias = gemm_of(kernel, weight.format, n, k), random(n)
    for x in (uneven(m, k) for m in (1, 13, 31, 257)):
        for tile in every_tile(gemm, len(x)):
            assert worst_row(run_tile(gemm, tile, x, weight, bias, n), x, values, bias) < BOUND, (len(x), tile)


@formats
@pytest.mark.parametrize(("n", "k"), [(384, 1408), (128, 4096 + 96)])
def test_a_small_gate_in_the_epilogue_gives_what_separate_kernels_do(format, n, k):
    weight, values = weight_of(patchy(n, k, "cuda"), BLOCKS[format])
    problem, x = Fused(**vars(Problem("sm_90", format, "mxfp8", n, k, FOLDED)), gating=Gating()), uneven(600, k) / 8
    gated = dispatch.load_backend("hopper.cutlass").Gemm(problem, options.resolve(), x.device)
    for tile in gated.candidates(len(x)):
        both = run_tile(gemm_of("cutlass", format, n, k), tile, x, weight, None, n)
        assert worst_row(both, x, values) < BOUND, tile
        assert row_error(run_tile(gated, tile, x, weight, None, n // 2), activate(both, Gating())) < BOUND, tile


@formats
def test_any_weight_meets_any_activation(format):
    layouts = set()
    for seed in range(24):
        n, k = ((256, 4096), (200, 736), (128, 8192 + 96))[seed % 3]
        weight, values = weight_of(uneven_weights.drawn(seed, n, k).cuda(), BLOCKS[format] and (128, 128))
        x, held = uneven_weights.leaning(seed, 300, values), (weight.data, weight.scales, None)
        exact, settings = uneven_weights.product(x, values), (weight.layout, format, weight.layout, "auto", "{}")
        outputs = [ops.linear(x[:m], *held, "mxfp8", "rceil", *settings) for m in (1, 2, 4, 30, 300)]
        for kernel, m in zip(BACKENDS, (30, 300), strict=True) if weight.layout == FOLDED else ():
            gemm = gemm_of(kernel, format, n, k)
            outputs += [run_tile(gemm, tile, x[:m], weight, None, n) for tile in every_tile(gemm, m)]
        assert max(row_error(out, exact[: len(out)]) for out in outputs) < uneven_weights.BOUND, seed
        layouts.add(weight.layout)
    assert FOLDED in layouts


@hopper
def test_zero_and_extreme_block_scales_keep_to_themselves(kernel):
    payload, scales, _ = quantized(patchy(512, 1024, "cuda"), (128, 128))
    scales[0, 1], scales[0, 4], scales[3] = 0, 0, 0
    scales[2] *= 2.0**-40
    weight, x = mx.prepare_weight(payload, scales, "fp8", block=(128, 128)), random(256, 1024)
    values = payload.double() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    gemm = gemm_of(kernel, weight.format, 512, 1024)
    for tile in every_tile(gemm, 256):
        out = run_tile(gemm, tile, x, weight, None, 512)
        assert all(worst_row(out[:, rows], x, values[rows]) < BOUND for rows in (slice(128), slice(256, 384))), tile
        assert not out[:, 384:].any(), tile


@hopper
@pytest.mark.parametrize("k", [4096, 28672])
def test_a_growing_sum_does_not_swallow_later_products(kernel, k):
    weight, values = weight_of(random(1024, k).abs(), (128, 128), gemm_backend=kernel)
    x = random(1024, k).abs()
    assert worst_row(linear(x, weight), x, values) < BOUND


@matrix(gating=[Gating(), Gating("gelu_tanh", 7.0)], inner=[160, 768])
def test_small_experts_have_the_same_bits_with_the_gate_in_the_epilogue(device, gating, inner):  # noqa: F811
    shape = Shape(experts=3, top_k=2, hidden=288, intermediate=inner)
    experts, (x, ids, weights) = Stack.random(shape, (8, 128), device).prepare(), random_tokens(701, shape, device)
    apart = dataclasses.replace(experts, options=options.encode(disable="epilogue"))
    assert grouped.activates(layer := moe.layer_of(x, experts, ids, weights, gating=gating))
    assert grouped.default(layer.tokens_per_expert(len(x)), "fp8_block") == grouped.tiles_of("fp8_block")[-1]
    fused, unfused = (mx.fused_experts(x, each, ids, weights, **gating._asdict()) for each in (experts, apart))
    assert fused.any() and torch.equal(fused, unfused)


def test_experts_over_several_segments(device, backend, tiles_of):  # noqa: F811
    shape = Shape(experts=3, top_k=1, hidden=4096 + 160, intermediate=4096 + 32)
    stack = Stack.random(shape, (8, 128), device)
    check_each_gemm(stack, stack.prepare(), backend, *random_tokens(700, shape, device), tiles_of)

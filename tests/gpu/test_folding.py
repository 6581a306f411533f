"""Every Hopper kernel gives the product of the MX operands, on uneven weights and activations with huge channels."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
import mx_kernels as mx
from benchmarks.experts.layers import Recipe, Shape, random_tokens
from mx_kernels import ops
from mx_kernels.ops.weights import Weight
from mx_kernels.spec.formats import FOLDED
from tests.gpu.test_hopper_gemms import BACKENDS, gemm_of, random, run_tile, weight_of, worst_row
from tests.matrix import matrix
from tests.moe.cases import assert_matches, check_each_gemm
from tests.runtime.data import row_error
from tests.runtime.uneven_weights import BOUND, WEAK_COLUMNS, WEIGHTS, Mixture, drawn, layer_of, leaning, product

pytestmark = pytest.mark.gpu

SHAPES = (256, 4096), (200, 736), (128, 8192 + 96), (512, 28672)


def check_dense(format, seed, kinds=()):
    """In every tile, in the GEMM that quantizes its own input, and as dispatch has it."""
    n, k = SHAPES[seed % 4]
    layer, values = layer_of(drawn(seed, n, k, *kinds).cuda(), format)
    x = leaning(seed, 300, values)
    exact, weights = product(x, values), (layer.packed, layer.packed_scales, None)
    assert row_error(layer(x), exact) < BOUND, seed
    for m in (1, 2, 4):
        calls = (
            ops.linear(some, *weights, "mxfp8", "rceil", layer.layout, layer.weights, layer.layout, "auto", "{}")
            for some in x[:24].split(m)
        )
        assert row_error(torch.cat(list(calls)), exact[:24]) < BOUND, (seed, m)
    for backend in BACKENDS if layer.layout == FOLDED else ():
        gemm, weight = gemm_of(backend, format, n, k), Weight(*weights[:2], format, FOLDED, n, k)
        for m in (30, 300):
            for tile in {gemm.default(m), gemm.invariant(), *gemm.candidates(m)}:
                assert row_error(run_tile(gemm, tile, x[:m], weight, None, n), exact[:m]) < BOUND, (seed, m, tile)
    return layer.layout


@pytest.mark.parametrize("format", WEIGHTS)
def test_any_weight(format):
    assert {check_dense(format, seed) for seed in range(32)} == {FOLDED, "row_major"}


@matrix(format=WEIGHTS, seed=[1, 2])
def test_a_small_weight_with_dead_and_weak_columns(format, seed):
    assert check_dense(format, seed, WEAK_COLUMNS) == FOLDED


@pytest.mark.parametrize("k", [28672, 1 << 17])
def test_segments_far_under_a_tokens_largest_still_count(k):
    """The second K is the most that CUTLASS takes."""
    values = random(128, k)
    values[:, :32] /= 4
    (weight, values), gemm, x = weight_of(values, "mxfp4"), gemm_of("cutlass", "mxfp4", 128, k), random(256, k)
    x[:, 0] = torch.logspace(3, 7, 256)
    for tile in gemm.candidates(256):
        assert worst_row(run_tile(gemm, tile, x, weight, None, 128), x, values) < (5e-3 if k == 28672 else BOUND), tile


@matrix(format=WEIGHTS, backend=["cutlass", "triton"])
def test_each_grouped_gemm_on_any_experts(format, backend):
    shape, checked = Shape(experts=3, top_k=2, hidden=4096 + 160, intermediate=352), 0
    for seed in range(12):
        mixture = Mixture(seed, format, shape, "cuda", WEAK_COLUMNS if seed % 2 else ())
        _, ids, weights = random_tokens(300 if seed % 4 < 2 else 40, shape, "cuda")
        assert row_error(*mixture.downs_alone(ids, weights)) < BOUND, seed
        if mixture.experts.layout == FOLDED:
            given = mixture.leaning(ids[:, 1], down=False), ids, weights, lambda gemm: gemm.candidates(1)
            check_each_gemm(
                mixture, mixture.experts, backend, *given, functools.partial(mixture.leaning, down=True), BOUND
            )
            checked += 1
    assert checked >= 6


@matrix(format=WEIGHTS, tokens=[1, 2])
def test_a_small_layer_of_experts_for_few_tokens(format, tokens):
    shape = Shape(experts=4, top_k=2, hidden=2880, intermediate=736)
    for seed in range(4):
        mixture, (_, ids, weights) = (
            Mixture(seed, format, shape, "cuda", WEAK_COLUMNS),
            random_tokens(tokens, shape, "cuda"),
        )
        assert mixture.experts.layout == FOLDED and row_error(*mixture.downs_alone(ids, weights)) < BOUND, seed
        x = mixture.leaning(ids[:, 0], down=False)
        out = mx.fused_experts(x, mixture.experts, ids, weights)
        assert_matches(out, mixture.expected(x, ids, weights), Recipe("mxfp8"))


@pytest.mark.parametrize("m", [3, 200])
def test_a_captured_graph_follows_a_reload_that_brings_shifts_to_projections_of_one_norm(m):
    layers = [layer_of(random(n, 736), "mxfp8")[0] for n in (256, 64, 72)]
    later = [
        layer_of(drawn(seed, len(each.weight), 736, *WEAK_COLUMNS).cuda(), "mxfp8") for seed, each in enumerate(layers)
    ]
    gain, x, graph = torch.ones_like(random(736)), leaning(0, m, later[1][1]), torch.cuda.CUDAGraph()

    @torch.compile(options=fusion_passes.inductor_options(strict=True), fullgraph=True)
    def project(x):
        normed = F.rms_norm(x, gain.shape, gain, 1e-6)
        return [layer(normed) for layer in layers]

    with torch.no_grad():
        project(x)
        with torch.cuda.graph(graph):
            outputs = project(x)
    for layer, (source, _) in zip(layers, later, strict=True):
        layer.load_state_dict(source.state_dict())
    graph.replay()
    normed = mx.dequantize(*ops.rms_norm_and_quant(x, gain, 1e-6, "mxfp8", "rceil", "row_major"), "mxfp8").double()
    for out, (_, values) in zip(outputs, later, strict=True):
        assert row_error(out, normed @ values.T) < BOUND

"""The CuTeDSL and CUTLASS GEMMs. `make sanitize` runs the tests with "small" in their names."""

import json

import pytest
import torch

import mx_kernels as mx
from fusion_passes import cli
from mx_kernels import ops
from mx_kernels.backends import Fused, Operands, Problem
from mx_kernels.build import jit
from mx_kernels.plan import dispatch, options, tuning
from mx_kernels.spec.experts import Gating, activate
from mx_kernels.spec.formats import FOLDED
from tests.matrix import matrix

pytestmark = pytest.mark.gpu

BACKENDS = ["cutedsl", "cutlass"]
WEIGHTS = ["mxfp8", "mxfp4"]
RECIPES = {"w8a8": ("mxfp8", "mxfp8"), "w4a8": ("mxfp4", "mxfp8"), "w4a4": ("mxfp4", "mxfp4")}
MS = (1, 2, 31, 32, 33, 64, 129, 4096)
BOUND = 5e-3


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def uneven(m, k):
    """Rows of different sizes, each of which also changes size along K."""
    sizes = torch.randint(-4, 4, (m, 1), device="cuda") + torch.arange(k, device="cuda") // 3000 % 3
    return random(m, k) * torch.exp2(sizes).bfloat16()


def weight_of(values, format, **settings):
    """A prepared weight, and its float64 values before folding."""
    quantized = mx.quantize(values, format)
    weight = mx.prepare_weight(*quantized, format, **settings)
    assert weight.layout == FOLDED
    return weight, mx.dequantize(*quantized, format).double()


def gemm_of(backend, weights, n, k):
    problem = Problem("sm_90", weights, "mxfp8", n, k, FOLDED)
    return dispatch.load_backend(f"hopper.{backend}").Gemm(problem, options.resolve(), torch.device("cuda", 0))


def folded_for(weight, x, format="mxfp8"):
    return ops.quantize(x, format, "rceil", FOLDED, [weight.scales])


def multiply(payload, scales, weight, bias=None, dtype=torch.bfloat16):
    return ops.gemm(
        payload, scales, weight.data, weight.scales, bias, FOLDED, weight.format, FOLDED, dtype, "auto", weight.options
    )


def linear(x, weight, bias=None, format="mxfp8"):
    if weight.layout != FOLDED:
        return mx.gemm(*mx.quantize(x, format), weight, bias, out_dtype=x.dtype)
    return multiply(*folded_for(weight, x, format), weight, bias, x.dtype)


def worst_row(out, x, values, bias=None, format="mxfp8"):
    exact = mx.dequantize(*mx.quantize(x, format), format).double() @ values.T + (0 if bias is None else bias)
    return ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


@matrix(
    shape=[(4096, 14336), (28672, 4096), (6144, 4096), (8192, 28672), (8192, 3584), (960, 576), (136, 1376)],
    recipe=list(RECIPES),
    dtype=[torch.bfloat16, torch.float16],
    with_bias=[False, True],
)
def test_every_row_is_within_the_bound_and_repeats(monkeypatch, shape, recipe, dtype, with_bias):
    (n, k), (weights, activations) = shape, RECIPES[recipe]
    weight, values = weight_of(random(n, k) * 0.02, weights)
    bias = random(n, dtype=dtype) if with_bias else None
    for m in MS:
        x = uneven(m, k).to(dtype)
        for backend in ("auto", *BACKENDS):
            monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", backend)
            out = linear(x, weight, bias, activations)
            assert worst_row(out, x, values, bias, activations) < BOUND, (m, backend)
            assert torch.equal(out, linear(x, weight, bias, activations)), (m, backend)


@matrix(backend=BACKENDS, weights=WEIGHTS, shape=[(136, 1376), (201, 4096 + 160), (64, 32)])
def test_every_tile_of_small_shapes_writes_its_output_and_no_more(backend, weights, shape):
    n, k = shape
    weight, values = weight_of(random(n, k), weights)
    gemm, bias = gemm_of(backend, weights, n, k), random(n).float()
    for m in (1, 13, 31, 257):
        x = uneven(m, k)
        payload, scales = folded_for(weight, x)
        for tile in {gemm.default(m), gemm.invariant(), *gemm.candidates(m)}:
            guarded = torch.full((m + 16, n), torch.nan, device="cuda", dtype=torch.bfloat16)
            gemm.run(tile, Operands(payload, scales, FOLDED, weight.data, weight.scales, FOLDED, bias, guarded[8:-8]))
            assert worst_row(guarded[8:-8], x, values, bias) < BOUND, (m, tile)
            assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), (m, tile)


@matrix(backend=BACKENDS, weights=WEIGHTS)
def test_a_small_weight_with_more_tiles_than_multiprocessors(backend, weights):
    weight, values = weight_of(random(40_000, 1408), weights, gemm_backend=backend)
    for m in (3, 70):
        x = uneven(m, 1408)
        assert worst_row(linear(x, weight), x, values) < BOUND


def run_tile(gemm, tile, x, weight, bias, width):
    guarded = torch.full((len(x) + 16, width), torch.nan, device="cuda", dtype=x.dtype)
    operands = *folded_for(weight, x), FOLDED, weight.data, weight.scales, FOLDED, bias
    gemm.run(tile, Operands(*operands, guarded[8:-8]))
    assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), tile
    return guarded[8:-8]


@matrix(n=[17_000, 36_000], k=[96, 1408])
def test_two_blocks_on_a_multiprocessor_give_a_small_weight_the_bits_of_one(n, k):
    weight, values = weight_of(random(n, k), "mxfp4")
    gemm, x, bias = gemm_of("cutlass", "mxfp4", n, k), uneven(50, k), random(n)
    alone = run_tile(gemm, gemm.invariant(), x, weight, bias, n)
    assert worst_row(alone, x, values, bias) < BOUND
    for tile in (each for each in gemm.candidates(50) if each.tokens == 64):
        assert gemm._form(tile, 50) == "doubled" and torch.equal(run_tile(gemm, tile, x, weight, bias, n), alone), tile


@matrix(weights=WEIGHTS, k=[96, 384, 4096 + 128])
def test_a_weight_whose_last_round_is_cut_in_halves(weights, k):
    """Each block has several tiles. At 600 tokens some of the halves are empty."""
    weight, values = weight_of(random(9000, k), weights)
    gemm, bias = gemm_of("cutlass", weights, 9000, k), random(9000)
    for m in (512, 600, 1000):
        x = uneven(m, k)
        for tile in gemm.candidates(m):
            assert worst_row(run_tile(gemm, tile, x, weight, bias, 9000), x, values, bias) < BOUND, (m, tile)


@pytest.mark.parametrize(
    ("weights", "gating"),
    [("mxfp8", Gating()), *(("mxfp4", Gating(*each)) for each in [(), ("silu", 7.0, 1.702, 1.0), ("gelu_tanh",)])],
)
@matrix(shape=[(128, 1376), (384, 96), (8960, 1152)], dtype=[torch.bfloat16, torch.float16])
def test_a_small_gemm_with_the_activation_in_cutlass_epilogue(weights, gating, shape, dtype):
    (n, k), backend = shape, dispatch.load_backend("hopper.cutlass")
    weight, bias, problem = weight_of(random(n, k) / k**0.5, weights)[0], random(n), (weights, "mxfp8", n, k, FOLDED)
    plain, fused = (
        backend.Gemm(each, options.resolve(), weight.data.device)
        for each in (Problem("sm_90", *problem, dtype), Fused("sm_90", *problem, dtype, gating=gating))
    )
    for m in (5, 600, 1000):
        x = random(m, k, dtype=dtype)
        for tile in fused.candidates(m):
            rows, product = run_tile(plain, tile, x, weight, bias, n), run_tile(fused, tile, x, weight, bias, n // 2)
            torch.testing.assert_close(product, activate(rows, gating), rtol=torch.finfo(dtype).eps, atol=1e-4)
            ours, apart = mx.quantize(product, "mxfp8"), mx.act_mul_and_quant(rows, "mxfp8", **gating_of(gating))
            assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(ours, apart, strict=True))


def gating_of(gating):
    return dict(zip(("activation", "limit", "alpha", "beta"), gating[:4], strict=True))


@matrix(backend=BACKENDS, layout=["row_major", "swizzle_128x4", "swizzle_8x4", "aiter_shuffle"], recipe=list(RECIPES))
def test_small_activations_in_a_public_layout_are_folded_first(backend, layout, recipe):
    weights, activations = RECIPES[recipe]
    weight, values = weight_of(random(960, 576), weights, gemm_backend=backend)
    x = uneven(2 * 37, 576).view(2, 37, 576)
    out = mx.gemm(*mx.quantize(x, activations, layout=layout), weight, layout=layout)
    assert worst_row(out, x, values, format=activations) < BOUND


@matrix(backend=BACKENDS, weights=WEIGHTS)
def test_extreme_rows_keep_to_themselves(backend, weights):
    weight, values = weight_of(random(256, 12288), weights, gemm_backend=backend)
    x = random(9, 12288)
    x[1, 5000], x[3, -1], x[4], x[5, 4096:] = torch.nan, torch.inf, 0, 0
    x[6] *= 2.0**-100
    x[7] *= 2.0**80
    x[8, :4096] *= 2.0**-90
    out, finite = linear(x, weight), [0, 2, 5, 6, 7, 8]
    assert out[[1, 3]].isnan().all() and not out[4].any()
    assert worst_row(out[finite], x[finite], values) < BOUND


@matrix(backend=BACKENDS, weights=WEIGHTS, k=[4096, 28672])
def test_a_growing_sum_does_not_swallow_later_products(backend, weights, k):
    """As after a real model's outlier channels. An FP8 accumulator that ran for 4096 columns would lose 7%."""
    weight, values = weight_of(random(4096, k).abs(), weights, gemm_backend=backend)
    x = random(1024, k).abs()
    assert worst_row(linear(x, weight), x, values) < BOUND


@matrix(backend=BACKENDS, weights=WEIGHTS, k=[32, 4096, 28672, 131072])
def test_the_largest_sum_does_not_overflow_in_any_tile(backend, weights, k):
    """In MXFP4, half of the rows are near the limit for a run, and the others would be three times past it."""
    values = torch.full_like(random(128, k), 448 if weights == "mxfp8" else 6)
    values[64:, 1::3] = values[64:, 2::3] = 0
    weight, values = weight_of(values, weights)
    gemm, x = gemm_of(backend, weights, 128, k), torch.full_like(random(256, k), 448)
    # Equal runs all round the same way in CUTLASS's fp16 total, each by at most half a unit in the last place.
    drift = k / 256 * 2**-11 if backend == "cutlass" else 0
    for tile in gemm.candidates(256):
        out = torch.empty_like(random(256, 128))
        gemm.run(
            tile,
            Operands(*folded_for(weight, x), FOLDED, weight.data, weight.scales, FOLDED, None, out),
        )
        assert worst_row(out, x, values) < BOUND + drift, tile


@matrix(backend=["auto", *BACKENDS], weights=WEIGHTS)
def test_a_batch_invariant_row_has_the_same_bits_at_every_m(backend, weights):
    weight, _ = weight_of(random(256, 8192), weights, gemm_backend=backend, batch_invariant=True)
    x = uneven(512, 8192)
    whole = linear(x, weight)
    for m in (1, 8, 32, 33, 64, 200):
        assert torch.equal(linear(x[-m:], weight), whole[-m:]), m


@matrix(weights=WEIGHTS)
def test_graphs_need_no_build_after_one_call_and_survive_eager_calls(monkeypatch, weights):
    weight, _ = weight_of(random(1024, 2048), weights)
    linear(random(2048, 2048), weight)
    monkeypatch.setattr(jit, "ensure", None)
    for m in (1, 16, 17, 33, 300):
        x, graph = random(m, 2048), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = linear(x, weight)
        linear(random(4096, 2048), weight)
        sentinel = torch.ones(1 << 20, device="cuda")
        x.copy_(uneven(m, 2048))
        graph.replay()
        assert torch.equal(out, linear(x, weight)) and sentinel.all()


@matrix(m=[1, 32, 128, 4096], weights=WEIGHTS)
def test_a_chain_of_overlapping_launches_has_no_race(m, weights):
    up, down = weight_of(random(4096, 1024) / 32, weights)[0], weight_of(random(1024, 2048) / 32, weights)[0]
    inputs, expected = random(2, m, 1024), []

    def mlp(x):
        how = "mxfp8", "rceil", FOLDED, *Gating()[:4], [down.scales]
        return multiply(*ops.act_mul_and_quant(*linear(x, up).chunk(2, -1), *how), down)

    for x in inputs:
        expected.append(mlp(x))
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [mlp(inputs[index % 2]) for index in range(200)]
    graph.replay()
    assert all(torch.equal(out, expected[index % 2]) for index, out in enumerate(outputs))


@matrix(m=[4, 100])
def test_two_streams_give_the_serial_results(m):
    weight, _ = weight_of(random(1024, 8192), "mxfp8")
    inputs, streams = random(2, m, 8192), [torch.cuda.Stream(), torch.cuda.Stream()]
    expected, outputs = [linear(x, weight) for x in inputs], []
    torch.cuda.synchronize()
    for index in range(100):
        with torch.cuda.stream(streams[index % 2]):
            outputs.append(linear(inputs[index % 2], weight))
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[index % 2]) for index, out in enumerate(outputs))


@matrix(backend=BACKENDS, shape=[(33000, 64), (64, 33024)])
def test_offsets_past_two_to_the_31(backend, shape):
    weight, values = weight_of(random(*shape), "mxfp8", gemm_backend=backend)
    x = random(66000, shape[1])
    assert worst_row(linear(x, weight)[-3:], x[-3:], values) < BOUND


@matrix(backend=BACKENDS)
def test_a_small_payload_that_is_not_aligned(backend):
    weight, _ = weight_of(random(128, 256), "mxfp8", gemm_backend=backend)
    payload, scales = folded_for(weight, random(5, 256))
    shifted = payload.new_empty(payload.numel() + 1)[1:].view_as(payload).copy_(payload)
    assert torch.equal(multiply(shifted, scales, weight), multiply(payload, scales, weight))


def test_tune_writes_a_table_that_dispatch_uses(tmp_path):
    path = tmp_path / "table.json"
    assert cli.main(["tune", "--shape", "512x1024", "--weights", "mxfp4", "--m", "8", "64", "--output", str(path)]) == 0
    cut = tuning.read(path).entries["mxfp4", 512, 1024].low_m_max
    assert mx.select_backend("sm_90", "mxfp4", cut + 1, 512, 1024, tuning_table=path) == "cutlass"
    weight, values = weight_of(random(512, 1024), "mxfp4", tuning_table=path)
    x = random(50, 1024)
    assert worst_row(linear(x, weight), x, values) < BOUND

    other = tmp_path / "other.json"
    other.write_text(json.dumps(json.loads(path.read_text()) | {"gpu": "NVIDIA H20"}))
    with pytest.raises(ValueError, match="measured on NVIDIA H20,"):
        linear(x, weight_of(random(512, 1024), "mxfp4", tuning_table=other)[0])

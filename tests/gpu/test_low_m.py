"""The CuTeDSL kernels that take on more than a GEMM. `make sanitize` runs the tests with "small" in their names."""

import dataclasses
import itertools

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, Recipe, Shape, random_tokens
from mx_kernels.backends import Fused, Operands, Problem
from mx_kernels.backends.hopper import cutedsl, folding
from mx_kernels.backends.hopper.cutedsl import grouped
from mx_kernels.backends.hopper.cutedsl.policies import Policy
from mx_kernels.build import jit
from mx_kernels.ops import moe
from mx_kernels.plan import options
from mx_kernels.spec import experts as reference
from mx_kernels.spec import nvfp4
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import FOLDED, ROUNDINGS, gemm_format
from tests.gpu.test_hopper_gemms import BOUND, folded_for, random, uneven
from tests.matrix import matrix
from tests.moe.cases import RECIPES, assert_matches
from tests.runtime import fp8_cases

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
KINDS = {
    "mxfp8": ("mxfp8", torch.bfloat16),
    "mxfp4": ("mxfp4", torch.bfloat16),
    "nvfp4": ("nvfp4", torch.bfloat16),
    "fp8_block": ("fp8_block", torch.bfloat16),
    "mxfp4-fp16": ("mxfp4", torch.float16),
}
DENSE_GATES = [Gating(), Gating("silu", 1.5, 1.702, 1.0), Gating("gelu"), Gating("gelu_tanh")]
EXPERT_GATES = [*DENSE_GATES, Gating("situ"), Gating("situ", situ=(1.5, None)), Gating("relu2")]


class Dense:
    """A random weight, its values as the kernels see them, and its GEMMs."""

    def __init__(self, kind, n, k):
        (weights, self.dtype), values = KINDS[kind], random(n, k) / k**0.5
        if weights == "nvfp4":
            payload, scales, whole = nvfp4.quantize(values)
            self.weight = mx.prepare_weight(payload, scales, weights, global_scale=whole)
        elif weights == "fp8_block":
            self.weight = mx.prepare_weight(
                *fp8_cases.quantized(fp8_cases.patchy(n, k, DEVICE), (8, 128))[:2], "fp8", block=(8, 128)
            )
        else:
            self.weight = mx.prepare_weight(*mx.quantize(values, weights), weights)
        self.values = folding.values(
            self.weight.data, self.weight.scales, gemm_format(self.weight.format), k, torch.float64
        )
        self.problem = Problem("sm_90", weights, "mxfp8", n, k, FOLDED, self.dtype)

    def gemm(self, **fused):
        return cutedsl.Gemm(Fused(**vars(self.problem), **fused) if fused else self.problem, options.resolve(), DEVICE)

    def run(self, gemm, tile, payload, scales, bias):
        guarded = torch.full((len(payload) + 16, gemm.width), torch.nan, device=DEVICE, dtype=self.dtype)
        out = guarded[8:-8]
        gemm.run(tile, Operands(payload, scales, FOLDED, self.weight.data, self.weight.scales, FOLDED, bias, out))
        assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), tile
        return out

    def exact(self, x, bias=None, rounding="rceil"):
        quantized = mx.quantize(x.cpu(), "mxfp8", rounding=rounding)
        return mx.dequantize(*quantized, "mxfp8").to(DEVICE).double() @ self.values.T + (0 if bias is None else bias)


def worst(out, exact):
    return ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def tiles_of(gemm, m):
    """The candidates, and one whose blocks loop over row tiles."""
    return [*gemm.candidates(m), dataclasses.replace(gemm.default(m), split=1, stages=3, row_blocks=1)]


@matrix(kind=list(KINDS), shape=[(136, 2880), (200, 4096 + 736), (64, 32)])
def test_a_small_gemm_that_quantizes_its_input(kind, shape):
    layer, bias = Dense(kind, *shape), random(shape[0]).float()
    for m, rounding in zip((1, 2, 3, 4, 5, 8), itertools.cycle(ROUNDINGS)):
        gemm, x = layer.gemm(rounding=rounding), uneven(m, shape[1]).to(layer.dtype)
        exact = layer.exact(x, bias, rounding)
        for tile in tiles_of(gemm, m):
            out = layer.run(gemm, tile, x, x, bias)
            assert worst(out, exact) < BOUND, (m, tile)
            assert torch.equal(out, layer.run(gemm, tile, x, x, bias)), (m, tile)


@matrix(kind=["mxfp8", "mxfp4-fp16"], rounding=ROUNDINGS)
def test_a_small_identity_shows_each_element_as_the_reference_rounds_it(kind, rounding):
    layer = Dense(kind, 736, 736)
    weights = layer.problem.weights
    layer.weight = mx.prepare_weight(*mx.quantize(torch.eye(736, device=DEVICE), weights), weights)
    gemm, x = layer.gemm(rounding=rounding), uneven(3, 736).to(layer.dtype)
    x = torch.where(x.abs() < x.abs().mean(-1, keepdim=True) / 16, 0, x)  # none is small enough for folding to alter
    expected = mx.dequantize(*mx.quantize(x.cpu(), "mxfp8", rounding=rounding), "mxfp8").to(x)
    assert torch.equal(layer.run(gemm, gemm.default(3), x, x, None), expected)


def test_small_extreme_tokens_keep_to_themselves():
    layer = Dense("mxfp4", 128, 4096 + 736)
    gemm, x = layer.gemm(rounding="rceil"), random(8, 4096 + 736)
    x[1, 300], x[3, -1], x[4], x[5, 256:] = torch.nan, torch.inf, 0, 0
    x[6] *= 2.0**-100
    x[7] *= 2.0**80
    out, finite = layer.run(gemm, gemm.default(8), x, x, None), [0, 2, 5, 6, 7]
    assert out[[1, 3]].isnan().all() and not out[4].any()
    assert worst(out[finite], layer.exact(x[finite])) < BOUND
    out = layer.run(gemm, gemm.default(2), x[:2], x, None)
    assert out[1].isnan().all() and worst(out[:1], layer.exact(x[:1])) < BOUND


@matrix(kind=list(KINDS), shape=[(384, 2880), (128, 4096 + 736), (256, 32)])
def test_a_small_gated_gemm_is_the_plain_one_and_then_the_activation(kind, shape):
    layer, bias = Dense(kind, *shape), random(shape[0])
    plain = layer.gemm()
    for m, gating in zip((1, 8, 13, 16, 3, 40, 5, 2), itertools.cycle(DENSE_GATES)):
        gemm, x = layer.gemm(gating=gating), (uneven(m, shape[1]) / 4).to(layer.dtype)
        quantized, exact = folded_for(layer.weight, x), layer.exact(x, bias)
        for tile in tiles_of(gemm, m):
            rows = shape[0] // 64 if tile.split > 1 else 1
            both = layer.run(plain, dataclasses.replace(tile, row_blocks=rows), *quantized, bias)
            assert worst(both, exact) < BOUND, (m, tile)
            out, expected = layer.run(gemm, tile, *quantized, bias), reference.activate(both, gating)
            assert (out != expected).float().mean() < 0.2 and worst(out, expected.double()) < BOUND, (m, tile)


@pytest.mark.parametrize("gating", DENSE_GATES)
def test_a_small_gate_has_the_producers_bits(gating):
    layer = Dense("mxfp4", 1024, 736)
    gemm, quantized = layer.gemm(gating=gating), folded_for(layer.weight, uneven(32, 736))
    tile = gemm.default(32)
    both = layer.run(layer.gemm(), dataclasses.replace(tile, row_blocks=16), *quantized, None)
    apart = mx.act_mul_and_quant(both, "mxfp8", **dict(zip(Gating._fields[:4], gating, strict=False)))
    fused = mx.quantize(layer.run(gemm, tile, *quantized, None), "mxfp8")
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(fused, apart, strict=True))


class Experts:
    """A random layer, with the values that the kernels see."""

    def __init__(self, kind, shape):
        (format, self.dtype), self.shape = KINDS[kind], shape
        sizes = (shape.width, shape.hidden), (shape.hidden, shape.intermediate)
        matrices = [
            random(shape.experts, n, k) * (0.5 + torch.rand_like(random(shape.experts, n, 1))) / k**0.5
            for n, k in sizes
        ]
        self.biases = [random(shape.experts, n).float() if shape.biases else None for n, _ in sizes]
        more = {"gate_up_bias": self.biases[0], "down_bias": self.biases[1], "gated": shape.gating.gated}
        tensors = []
        for name, each in zip(("gate_up", "down"), matrices, strict=True):
            if format == "nvfp4":
                *stored, more[f"{name}_global_scales"] = map(torch.stack, zip(*map(nvfp4.quantize, each), strict=True))
            elif format == "fp8_block":
                more["block"], patched = (
                    (8, 128),
                    (fp8_cases.quantized(fp8_cases.patchy(*one.shape, DEVICE), (8, 128)) for one in each),
                )
                stored = list(map(torch.stack, zip(*patched, strict=True)))[:2]
            else:
                stored = mx.quantize(each, format)
            tensors += stored
        self.experts = mx.prepare_experts(*tensors, format.removesuffix("_block"), **more)

    def check(self, x, ids, weights, expert_map=None, on_input=False):
        """Runs the rule's tile and some others, each also in place."""
        gating, experts = self.shape.gating, self.experts
        layer = moe.layer_of(x, experts, ids, weights, expert_map, on_input, gating)
        given = experts.values, layer.experts, "mxfp8", None, expert_map, on_input, gating, self.biases
        gemm, expected = (
            grouped.Gemm(layer, options.resolve(), DEVICE),
            reference.fused_experts(x, ids, weights, *given),
        )
        rules = grouped.Rule(Policy(0, 0, 3), 1), grouped.Rule(Policy(64, 110, 0), 2)
        others = [grouped.default(layer, 1, 132, (rule, rule)) for rule in rules]
        for tile in (gemm.default(len(x)), *others):
            guarded, in_place = x.new_full((len(x) + 16, x.shape[1]), torch.nan), x.clone()
            for out, source in ((guarded[8:-8], x), (in_place, in_place)):
                gemm.run(tile, moe.call_of(out, source, experts, ids, weights, expert_map))
            assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), tile
            assert torch.equal(guarded[8:-8], in_place), tile
            assert_matches(in_place, expected, RECIPES["w4a8"])


@matrix(kind=list(KINDS), sizes=[(4, 2880, 736), (1, 160, 4096 + 96), (3, 32, 32), (8, 4096 + 160, 288)])
def test_a_small_layer_of_experts(kind, sizes):
    layer = Experts(kind, Shape(8, *sizes, Gating("silu", 7.0, 1.702, 1.0), biases=True))
    layer.check(*random_tokens(4, layer.shape, DEVICE, layer.dtype))


@matrix(gating=EXPERT_GATES, biases=[False, True])
def test_each_gate_of_small_experts(gating, biases):
    layer = Experts("mxfp4", Shape(4, 2, 736, 96, gating, biases))
    layer.check(*random_tokens(4, layer.shape, DEVICE))


@matrix(
    top_k=[1, 6],
    on_input=[False, True],
    indices=[torch.int32, torch.int64],
    weights=[torch.bfloat16, torch.float16, torch.float32],
)
def test_a_small_expert_map_and_ids_out_of_range(top_k, on_input, indices, weights):
    layer = Experts("mxfp8", Shape(5, top_k, 736, 544, biases=True))
    x, ids, gains = random_tokens(8, dataclasses.replace(layer.shape, experts=8), DEVICE)
    ids, gains = ids.to(indices), (gains - 0.5).to(weights)
    ids[1], ids[2, 0], ids[3, -1] = -1, (1 << 32) + 2 if indices == torch.int64 else 8, -(1 << 31)
    gains[1] = torch.nan
    for expert_map in (None, torch.tensor([4, -1, 0, 2, -1, 1, 3, 5], device=DEVICE)):
        layer.check(x, ids, gains, expert_map, on_input)
    layer.check(x, ids, gains, expert_map.int(), on_input)


def test_a_few_tokens_in_a_graph_whose_routing_is_written_just_before(monkeypatch):
    """Down reads the routing before it waits. Nothing is built after a first call of another size."""
    checkpoint = Checkpoint.random(shape := Shape(32, 4, 2880, 736, biases=True), Recipe("mxfp4"), DEVICE)
    experts, batches, ran = checkpoint.prepare(), [random_tokens(1, shape, DEVICE) for _ in range(8)], []
    monkeypatch.setattr(grouped.Gemm, "run", lambda *given, run=grouped.Gemm.run: ran.append(run(*given)))
    x, *routing = random_tokens(100, shape, DEVICE)
    mx.fused_experts(x, experts, *routing)
    monkeypatch.setattr(jit, "ensure", None)
    graph, outputs, routing = torch.cuda.CUDAGraph(), [], [each.clone() for each in batches[0][1:]]
    with torch.cuda.graph(graph):
        for x, *new in batches * 25:
            outputs.append(mx.fused_experts(x, experts, *map(lambda a, b: torch.mul(a, 1, out=b), new, routing)))
    graph.replay()
    assert len(ran) == 200 and all(torch.equal(out, outputs[index % 8]) for index, out in enumerate(outputs))
    expected = checkpoint.expected(*map(torch.cat, zip(*batches, strict=True)))
    assert_matches(torch.cat(outputs[:8]), expected, checkpoint.recipe)

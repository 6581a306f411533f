"""Tests of the expert kernels against the reference. Each runs interpreted and on a GPU, by its fixtures."""

import dataclasses
import functools
import importlib

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, Recipe, Shape, random_tokens
from mx_kernels.backends.experts import Scratch
from mx_kernels.backends.triton import moe
from mx_kernels.ops import moe as ops
from mx_kernels.plan import options
from mx_kernels.spec import experts as reference
from mx_kernels.spec.formats import FOLDED, MIXED
from mx_kernels.spec.reference import act_mul
from tests.moe.test_families import GATES, Family
from tests.runtime import uneven_weights
from tests.runtime.data import row_error

RECIPES = {
    "fp8-tensor-tensor": Recipe("fp8", per_token=False, per_channel=False),
    "fp8-tensor-channel": Recipe("fp8", per_token=False),
    "fp8-token-tensor": Recipe("fp8", per_channel=False),
    "fp8-token-channel": Recipe("fp8"),
    "w8a8": Recipe("mxfp8"),
    "w4a8": Recipe("mxfp4"),
    "w4a4": Recipe("mxfp4", activations="mxfp4"),
}
SMALL = Shape(experts=5, top_k=2, hidden=160, intermediate=96)
GEMM_BOUND = 5e-3
MODULES = {"triton": "triton.grouped", "cutlass": "hopper.cutlass.grouped"}


def recipes(*names):
    return pytest.mark.parametrize("recipe", [RECIPES[name] for name in names or RECIPES], ids=names or list(RECIPES))


def forced(experts, backend):
    """After they are prepared, so that Triton reads folded weights too."""
    return dataclasses.replace(experts, options=options.encode(gemm_backend=backend))


def assert_matches(out, expected, recipe):
    """A last bit of gate_up's result can move an element of the second quantization by a step.

    So the mean token is held to the bound between a fused graph and an eager one, and the worst to about a step.
    """
    used = expected.any(-1)
    assert not out[~used].any()
    errors = (out[used].double() - expected[used]).norm(dim=-1) / expected[used].double().norm(dim=-1)
    mean, worst = (6e-2, 0.6) if recipe.activations == "mxfp4" else (3e-2, 0.15)
    assert errors.sum() <= mean * len(errors) and (errors < worst).all(), (len(errors), errors.mean(), errors.max())


def check_each_gemm(checkpoint, experts, backend, x, ids, weights, tiles_of, inner_of=None, bound=GEMM_BOUND):
    """Runs a layer's steps with each tile, and holds each GEMM to the float64 product of its own input.

    ``inner_of`` the rows' experts is the second GEMM's input.
    """
    shape, device, given = checkpoint.shape, x.device, experts.activation_scales
    layer, call = (
        ops.layer_of(x, experts, ids, weights),
        ops.call_of(torch.empty_like(x), x, experts, ids, weights, None),
    )
    gemm = importlib.import_module(f"mx_kernels.backends.{MODULES[backend]}").Gemm(
        layer, options.resolve(disable="epilogue"), device
    )
    order = torch.arange(ids.numel(), device=device)
    order = (ids.flatten() * moe._SORT_LANES + order % moe._SORT_LANES).argsort(stable=True)
    owners = ids.flatten()[order]

    def product(rows, down):
        rows = reference.rounded(rows, checkpoint.activations, None if given is None else given[int(down)])
        parts = [rows[owners == each] @ checkpoint.values(each)[down].T for each in owners.unique().tolist()]
        return torch.cat(parts)

    def held(address, count):
        return memory[address - memory.data_ptr() :][: 4 * count].view(torch.int32)

    def run(tile, down):
        guarded = x.new_full((len(order) + 16, layer.shape(down)[0]), torch.nan)
        gemm.multiply(tile, down, call.down if down else call.gate_up, scratch, len(order), guarded[8:].data_ptr())
        assert not held(scratch.table, 4)[2:].any(), "the counters must be ready for another launch"
        assert guarded[:8].isnan().all() and guarded[-8:].isnan().all(), (tile, down)
        return guarded[8:-8]

    first = product(x[order // shape.top_k], down=False)
    # silu(32) is exactly 32, so the second GEMM's input is known to the bit.
    inner = inner_of(owners) if inner_of else first[:, : shape.intermediate]
    gate_up = torch.cat([torch.full_like(inner, 32), inner / 32], -1)
    second = product(act_mul(*gate_up.to(x.dtype).chunk(2, -1)), down=True) * weights.flatten()[order, None]
    gate_up = gate_up.to(x.dtype)
    for tile in tiles_of(gemm):
        memory, scratch = gemm.allocate(len(order), tile)
        gemm.steps.group(call, scratch, tile.tokens)
        assert torch.equal(held(scratch.pairs, len(order)), order.int()), tile
        assert row_error(run(tile, False), first) < bound, tile
        gemm.steps.activate(call, scratch._replace(results=gate_up.data_ptr()), done=False)
        assert row_error(run(tile, True)[order], second) < bound, tile


class TestKernels:
    @pytest.mark.parametrize("count", [64, 127, 896])
    def test_small_chunks_are_sorted_by_counting(self, device, monkeypatch, count):
        """Half of the experts are on another rank, one is crowded, and some ids are out of range."""
        monkeypatch.setattr(moe, "_COUNTED_PAIRS", range(1 << 20))
        monkeypatch.setattr(moe, "_COUNT_CHUNK", 1024 if device.type == "cuda" else 16)
        tokens, shape = 9001 if device.type == "cuda" else 37, Shape(count, 8, 32, 32)
        x, ids, weights = random_tokens(tokens, shape, device)
        ids = torch.randint_like(ids, -1, 2 * count + 1).index_fill(1, ids.new_zeros(1).long(), 5)
        expert_map = torch.arange(2 * count, device=device).flip(0) - count
        experts = Checkpoint.random(dataclasses.replace(shape, experts=8), RECIPES["w8a8"], device).prepare()
        layer = dataclasses.replace(ops.layer_of(x, experts, ids, weights, expert_map), experts=count)
        rows, counts, room = (torch.full((each,), -1, device=device).int() for each in (ids.numel(), count, 1 << 17))
        scratch = Scratch(*[0] * 4, rows.data_ptr(), counts.data_ptr(), 0, 0, room.data_ptr())
        moe.Steps(layer, device).sort(ops.call_of(x, x, experts, ids, weights, expert_map), scratch)
        local = torch.where((ids >= 0) & (ids < count), count - 1 - ids, count).flatten().long()
        assert torch.equal(rows.long(), torch.where(local < count, local.argsort(stable=True).argsort(), -1))
        assert torch.equal(counts.long(), local.bincount(minlength=count)[:count])

    @recipes()
    def test_a_small_layer_matches_the_reference(self, device, backend, token_counts, recipe):
        checkpoint = Checkpoint.random(SMALL, recipe, device)
        experts = checkpoint.prepare(backend)
        assert experts.layout == FOLDED
        for tokens in token_counts:
            x, ids, weights = random_tokens(tokens, SMALL, device)
            assert_matches(mx.fused_experts(x, experts, ids, weights), checkpoint.expected(x, ids, weights), recipe)

    @recipes("fp8-tensor-tensor", "w4a8")
    def test_small_gemms_with_an_empty_expert_and_a_crowded_one(self, device, backend, token_counts, tiles_of, recipe):
        checkpoint = Checkpoint.random(SMALL, recipe, device)
        x, ids, weights = random_tokens(max(token_counts), SMALL, device)
        ids[ids < 3] = 1
        check_each_gemm(checkpoint, checkpoint.prepare(backend), backend, x, ids, weights, tiles_of)

    @recipes("fp8-token-channel", "w4a8")
    def test_small_gemms_over_several_segments(self, device, backend, token_counts, tiles_of, long_shape, recipe):
        checkpoint = Checkpoint.random(long_shape, recipe, device)
        x, ids, weights = random_tokens(token_counts[0], long_shape, device, torch.float16)
        x[:, 4096:] *= 4
        check_each_gemm(checkpoint, checkpoint.prepare(backend), backend, x, ids, weights, tiles_of)

    @pytest.mark.parametrize(("format", "weak"), [("mxfp4", True), ("mxfp8", False)], ids=["in both", "in down"])
    def test_small_gemms_with_dead_and_weak_columns(self, device, backend, token_counts, tiles_of, format, weak):
        mixture = uneven_weights.Mixture(1, format, SMALL, device, uneven_weights.WEAK_COLUMNS, plain_gate_up=not weak)
        for tokens in token_counts:
            _, ids, weights = random_tokens(tokens, SMALL, device)
            given = mixture.leaning(ids[:, -1], down=False), ids, weights, tiles_of
            inner_of = functools.partial(mixture.leaning, down=True)
            check_each_gemm(mixture, mixture.experts, backend, *given, inner_of, uneven_weights.BOUND)

    @pytest.mark.parametrize(("top_k", "weight_on_input"), [(1, False), (3, False), (3, True)])
    def test_a_small_expert_map_and_ids_out_of_range(self, device, backend, token_counts, top_k, weight_on_input):
        checkpoint = Checkpoint.random(SMALL, RECIPES["w8a8"], device)
        experts, expert_map = (
            checkpoint.prepare(backend),
            torch.tensor([4, -1, 0, 2, -1, 1, 3, 5], device=device),
        )
        for tokens in token_counts:
            x, ids, weights = random_tokens(tokens, dataclasses.replace(SMALL, experts=8, top_k=top_k), device)
            ids, weights = ids.long(), (weights - 0.5).bfloat16()
            ids[1::5], ids[2::7, 0] = -1, (1 << 32) + 2
            more = {"expert_map": expert_map.int(), "weight_on_input": weight_on_input}
            out = mx.fused_experts(x, experts, ids, weights, **more)
            assert_matches(out, checkpoint.expected(x, ids, weights, **more), checkpoint.recipe)
        assert not mx.fused_experts(x[:2], experts, torch.ones_like(ids[:2]), weights[:2], **more).any()

    @recipes("fp8-token-channel", "w8a8")
    def test_small_extreme_tokens_keep_to_themselves(self, device, backend, recipe):
        """A token 2^-20 of the others would vanish under one scale for all."""
        checkpoint = Checkpoint.random(SMALL, recipe, device)
        x, ids, weights = random_tokens(5, SMALL, device)
        ids[:], x[0, 7], x[1, -1], x[2] = ids[0].clone(), torch.nan, torch.inf, 0
        x[3] *= 2.0**-20
        experts = checkpoint.prepare(backend)
        out = mx.fused_experts(x, experts, ids, weights)
        assert out[:2].isnan().all() and out[3].any()
        assert_matches(out[2:], checkpoint.expected(x[2:], ids[2:], weights[2:]), recipe)
        assert mx.fused_experts(x[:0], experts, ids[:0], weights[:0]).shape == (0, SMALL.hidden)

    def test_small_channels_keep_their_own_scales(self, device, backend):
        """Some output channels are 2^-20 of the rest, which one scale for an expert could not hold."""
        checkpoint = Checkpoint.random(SMALL, RECIPES["fp8-token-channel"], device)
        checkpoint.down_scales[:, 10:50] *= 2.0**-20
        x, ids, weights = random_tokens(3, SMALL, device)
        out = mx.fused_experts(x, checkpoint.prepare(backend), ids, weights)
        expected = checkpoint.expected(x, ids, weights)
        assert_matches(out[:, 10:50], expected[:, 10:50], checkpoint.recipe)

    @pytest.mark.parametrize("gate", GATES)
    def test_a_small_layer_with_each_gate_and_biases(self, device, backend, token_counts, gate):
        family = Family(gate, "mxfp8" if "situ" in gate else "mxfp4", interleaved=gate == "oai", device=device)
        experts = forced(family.prepare(), backend)
        for tokens in token_counts:
            batch = family.tokens(tokens, top_k=1 if gate == "clamped" else 2)
            assert_matches(family.run(experts, *batch), family.formula(*batch), RECIPES["w4a8"])

    def test_a_small_layer_with_outputs_far_beyond_fp16(self, device, backend):
        family = Family("oai", device=device)
        family.matrices[1] *= 2.0**20
        family.biases[1] *= 2.0**20
        batch = family.tokens(3)
        expected = family.formula(*batch)
        assert expected.abs().mean() > 30 * 65504
        assert_matches(family.run(forced(family.prepare(), backend), *batch), expected, RECIPES["w4a8"])


def check_adapters(family, experts, tokens, top_k, expert_map=None, on_input=False):
    """Two adapters and none, by turns, against a formula that merges nothing and shares no code with the reference."""
    x, ids, weights = family.tokens(tokens, top_k)
    if experts.layout == MIXED:
        x[:, :32] = 0
    local = (ids if expert_map is None else expert_map[ids]).flatten()
    sizes = torch.tensor([0, 3, 3], device=x.device)[:, None, None, None]
    first, second = (
        sizes * torch.randn(3, *each.shape, device=x.device) / each.shape[2] ** 0.5 for each in family.matrices
    )
    owners = torch.arange(ids.numel(), device=x.device) // top_k % 3

    def by_pair(matrices, rows):
        return torch.einsum("pnk,pk->pn", matrices[owners, local], rows.float())

    def add_down(inner, factors, parts):
        parts += by_pair(second, inner).view_as(parts) * factors[..., None]

    def multiply(which, rows):
        weight, rows = (
            mx.dequantize(*mx.quantize(*each), each[1], dtype=torch.float32)
            for each in ((family.matrices[which], family.format), (rows, "mxfp8"))
        )
        return torch.einsum("pnk,pk->pn", weight[local], rows) + family.biases[which][local]

    rows = (x[:, None] * (weights if on_input else torch.ones_like(weights))[..., None]).flatten(0, 1).to(x.dtype)
    added = by_pair(first, rows).to(x.dtype)
    both = (multiply(0, rows).to(x.dtype) + added).float()
    halves = (both[:, 0::2], both[:, 1::2]) if family.interleaved else both.chunk(2, -1)
    inner = GATES[family.gate][1](*(halves if family.gated else (None, both))).to(x.dtype)
    shares = (local >= 0).view_as(ids) * (1 if on_input else weights)
    expected = ((multiply(1, inner) + by_pair(second, inner)).view(tokens, top_k, -1) * shares[..., None]).sum(1)

    bound = ops.BoundExperts(experts, on_input, reference.Gating(**GATES[family.gate][0]))
    adapters = reference.Adapters(added, family.interleaved, add_down)
    bound.adapted(out := torch.empty_like(x), x, ids, weights, expert_map, adapters)
    assert_matches(out, expected, RECIPES["w4a8"])


class TestAdapters:
    @pytest.mark.parametrize(
        ("gate", "top_k", "biased", "on_input"),
        [("oai", 2, True, False), ("plain", 2, False, False), ("relu2", 1, False, False), ("plain", 1, True, True)],
    )
    def test_a_small_layer_with_adapters(self, device, backend, token_counts, gate, top_k, biased, on_input):
        family = Family(gate, interleaved=gate == "oai", device=device)
        experts = forced(family.prepare(), backend)
        if not biased:
            experts, family.biases[1] = dataclasses.replace(experts, down_bias=None), 0 * family.biases[1]
        expert_map = None if biased else torch.tensor([2, -1, 0, 3], device=device)
        for tokens in {6, *token_counts}:
            check_adapters(family, experts, tokens, top_k, expert_map, on_input)

    def test_a_small_layer_with_adapters_and_an_exact_expert(self, device):
        family = Family("oai", interleaved=True, device=device)
        family.spoil(1)
        experts = family.prepare()
        assert experts.layout == MIXED
        check_adapters(family, experts, 5, 3)


class TestExactPath:
    @pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
    def test_a_small_layer_with_one_exact_expert_among_folded_ones(self, device, token_counts, format):
        family = Family("oai", format, interleaved=True, device=device)
        x, ids, weights = family.tokens(token_counts[0])
        family.spoil(int(ids[0, 0]))
        experts, x[:, :32] = family.prepare(), 0
        assert experts.layout == MIXED
        assert_matches(family.run(experts, x, ids, weights), family.formula(x, ids, weights), RECIPES["w4a8"])
        expert_map = torch.where(torch.arange(4, device=device) == ids[0, 0], ids[0, 0], -1)
        expected = family.formula(x, expert_map[ids], weights)
        assert_matches(family.run(experts, x, ids, weights, expert_map=expert_map), expected, RECIPES["w4a8"])

    @recipes("w8a8", "w4a4")
    def test_a_small_layer_that_cannot_be_folded(self, device, token_counts, recipe, caplog):
        checkpoint = Checkpoint.random(SMALL, recipe, device)
        checkpoint.gate_up_scales[:, 0, 0] += 20
        x, ids, weights = random_tokens(token_counts[0], SMALL, device)
        x[:, :32] = 0
        experts = checkpoint.prepare()
        assert experts.layout == MIXED and "folding gate_up of expert 0" in caplog.text
        check_each_gemm(checkpoint, experts.halves()[1], "triton", x, ids, weights, lambda gemm: gemm.candidates(1))

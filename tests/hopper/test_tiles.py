"""Every tile that a rule or the tuner can pick must be one that the kernel can launch."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.hopper import cutedsl
from mx_kernels.backends.hopper.cutedsl import grouped as few
from mx_kernels.backends.hopper.cutedsl import tiles as low
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.backends.hopper.cutlass import tiles as high
from mx_kernels.plan import dispatch, options, tuning
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import FOLDED, ceil_div
from tests.moe.test_compiles import layer_of

H100 = (132, 66, 39, 30, 22, 17, 15, 15)
SMALL_SLICE = (16, 8, 5, 4, 3, 2, 2, 0)
seeded = settings(derandomize=True, deadline=None, max_examples=300)
rows = st.integers(1, 130) | st.integers(1, 100_000)
problems = st.builds(
    lambda weights, n, blocks: Problem("sm_90", weights, "mxfp8", n, 32 * blocks, FOLDED),
    st.sampled_from(["mxfp8", "mxfp4"]),
    st.integers(1, 300) | st.integers(1, 300_000),
    st.integers(1, 20) | st.integers(1, 4096),
)


@seeded
@given(problems, rows, st.sampled_from([16, 78, 114, 132]))
def test_low_m_tiles(problem, m, sms):
    row_tiles = ceil_div(problem.n, 64)
    for tile in low.candidates(problem, m, sms):
        assert tile.shared_bytes(problem) <= 227 * 1024
        assert 2 <= tile.stages <= 63, "the header has room for 127 barriers"
        assert 1 <= tile.split <= min(8, ceil_div(problem.k, 256))
        assert tile.row_blocks == row_tiles if tile.split > 1 else 1 <= tile.row_blocks <= min(row_tiles, 65535)


@seeded
@given(problems, rows, st.sampled_from([16, 132]), st.sampled_from([{"gating": SILU}, {"rounding": "rceil"}]))
def test_fused_low_m_tiles(problem, m, sms, fusion):
    problem = Fused(**vars(problem) | {"n": problem.n * 128}, **fusion)
    m, row_tiles = min(m, len(cutedsl.fuses(problem))), problem.n // (128 if problem.gating else 64)
    for tile in low.candidates(problem, m, sms) if m else ():
        assert tile.shared_bytes(problem, m) <= 227 * 1024 and tile.tokens in low.widths(problem)
        assert 2 <= tile.stages <= 63 and 1 <= tile.split <= min(8, ceil_div(problem.k, 256))
        assert tile.row_blocks == row_tiles if tile.split > 1 else 1 <= tile.row_blocks <= min(row_tiles, 65535)


@seeded
@given(st.sampled_from(["mxfp4", "nvfp4"]), st.integers(1, 4 * 132), st.integers(1, 64), st.integers(1, 8))
def test_a_gates_tiles_all_run_at_once_where_they_can(weights, row_tiles, steps, m):
    problem = Fused("sm_90", weights, "mxfp8", 128 * row_tiles, 256 * steps, FOLDED, gating=SILU)
    tile = low.default(problem, m, 132)
    assert tile.row_blocks == row_tiles
    assert ceil_div(row_tiles * tile.split, 132) * (tile.shared_bytes(problem, m) + 1024) <= 228 * 1024


def test_four_bit_weights_split_k_evenly_where_they_can():
    def splits(weights, n, k):
        return [low.default(Problem("sm_90", weights, "mxfp8", n, k, FOLDED), m, 132).split for m in (8, 16, 32)]

    assert splits("mxfp4", 5120, 17920) == splits("mxfp4", 5120, 25600) == splits("nvfp4", 5120, 25600) == [4, 4, 4]
    assert splits("mxfp4", 4096, 14336) == [8, 6, 5]
    assert splits("mxfp4", 6144, 4096) == [4, 4, 3]


@pytest.mark.parametrize(
    ("n", "k", "is_alone"),
    [(28672, 4096, True), (4096, 14336, True), (4096, 4096, False), (5120, 25600, False), (2560, 16384, False)],
    ids=["wide", "split in two", "small", "too few blocks", "clusters that would not all fit"],
)
def test_a_large_fp8_weight_takes_whole_multiprocessors_where_it_fills_them(n, k, is_alone):
    problem = Problem("sm_90", "fp8_block", "mxfp8", n, k, FOLDED)
    for m in (1, 16):
        tile = low.default(problem, m, 132)
        assert (tile.shared_bytes(problem) > 200_000 and tile.split * tile.row_blocks <= 132) == is_alone


def test_the_low_m_gate_is_used_only_where_it_gains():
    def most(weights, n, k):
        return len(cutedsl.fuses(Fused("sm_90", weights, "mxfp8", n, k, FOLDED, gating=SILU)))

    assert [most("mxfp4", *shape) for shape in ((28672, 4096), (3072, 576), (7168, 8192))] == [8, 8, 0]
    assert (most("nvfp4", 28672, 4096), most("mxfp8", 28672, 4096)) == (8, 0)


@seeded
@given(st.sampled_from(["mxfp8", "mxfp4", "nvfp4"]), st.integers(1, 8), st.integers(1, 2048), st.integers(1, 8))
def test_tiles_of_experts_with_few_tokens(weights, top_k, blocks, tokens):
    layer = layer_of("sm_90", weights, FOLDED, top_k=top_k, intermediate=32 * blocks)
    tile = few.default(layer, tokens, 132)
    for down, (split, stages, *_) in enumerate((tile.gate_up, tile.down)):
        assert few.shared_bytes(layer, down, split, stages) <= 227 * 1024 and 1 <= stages <= 63
        assert 1 <= split <= min(8 // (top_k if down else 1), ceil_div(layer.shape(down)[1], 256))


def test_which_layers_of_experts_have_a_path_for_few_tokens():
    def chosen(layer, missing=None, **settings):
        return dispatch.choose(layer, options.resolve(**settings), {"hopper.cutedsl": missing}.get)

    layer = layer_of("sm_90", "mxfp4", FOLDED, top_k=4)
    assert chosen(layer).few_tokens and "cutedsl" in chosen(layer).for_experts()
    assert not chosen(layer, batch_invariant=True).few_tokens and not chosen(layer, gemm_backend="cutlass").few_tokens
    assert chosen(layer, "not installed").passed_over == ("cutedsl: not installed",)
    others = {"top_k": 9}, {"n": 1 << 17}, {"activations": "mxfp4"}, {"activations": "fp8"}, {"arch": "sm_100"}
    for change in others:
        other = chosen(dataclasses.replace(layer, **change), "not installed")
        assert not other.few_tokens and not other.fell_back


@seeded
@given(problems, rows, st.sampled_from([H100, SMALL_SLICE]))
def test_high_m_tiles(problem, m, capacities):
    candidates = high.candidates(problem, m, capacities)
    assert high.default(problem, m, capacities) in candidates
    for tile in candidates:
        assert tile.split <= ceil_div(problem.k, 256)
        assert 1 <= tile.clusters(problem, m, capacities) <= capacities[tile.pair * tile.split - 1]


@seeded
@given(st.integers(1, 180))
def test_one_tile_holds_an_expert_with_a_little_more_than_the_mean(m):
    """A second one would read its weights again."""
    assert m < grouped.default(m, "mxfp4").tokens <= 2 * m + 64


def test_each_grouped_tile_has_its_range_of_means():
    widths = {1: 32, 12: 32, 13: 64, 32: 64, 33: 128, 74: 128, 75: 192, 1023: 192, 1024: 256, 1 << 24: 256}
    assert {m: grouped.default(m, "mxfp8").tokens for m in widths} == widths
    widths |= {33: 64, 48: 64, 49: 128, 160: 192, 161: 256, 1023: 256}
    assert {m: grouped.default(m, "mxfp4").tokens for m in widths} == widths


def test_the_shipped_tiles_are_still_candidates():
    """Any other would be ignored, with a warning on every start."""
    stored = [
        (Problem("sm_90", weights, "mxfp8", n, k, FOLDED), backend, m, tile)
        for (weights, n, k), entry in tuning.read(tuning._SHIPPED).entries.items()
        for backend, tiles in entry.tiles.items()
        for m, tile in tiles.items()
    ]
    assert stored
    for problem, backend, m, tile in stored:
        candidates = low.candidates(problem, m, 132) if backend == "cutedsl" else high.candidates(problem, m, H100)
        assert tile in map(dataclasses.asdict, candidates)

"""How the low-M GEMM divides a problem among ``sms`` multiprocessors."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.hopper.cutedsl import policies
from mx_kernels.backends.hopper.cutedsl.policies import Policy
from mx_kernels.backends.hopper.layout import DEPTH, HEADER_BYTES, TILE_BYTES, TILE_K, TILE_N, WARPS
from mx_kernels.spec.formats import FP8_FORMATS, ceil_div, gemm_format, round_up

TOKENS = (8, 16, 32, 64)
_MOST_HELD = 1 << 16
"""The bytes of its own quantized tokens that a block may have to hold."""


def fusions(problem: Problem) -> tuple[bool, bool]:
    """Whether the kernel applies a gate, and whether it quantizes its input."""
    return (bool(problem.gating), bool(problem.rounding)) if isinstance(problem, Fused) else (False, False)


def widths(problem: Problem) -> tuple[int, ...]:
    """A gate gains nothing in the wider tiles."""
    return TOKENS[:1] if any(fusions(problem)) else TOKENS


def most_quantized(k: int, elements: int = _MOST_HELD) -> int:
    """The most tokens that a kernel can quantize itself, which it pads to a power of two."""
    return max(group for group in (0, 1, 2, 4, 8) if group * k <= elements)


def steps_of(k: int) -> int:
    return ceil_div(k, DEPTH * TILE_K)


def stage_bytes(weights: str) -> int:
    return DEPTH * TILE_BYTES[gemm_format(weights)]


def held_bytes(k: int, split: int, m: int) -> int:
    """Those of the tokens that a block quantizes, with their units."""
    return round_up(ceil_div(steps_of(k), split) << (m - 1).bit_length(), 8) * (DEPTH * TILE_K + 4)


def fixed_bytes(parts: int, columns: int) -> int:
    """Those of the barriers, and of the sums that the blocks of a cluster exchange."""
    return HEADER_BYTES + (round_up(WARPS, parts) * 64 * columns if parts > 1 else 0)


@dataclass(frozen=True)
class Tile:
    tokens: int
    split: int
    """Blocks that share a tile's K."""
    stages: int
    row_blocks: int
    """Blocks along N. With fewer than there are row tiles, each loops over several, and K is not split."""
    prefetch: int

    def shared_bytes(self, problem: Problem, m: int = 1) -> int:
        gated, quantizes = fusions(problem)
        x = held_bytes(problem.k, self.split, m) if quantizes else self.stages * DEPTH * TILE_K * self.tokens
        return fixed_bytes(self.split, (1 + gated) * self.tokens) + self.stages * stage_bytes(problem.weights) + x


def make(problem: Problem, m: int, sms: int, tokens: int, policy: Policy) -> Tile:
    """With a gate, a block takes a row tile of the gate and one of up, which count as one."""
    blocks, sides = max(1, int(policy.blocks_per_sm * sms) // ceil_div(m, tokens)), 1 + fusions(problem)[0]
    row_tiles, steps = ceil_div(problem.n, sides * TILE_N), steps_of(problem.k)
    split, rounds = max(1, min(8, blocks // row_tiles, ceil_div(sides * steps, 2), steps)), ceil_div(row_tiles, blocks)
    fixed, one = (Tile(tokens, split, stages, 0, 0).shared_bytes(problem, m) for stages in (0, 1))
    stages = min((policy.kib * 1024 - fixed) // (one - fixed), ceil_div(steps, split) * sides * rounds)
    return Tile(tokens, split, max(2, stages), ceil_div(row_tiles, rounds), policy.prefetch)


class Cost(NamedTuple):
    """What a tile loses, roughly as a share of its time. The terms are sized to rank tiles as they were timed."""

    crowding: float
    """Another number of blocks to a multiprocessor than the search found best for weights of this size."""
    second_round: float
    """A gate with more tiles than blocks. The last round may leave one block to a multiprocessor, too few to decode."""
    uneven_split: float
    """K in 3, 5, 6 or 7 parts, in a 4-bit weight that is not small."""
    sharing: float
    """An FP8 weight that is not small, for up to 16 tokens, on blocks that ``_are_alone`` does not hold for. Those that
    start early crowd onto whichever multiprocessors are free, and then end at different times."""


_CROWDING = {Policy(blocks_per_sm=3, kib=72, prefetch=4): 0.05, Policy(blocks_per_sm=4, kib=54, prefetch=2): 0.15}
"""The policies that compete with the searched one."""


def _minds_sharing(problem: Problem, tokens: int) -> bool:
    is_large = problem.n * problem.k >= policies.MEDIUM
    return problem.weights == "mxfp8" and is_large and tokens <= 16 and not any(fusions(problem))


def _are_alone(tile: Tile, problem: Problem, sms: int) -> bool:
    """Whether most multiprocessors get one block, all at once. A cluster lies within a group of 16 to 18 of them."""
    clusters_fit = tile.split <= 2 or tile.row_blocks <= sms // 18 * (16 // tile.split)
    return (
        clusters_fit and tile.shared_bytes(problem) > 114 * 1024 and 0.75 * sms <= tile.split * tile.row_blocks <= sms
    )


def _cost(tile: Tile, problem: Problem, sms: int, crowding: float) -> Cost:
    gated, decodes = fusions(problem)[0], problem.weights != "mxfp8"
    minds_split = decodes and not gated and tile.tokens <= 32 and problem.n * problem.k >= policies.MEDIUM
    return Cost(
        crowding,
        second_round=0.25 * (gated and tile.row_blocks * 2 * TILE_N < problem.n),
        uneven_split=0.1 * (minds_split and tile.split.bit_count() > 1),
        sharing=0.06 * (_minds_sharing(problem, tile.tokens) and not _are_alone(tile, problem, sms)),
    )


def candidates(problem: Problem, m: int, sms: int) -> list[Tile]:
    """The cheapest comes first. FP8 has MXFP8's, since the policies leave room for its few bytes of block scales."""
    problem = replace(problem, weights="mxfp8") if problem.weights in FP8_FORMATS else problem
    tokens = next((each for each in widths(problem) if m <= each), widths(problem)[-1])
    tile_of = functools.partial(make, problem, m, sms, tokens)
    searched = policies.searched(problem.weights, problem.n * problem.k, tokens, *fusions(problem))
    crowding = _CROWDING | ({policies.ALONE: 0.02} if _minds_sharing(problem, tokens) else {}) | {searched: 0.0}
    best = min(crowding, key=lambda policy: sum(_cost(tile_of(policy), problem, sms, crowding[policy])))
    return list(dict.fromkeys(map(tile_of, (best, *policies.FOR_TUNING) if m <= 2 * tokens else (best,))))


def default(problem: Problem, m: int, sms: int) -> Tile:
    return candidates(problem, m, sms)[0]

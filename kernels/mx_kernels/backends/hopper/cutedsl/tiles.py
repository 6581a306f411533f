"""How the low-M GEMM divides a problem among ``sms`` multiprocessors."""

import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

from mx_kernels.backends import Fused, Problem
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
    """Further stages that are fetched into L2 while the preceding kernel runs."""

    def shared_bytes(self, problem: Problem, m: int = 1) -> int:
        gated, quantizes = fusions(problem)
        x = held_bytes(problem.k, self.split, m) if quantizes else self.stages * DEPTH * TILE_K * self.tokens
        return fixed_bytes(self.split, (1 + gated) * self.tokens) + self.stages * stage_bytes(problem.weights) + x


class Policy(NamedTuple):
    blocks_per_sm: float
    kib: int
    prefetch: int


_SIZES = (27e6, 100e6, 300e6)
_POLICIES = {
    ("mxfp8", 8): ((2.5, 72, 4), (2, 110, 4), (64, 72, 4)),
    ("mxfp8", 16): ((2.5, 72, 16), (2.5, 110, 4), (2, 220, 2)),
    ("mxfp8", 32): ((1.5, 110, 2), (1, 220, 2), (1, 220, 4)),
    ("mxfp8", 64): ((1.5, 72, 2), (1, 220, 2), (1, 220, 2)),
    ("mxfp4", 8): ((3, 36, 8), (4, 36, 2), (2, 110, 8)),
    ("mxfp4", 16): ((3, 36, 0), (3, 44, 0), (2, 110, 2)),
    ("mxfp4", 32): ((2.5, 44, 16), (2.5, 54, 2), (2, 110, 0)),
    ("mxfp4", 64): ((1.5, 72, 2), (2, 110, 0), (2, 110, 0)),
    ("nvfp4", 16): ((3, 36, 0), (3, 44, 0), (4, 54, 2)),
    ("nvfp4", 32): ((2.5, 44, 16), (2.5, 54, 2), (4, 54, 2)),
}
"""For weights of each size, as ``_SIZES`` divides them, and the last for any larger; searched over models' layers.

A small weight gains most from leaving room for its neighbours, and a large one from a deep pipeline. MXFP4 wants more
blocks, because one warpgroup decodes more slowly than its share of the memory delivers. NVFP4 decodes more slowly
still, and follows MXFP4 where it has no entry.
"""
_GATED = {
    ("mxfp8", 8): ((2.5, 72, 4), (1, 220, 4)),
    ("mxfp4", 8): ((4, 36, 2), (4, 36, 2), (2, 110, 4), (4, 54, 2)),
}
_ONE_ROUND = ((3, 72, 4), (4, 54, 2))
"""For a gate with more tiles than its rule has blocks. A second round could leave one block to a multiprocessor."""
_EVEN_SPLIT = (3, 72, 4)
"""For a 4-bit weight that is not small, if its rule splits K in 3, 5, 6 or 7 parts and this in a power of two."""
_QUANTIZING = {
    ("mxfp8", 8): ((2, 110, 4), (2, 110, 4), (64, 54, 2)),
    ("mxfp4", 8): ((2, 54, 4), (4, 36, 2), (2, 110, 4)),
}
_OTHERS = ((1, 220, 4), (2, 54, 4), (2, 110, 4), (3, 72, 4), (4, 36, 2), (4, 54, 2), (64, 54, 2))


def make(problem: Problem, m: int, sms: int, tokens: int, policy: Policy) -> Tile:
    """With a gate, a block takes a row tile of the gate and one of up, which count as one."""
    blocks, sides = max(1, int(policy.blocks_per_sm * sms) // ceil_div(m, tokens)), 1 + fusions(problem)[0]
    row_tiles, steps = ceil_div(problem.n, sides * TILE_N), steps_of(problem.k)
    split, rounds = max(1, min(8, blocks // row_tiles, ceil_div(sides * steps, 2), steps)), ceil_div(row_tiles, blocks)
    fixed, one = (Tile(tokens, split, stages, 0, 0).shared_bytes(problem, m) for stages in (0, 1))
    stages = min((policy.kib * 1024 - fixed) // (one - fixed), ceil_div(steps, split) * sides * rounds)
    return Tile(tokens, split, max(2, stages), ceil_div(row_tiles, rounds), policy.prefetch)


def candidates(problem: Problem, m: int, sms: int) -> list[Tile]:
    """The rule's tile comes first. FP8 has MXFP8's, since the policies leave room for its few bytes of block scales."""
    problem = replace(problem, weights="mxfp8") if problem.weights in FP8_FORMATS else problem
    gated, quantizes = fusions(problem)
    tokens = next((each for each in widths(problem) if m <= each), widths(problem)[-1])
    rules = _QUANTIZING if quantizes else _GATED if gated else _POLICIES
    by_size = rules.get((problem.weights, tokens)) or rules["mxfp4", tokens]
    rule = by_size[min(bisect.bisect(_SIZES, problem.n * problem.k), len(by_size) - 1)]
    if gated:
        rule = next((each for each in (rule, *_ONE_ROUND) if problem.n <= each[0] * sms * 2 * TILE_N), rule)
    elif problem.weights != "mxfp8" and tokens <= 32 and problem.n * problem.k >= _SIZES[0]:
        splits = {each: make(problem, m, sms, tokens, Policy(*each)).split for each in (rule, _EVEN_SPLIT)}
        rule = next((each for each, split in splits.items() if split.bit_count() == 1), rule)
    policies = (rule, *_OTHERS) if m <= 2 * tokens else (rule,)
    return list(dict.fromkeys(make(problem, m, sms, tokens, Policy(*each)) for each in policies))


def default(problem: Problem, m: int, sms: int) -> Tile:
    return candidates(problem, m, sms)[0]

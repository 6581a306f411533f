"""How the low-M GEMM divides a problem among ``sms`` multiprocessors."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from mx_kernels.backends import Problem
from mx_kernels.backends.hopper.layout import TILE_BYTES, TILE_K, TILE_N
from mx_kernels.spec.formats import ceil_div, round_up, weight_format

TOKENS = (8, 16, 32, 64)
_HEADER_BYTES, _DEPTH, _WARPS = 1024, 2, 4  # as in kernel.py, which is too slow to import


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

    def shared_bytes(self, problem: Problem) -> int:
        stage = _DEPTH * (self.tokens * TILE_K + TILE_BYTES[weight_format(problem.weights)])
        exchange = round_up(_WARPS, self.split) * 64 * self.tokens if self.split > 1 else 0
        return _HEADER_BYTES + self.stages * stage + exchange


class _Policy(NamedTuple):
    blocks_per_sm: float
    kib: int
    prefetch: int


_SIZES = (27e6, 100e6)
_POLICIES = {
    ("mxfp8", 8): ((2.5, 72, 4), (2, 110, 4), (64, 72, 4)),
    ("mxfp8", 16): ((2.5, 72, 16), (2.5, 110, 4), (2, 220, 2)),
    ("mxfp8", 32): ((1.5, 110, 2), (1, 220, 2), (1, 220, 4)),
    ("mxfp8", 64): ((1.5, 72, 2), (1, 220, 2), (1, 220, 2)),
    ("mxfp4", 8): ((3, 36, 8), (4, 36, 2), (2, 110, 8)),
    ("mxfp4", 16): ((3, 36, 0), (3, 44, 0), (2, 110, 2)),
    ("mxfp4", 32): ((2.5, 44, 16), (2.5, 54, 2), (2, 110, 0)),
    ("mxfp4", 64): ((1.5, 72, 2), (2, 110, 0), (2, 110, 0)),
}
"""For weights with few, more and many elements, as ``_SIZES`` divides them; searched over seven models' decoder layers.

A small weight gains most from leaving room for its neighbours, and a large one from a deep pipeline. MXFP4 wants more
blocks, because one warpgroup decodes more slowly than its share of the memory delivers.
"""
_OTHERS = ((1, 220, 4), (2, 54, 4), (2, 110, 4), (3, 72, 4), (4, 36, 2), (4, 54, 2), (64, 54, 2))


def _make(problem: Problem, m: int, sms: int, tokens: int, policy: _Policy) -> Tile:
    blocks = max(1, int(policy.blocks_per_sm * sms) // ceil_div(m, tokens))
    row_tiles, steps = ceil_div(problem.n, TILE_N), ceil_div(problem.k, _DEPTH * TILE_K)
    split, rounds = max(1, min(8, blocks // row_tiles, ceil_div(steps, 2))), ceil_div(row_tiles, blocks)
    fixed, one = (Tile(tokens, split, stages, 0, 0).shared_bytes(problem) for stages in (0, 1))
    stages = min((policy.kib * 1024 - fixed) // (one - fixed), ceil_div(steps, split) * rounds)
    return Tile(tokens, split, max(2, stages), ceil_div(row_tiles, rounds), policy.prefetch)


def candidates(problem: Problem, m: int, sms: int) -> list[Tile]:
    """The rule's tile comes first."""
    tokens = next((each for each in TOKENS if m <= each), TOKENS[-1])
    rule = _POLICIES[problem.weights, tokens][bisect.bisect(_SIZES, problem.n * problem.k)]
    policies = (rule, *_OTHERS) if m <= 2 * tokens else (rule,)
    return list(dict.fromkeys(_make(problem, m, sms, tokens, _Policy(*each)) for each in policies))


def default(problem: Problem, m: int, sms: int) -> Tile:
    return candidates(problem, m, sms)[0]

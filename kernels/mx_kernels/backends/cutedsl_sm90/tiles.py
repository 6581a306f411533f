"""How the low-M GEMM divides a problem."""

from dataclasses import dataclass

from mx_kernels.backends import Problem
from mx_kernels.formats import ceil_div, round_up
from mx_kernels.sm90_weights import TILE_N

TOKENS = (8, 16, 32, 64)
VARIANTS = tuple((tokens, groups) for tokens in TOKENS for groups in (1, 2, 4) if (tokens, groups) != (64, 4))
_HEADER_BYTES = 1024


def _stage(problem: Problem) -> tuple[int, int]:
    """The columns in a stage, and the bytes of one warpgroup's weights there."""
    return (256, 8448) if problem.weights == "mxfp4" else (128, 8192)


@dataclass(frozen=True)
class Tile:
    tokens: int
    groups: int
    split: int
    stages: int
    row_blocks: int
    prefetch: int

    def shared_bytes(self, problem: Problem) -> int:
        columns, weight_bytes = _stage(problem)
        exchange = round_up(4 * self.groups, self.split) * 64 * self.tokens if self.split > 1 else 0
        return _HEADER_BYTES + self.stages * (self.tokens * columns + self.groups * weight_bytes) + exchange


def make(problem: Problem, tokens: int, groups: int, split: int, kib: int, rounds: int, prefetch: int) -> Tile:
    blocks = ceil_div(ceil_div(problem.n, TILE_N * groups), rounds)
    fixed, one = (Tile(tokens, groups, split, stages, blocks, 0).shared_bytes(problem) for stages in (0, 1))
    return Tile(tokens, groups, split, min(32, (kib * 1024 - fixed) // (one - fixed)), blocks, prefetch)


def default(problem: Problem, m: int, sms: int) -> Tile:
    tokens = next((each for each in TOKENS if m <= each), TOKENS[-1])
    blocks = ceil_div(problem.n, TILE_N * 2)
    split = max(1, min(8, sms // blocks, ceil_div(problem.k, _stage(problem)[0]) // 4))
    return make(problem, tokens, 2, split, 110, ceil_div(blocks, sms), 0)


def candidates(problem: Problem, m: int, sms: int) -> list[Tile]:
    tokens, tiles = default(problem, m, sms).tokens, []
    for groups in (groups for each, groups in VARIANTS if each == tokens):
        blocks = ceil_div(problem.n, TILE_N * groups)
        for resident, kib in ((1, 110), (1, 226), (2, 110)):
            split = max(1, min(8, 4 * groups, resident * sms // blocks, ceil_div(problem.k, _stage(problem)[0])))
            tiles.append(make(problem, tokens, groups, split, kib, ceil_div(blocks, resident * sms), 0))
    return [tile for tile in tiles if tile.stages > 1]

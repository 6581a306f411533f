"""How the high-M GEMM divides a problem. ``capacities[size - 1]`` clusters of each size run at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from mx_kernels.backends import Problem
from mx_kernels.formats import ceil_div
from mx_kernels.sm90_weights import TILE_K

TOKENS = (64, 128, 192, 256)
ROWS = 128


@dataclass(frozen=True)
class Tile:
    tokens: int
    pair: int
    """Blocks that share their tokens by multicast: 1 or 2."""
    split: int
    """Blocks that share a tile's K."""

    def count(self, problem: Problem, m: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(problem.n, ROWS * self.pair)

    def clusters(self, problem: Problem, m: int, capacities: Sequence[int]) -> int:
        count = self.count(problem, m)
        return count if self.split > 1 else min(count, capacities[self.pair - 1])


def candidates(problem: Problem, m: int, capacities: Sequence[int]) -> list[Tile]:
    tiles = [Tile(tokens, pair, split) for tokens in TOKENS for pair in (1, 2) for split in range(1, 8 // pair + 1)]
    return [
        tile
        for tile in tiles
        if tile.tokens < m + 64
        and tile.split <= ceil_div(problem.k, TILE_K)
        and (tile.split == 1 or tile.count(problem, m) <= capacities[tile.pair * tile.split - 1])
    ]


def _cost(tile: Tile, problem: Problem, m: int, capacities: Sequence[int]) -> float:
    rounds = ceil_div(tile.count(problem, m), capacities[tile.pair * tile.split - 1])
    weight_bytes = 8448 if problem.weights == "mxfp4" else 16384
    step = max(4 * tile.tokens + 40, (weight_bytes + 128 * tile.tokens / tile.pair) / 40)
    steps = ceil_div(ceil_div(problem.k, TILE_K), tile.split)
    return rounds * (steps * step + 6 * tile.tokens) + (tile.split > 1) * 2000 + tile.pair * 100


def default(problem: Problem, m: int, capacities: Sequence[int]) -> Tile:
    return min(candidates(problem, m, capacities), key=lambda tile: _cost(tile, problem, m, capacities))

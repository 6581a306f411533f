"""How the high-M GEMM divides a problem. ``capacities[size - 1]`` clusters of each size run at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.hopper.layout import BLOCK_ROWS, RUN, TILE_K
from mx_kernels.spec.formats import ceil_div

TOKENS = (64, 128, 192, 256)
BAND = 2048
"""The most tokens that share a sweep of the weight's rows, and stay in L2 meanwhile."""


@dataclass(frozen=True)
class Tile:
    tokens: int
    pair: int
    """Blocks that share their tokens by multicast: 1 or 2."""
    split: int
    """Blocks that share a tile's K."""

    def count(self, problem: Problem, m: int) -> int:
        return ceil_div(m, self.tokens) * ceil_div(problem.n, BLOCK_ROWS * self.pair)

    def clusters(self, problem: Problem, m: int, capacities: Sequence[int]) -> int:
        count = self.count(problem, m)
        return count if self.split > 1 else min(count, capacities[self.pair - 1])


def candidates(problem: Problem, m: int, capacities: Sequence[int]) -> list[Tile]:
    tiles = [Tile(tokens, pair, split) for tokens in TOKENS for pair in (1, 2) for split in range(1, 8 // pair + 1)]
    return [
        tile
        for tile in tiles
        if (tile.tokens == TOKENS[-1] if isinstance(problem, Fused) else tile.tokens < m + 64)
        and tile.split <= ceil_div(problem.k, RUN)
        and (tile.split == 1 or tile.count(problem, m) <= capacities[tile.pair * tile.split - 1])
    ]


def _cost(tile: Tile, problem: Problem, m: int, capacities: Sequence[int]) -> float:
    """Roughly microseconds. The constants are fitted to rank the candidates of a dozen shapes as an H100 does."""
    fp4, size = problem.weights.endswith("fp4"), tile.pair * tile.split
    count, capacity = tile.count(problem, m), capacities[size - 1]
    weight_bytes, k_tiles = 8448 if fp4 else 16384, ceil_div(problem.k, TILE_K)
    multiply = max(0.16 + 0.0016 * tile.tokens, 0.0023 * tile.tokens) if fp4 else 0.046 + 0.0023 * tile.tokens
    if m <= tile.tokens:  # Each block has its own weights from memory, at the rate of one multiprocessor.
        multiply = max(multiply, weight_bytes / 58e3)
    from_l2 = (weight_bytes + TILE_K * tile.tokens / tile.pair) * min(count, capacity) * size / 12e6
    from_memory = problem.n / BLOCK_ROWS * k_tiles * weight_bytes / 3e6
    halved = tile.tokens == TOKENS[-1] and count > capacity and 0 < 2 * (count % capacity) <= capacity
    rounds = ceil_div(count, capacity) - 0.35 * halved
    loop = rounds * ceil_div(k_tiles, tile.split) * _slower(multiply, from_l2)
    clusters = (tile.split > 1) + 0.21 * tile.split + 0.59 * tile.pair
    return _slower(loop, from_memory) + rounds * 0.0091 * tile.tokens + clusters


def _slower(first: float, second: float) -> float:
    """The time of two activities that overlap, though not perfectly."""
    return (first**4 + second**4) ** 0.25


def default(problem: Problem, m: int, capacities: Sequence[int]) -> Tile:
    return min(candidates(problem, m, capacities), key=lambda tile: _cost(tile, problem, m, capacities))

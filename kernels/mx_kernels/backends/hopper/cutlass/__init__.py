"""The high-M Hopper GEMM of ``csrc``, as the backend of dense layers."""

import dataclasses
import functools

import torch

from mx_kernels.backends import DTYPE_CODES, Direct, Operands, Problem, Settings
from mx_kernels.backends.hopper.cutlass import library, tiles
from mx_kernels.backends.hopper.cutlass.library import Variant
from mx_kernels.backends.hopper.cutlass.tiles import BAND, Tile
from mx_kernels.build import jit
from mx_kernels.spec.formats import round_up


def _variants(problem: Problem) -> list[Variant]:
    return [Variant(problem.weights.title(), "DenseOrder", "TileStore", tokens) for tokens in tiles.TOKENS]


def builds(problem: Problem) -> list[jit.Build]:
    return [each.build() for each in _variants(problem)]


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device = problem, device
        loaded = library.load(_variants(problem), options, device)
        self.kernels = {tokens: kernel.bind for tokens, kernel in zip(tiles.TOKENS, loaded, strict=True)}
        self.capacities = loaded[-1].capacities  # the same for every variant, since each fills a multiprocessor
        self.sizes = functools.lru_cache(maxsize=1024)(self._sizes)

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.capacities)

    def invariant(self) -> Tile:
        return Tile(128, 1, 1)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.capacities)

    def _sizes(self, tile: Tile, m: int) -> tuple[float, ...]:
        """The arguments from ``m`` on. The copy engine wants the output's rows a multiple of 8 apart."""
        n, k, clusters = self.problem.n, self.problem.k, tile.clusters(self.problem, m, self.capacities)
        grid = m, round_up(n, 8), clusters, BAND // tile.tokens, True
        return *grid, DTYPE_CODES[self.problem.out_dtype], n, k, n, False, tile.pair, tile.split, 0.0, 0.0, 0.0

    def bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Direct:
        code = DTYPE_CODES[bias_dtype] if bias_dtype else 0
        return self.kernels[tile.tokens](0, 0, 0, code, 0, *self.sizes(tile, m))

    def run(self, tile: Tile, call: Operands) -> None:
        m, n = call.out.shape
        padded = call if n % 8 == 0 else dataclasses.replace(call, out=call.out.new_empty(m, round_up(n, 8)))
        padded.run(functools.partial(self.bind, tile))
        if padded is not call:
            call.out.copy_(padded.out[:, :n])

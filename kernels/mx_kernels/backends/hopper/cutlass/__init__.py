"""The high-M Hopper GEMM of ``csrc``, as the backend of dense layers."""

import dataclasses
import functools
import importlib
import sys

import torch

from mx_kernels.backends import DTYPE_CODES, Direct, Fused, Operands, Problem, Settings
from mx_kernels.backends.hopper.cutlass import gates, library, tiles
from mx_kernels.backends.hopper.cutlass.library import Variant
from mx_kernels.backends.hopper.cutlass.tiles import BAND, Tile
from mx_kernels.backends.hopper.layout import BLOCK_ROWS, tiled_shape
from mx_kernels.build import jit
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import MXFP8, ceil_div, round_up

_WIDEST = tiles.TOKENS[-1]
EXPANDS_FROM = 1536
"""The M from which NVFP4 is decoded once, into a scratch FP8 weight, and not once for each tile of tokens."""
_GATED_ELEMENTS = 14_000_000
"""The epilogue's arithmetic pays only once it spares memory a result of about this size."""


def _gating(problem: Problem) -> Gating | None:
    return problem.gating if isinstance(problem, Fused) else None


def fuses(problem: Fused) -> range:
    if problem.gating is None or problem.gating.activation not in gates.ACTIVATIONS or problem.n % BLOCK_ROWS:
        return range(0)
    return range(max(2 * _WIDEST, ceil_div(_GATED_ELEMENTS, problem.n)), sys.maxsize)


def _variants(problem: Problem) -> dict[tuple[int, bool], Variant]:
    """For each width of tile, and whether the weight has been expanded. Only the widest applies an activation."""
    output, widths = f"TileStore<{gates.values(_gating(problem))}>", (_WIDEST,) if _gating(problem) else tiles.TOKENS
    found = {(tokens, False): Variant(problem.weights.title(), "DenseOrder", output, tokens) for tokens in widths}
    if problem.weights == "nvfp4":
        found[_WIDEST, True] = Variant("Mxfp8", "DenseOrder", output, _WIDEST)
    return found


def builds(problem: Problem) -> list[jit.Build]:
    return [each.build() for each in _variants(problem).values()]


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device, variants = problem, device, _variants(problem)
        loaded = library.load(variants.values(), options, device)
        self.kernels = {key: kernel.bind for key, kernel in zip(variants, loaded, strict=True)}
        self.capacities = loaded[-1].capacities  # the same for every variant, since each fills a multiprocessor
        self.sizes = functools.lru_cache(maxsize=1024)(self._sizes)
        if problem.weights == "nvfp4":
            self.expand = importlib.import_module("mx_kernels.backends.triton.expand").expander("nvfp4", device)

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.capacities)

    def invariant(self) -> Tile:
        return Tile(_WIDEST if _gating(self.problem) else 128, 1, 1)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.capacities)

    def _sizes(self, tile: Tile, m: int, settled: bool) -> tuple[float, ...]:
        """The arguments from ``m`` on. The copy engine wants the output's rows a multiple of 8 apart."""
        n, k, gating = self.problem.n, self.problem.k, _gating(self.problem)
        clusters, dtype = tile.clusters(self.problem, m, self.capacities), DTYPE_CODES[self.problem.out_dtype]
        grid = m, n // 2 if gating else round_up(n, 8), clusters, BAND // tile.tokens, True, settled
        return *grid, dtype, n, k, n, gating is not None, tile.pair, tile.split, *gates.arguments(gating)

    def bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Direct:
        if (tile.tokens, False) not in self.kernels:
            tile = self.default(m)
        code, expands = DTYPE_CODES[bias_dtype] if bias_dtype else 0, m >= EXPANDS_FROM
        expands &= (tile.tokens, True) in self.kernels
        launch = self.kernels[tile.tokens, expands](0, 0, 0, code, 0, *self.sizes(tile, m, not expands))
        return self._through_scratch(launch) if expands else launch

    def _through_scratch(self, launch: Direct) -> Direct:
        """The scratch goes back to PyTorch's allocator at once, so that layers share it."""
        rows, columns, size = tiled_shape(MXFP8, self.problem.n, self.problem.k)

        def expanding(x: int, x_scales: int, weight: int, *rest: int) -> None:
            scratch = torch.empty(rows * columns * size, dtype=torch.uint8, device=self.device)
            self.expand(weight, scratch.data_ptr(), rows * columns)
            launch(x, x_scales, scratch.data_ptr(), *rest)

        return expanding

    def run(self, tile: Tile, call: Operands) -> None:
        m, n = call.out.shape
        padded = call if n % 8 == 0 else dataclasses.replace(call, out=call.out.new_empty(m, round_up(n, 8)))
        padded.run(functools.partial(self.bind, tile))
        if padded is not call:
            call.out.copy_(padded.out[:, :n])

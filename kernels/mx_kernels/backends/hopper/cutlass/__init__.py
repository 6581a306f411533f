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

_NARROWEST, _WIDEST = tiles.TOKENS[0], tiles.TOKENS[-1]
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


def _variants(problem: Problem) -> dict[tuple[int, str], Variant]:
    """For each width of tile, and its form. Only the widest applies an activation.

    A narrow MXFP4 tile waits for its own decoding. So where there are tiles enough, two blocks share a multiprocessor.
    """
    output, widths = f"TileStore<{gates.values(_gating(problem))}>", (_WIDEST,) if _gating(problem) else tiles.TOKENS
    format = library.format_class(problem.weights)
    found = {(tokens, "plain"): Variant(format, "DenseOrder", output, tokens) for tokens in widths}
    if problem.weights == "mxfp4" and _NARROWEST in widths:
        found[_NARROWEST, "doubled"] = found[_NARROWEST, "plain"]._replace(blocks=2)
    if problem.weights == "nvfp4":
        found[_WIDEST, "expanded"] = Variant("Mxfp8", "DenseOrder", output, _WIDEST)
    return found


def builds(problem: Problem) -> list[jit.Build]:
    return [each.build() for each in _variants(problem).values()]


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device, variants = problem, device, _variants(problem)
        loaded = library.load(variants.values(), options, device)
        self.kernels = dict(zip(variants, loaded, strict=True))
        self.capacities = loaded[0].capacities  # the same for every variant that fills a multiprocessor
        self.bind = functools.lru_cache(maxsize=1024)(self._bind)
        if problem.weights == "nvfp4":
            self.expand = importlib.import_module("mx_kernels.backends.triton.expand").expander("nvfp4", device)

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.capacities)

    def invariant(self) -> Tile:
        return Tile(_WIDEST if _gating(self.problem) else 128, 1, 1)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.capacities)

    def _form(self, tile: Tile, m: int) -> str:
        if (tile.tokens, "doubled") in self.kernels and tile.count(self.problem, m) > self.capacities[tile.pair - 1]:
            return "doubled"
        return "expanded" if (tile.tokens, "expanded") in self.kernels and m >= EXPANDS_FROM else "plain"

    def _bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Direct:
        """The copy engine wants the output's rows a multiple of 8 apart."""
        tile = tile if (tile.tokens, "plain") in self.kernels else self.default(m)
        problem, gating, form = self.problem, _gating(self.problem), self._form(tile, m)
        kernel = self.kernels[tile.tokens, form]
        launch = kernel.bind(
            6,
            m=m,
            n=problem.n,
            k=problem.k,
            bias_dtype=DTYPE_CODES[bias_dtype] if bias_dtype else 0,
            out_dtype=DTYPE_CODES[problem.out_dtype],
            out_stride=problem.n // 2 if gating else round_up(problem.n, 8),
            clusters=tile.clusters(problem, m, kernel.capacities),
            band=BAND // tile.tokens,
            streaming=True,
            settled=form != "expanded",
            paired=gating is not None,
            pair=tile.pair,
            split=tile.split,
            **gates.arguments(gating),
        )
        return self._through_scratch(launch) if form == "expanded" else launch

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

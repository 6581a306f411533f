"""The high-M Hopper GEMM of ``csrc``, as the backend of experts."""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mx_kernels.backends import DTYPE_CODES, Problem, Settings
from mx_kernels.backends.experts import Layer, Matrix, Scratch, most_tiles
from mx_kernels.backends.hopper.cutlass import gates, library
from mx_kernels.backends.hopper.cutlass.library import Variant
from mx_kernels.backends.hopper.cutlass.tiles import BAND
from mx_kernels.backends.hopper.layout import BLOCK_ROWS
from mx_kernels.backends.pipeline import Pipeline
from mx_kernels.build import jit
from mx_kernels.spec.formats import FP8_BLOCK, ceil_div

_FLOAT32 = DTYPE_CODES[torch.float32]


@dataclass(frozen=True)
class Tile:
    tokens: int


TILES = tuple(map(Tile, (32, 64, 128, 192, 256)))


def tiles_of(format: str) -> tuple[Tile, ...]:
    """With block scales the widest is no faster, and has too few registers."""
    return TILES[:-1] if format == FP8_BLOCK.name else TILES


def default(m: int, format: str) -> Tile:
    """Room to spare is nearly free. But in FP8 the widest tile has few stages, so it needs many tokens to pay."""
    most = (12, 48, 74, 160) if format.endswith("fp4") else (12, 32, 74, 1023)
    return tiles_of(format)[: 1 + bisect.bisect_left(most, m)][-1]


def activates(problem: Problem) -> bool:
    """Whether gate_up's widest tile applies the activation. In MXFP4 that wins only with long rows."""
    gated = isinstance(problem, Layer) and problem.gating.activation in gates.ACTIVATIONS
    wins = problem.weights == "fp8_block-experts" or (problem.weights == "mxfp4-experts" and problem.n >= 4096)
    return gated and wins and not getattr(problem, "adapted", False)


def _blocks(format: str, tile: Tile, k: int) -> int:
    """Two blocks share a multiprocessor where one would wait on its own decoding, or on the ends of short tiles."""
    return 1 + (format.endswith("fp4") and (tile.tokens == 64 or (tile.tokens == 32 and k <= 512)))


def _variants(problem: Problem, activate: bool) -> dict[tuple[Tile, bool], Variant]:
    """For each tile, gate_up's and down's."""
    format = library.format_class(weights := problem.weights.removesuffix("-experts"))
    found, inner = {}, problem.intermediate if isinstance(problem, Layer) else problem.n // 2
    for tile, down in itertools.product(tiles_of(weights), (False, True)):
        applies = activate and not down and tile == tiles_of(weights)[-1]
        gating = problem.gating if isinstance(problem, Layer) and applies else None
        k, output = inner if down else problem.k, f"RowStore<{gates.values(gating)}>"
        found[tile, down] = Variant(format, "ExpertTable", output, tile.tokens, _blocks(format, tile, k))
    return found


def builds(problem: Problem, epilogue: bool = True) -> list[jit.Build]:
    return [each.build() for each in dict.fromkeys(_variants(problem, epilogue and activates(problem)).values())]


class Gemm(Pipeline):
    """One layer on one device."""

    def __init__(self, layer: Layer, options: Settings, device: torch.device) -> None:
        activate = activates(layer) and "epilogue" not in options.disable
        super().__init__(layer, device, tiles_of(layer.format)[-1:] if activate else ())
        self.variants = _variants(layer, activate)
        distinct = list(dict.fromkeys(self.variants.values()))
        self.kernels = dict(zip(distinct, library.load(distinct, options, device), strict=True))
        self.l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self.bound = functools.lru_cache(maxsize=1024)(self._bound)

    def default(self, m: int) -> Tile:
        return default(m, self.problem.format)

    def invariant(self) -> Tile:
        return Tile(128)

    def candidates(self, m: int) -> list[Tile]:
        return list(tiles_of(self.problem.format))

    def _bound(self, tile: Tile, down: bool, rows: int, biased: bool, scale_stride: int) -> Callable[..., None]:
        layer, kernel = self.problem, self.kernels[self.variants[tile, down]]
        n, k = layer.shape(down)
        count = most_tiles(rows, layer.experts, tile.tokens) * ceil_div(n, BLOCK_ROWS)
        return kernel.bind(
            9,
            m=rows,
            n=n,
            k=k,
            bias_dtype=_FLOAT32 if biased else 0,
            scale_stride=scale_stride,
            out_dtype=DTYPE_CODES[layer.out_dtype],
            out_stride=n // 2 if not down and tile in self.activating else n,
            clusters=min(kernel.capacities[0], count),
            band=min(ceil_div(rows, tile.tokens * (layer.mapped or layer.experts)), BAND // tile.tokens),
            # Evicting weights first keeps the other operands in L2, but slows writing an output that cannot stay.
            streaming=not down or rows * n * layer.out_dtype.itemsize <= self.l2_bytes,
            settled=True,
            paired=layer.gating.gated and not down,
            pair=1,
            split=1,
            **gates.arguments(layer.gating),
        )

    def multiply(self, tile: Tile, down: bool, matrix: Matrix, scratch: Scratch, rows: int, out: int) -> None:
        weight, scales, bias = matrix
        self.bound(tile, down, rows, bias is not None, scales.stride(0))(
            *(scratch.payload, scratch.scales, weight.data_ptr(), scales.data_ptr()),
            *(0 if bias is None else bias.data_ptr(), out, scratch.table),
            *(scratch.pairs if down else 0, scratch.factors if down and bias is None else 0),
        )

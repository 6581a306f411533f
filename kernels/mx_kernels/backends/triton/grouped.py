"""The Triton grouped GEMM as a backend."""

from dataclasses import dataclass

import torch

from mx_kernels.backends import Settings
from mx_kernels.backends.experts import GroupedOperands, Layer
from mx_kernels.backends.triton import grouped_kernels, launch
from mx_kernels.backends.triton.launch import TYPES, Variant
from mx_kernels.ops.experts import ELEMENTS
from mx_kernels.spec import formats
from mx_kernels.spec.formats import FOLDED, ceil_div


@dataclass(frozen=True)
class Tile:
    tokens: int
    rows: int
    warps: int
    stages: int


_HOPPER = (Tile(16, 64, 4, 6), Tile(32, 64, 4, 4), Tile(64, 128, 8, 4), Tile(128, 128, 8, 4))
_PORTABLE = (Tile(16, 64, 4, 2), Tile(64, 64, 4, 2))


def _tiles(layer: Layer) -> tuple[Tile, ...]:
    return _HOPPER if (layer.problem.arch, layer.problem.weight_layout) == ("sm_90", FOLDED) else _PORTABLE


def _variant(layer: Layer, tile: Tile, down: bool) -> Variant:
    problem, layout = layer.problem, layer.problem.weight_layout
    operand = ("*u8:16", f"*{TYPES[formats.scale_dtype(layout)]}:16")
    signature = (f"*{TYPES[problem.out_dtype]}:16", *operand, *operand, "*i32:16", "*i32", "*fp32")
    sizes = (*layer.shape(down), layer.scale_counts[down], down, tile.tokens, tile.rows)
    activations = formats.payload_format(ELEMENTS[problem.activations], layout)
    constants = (*sizes, ELEMENTS[layer.format].name, activations.name, layout)
    return Variant(grouped_kernels.mx_grouped_gemm, signature, constants, tile.warps, tile.stages, True)


def variants(layer: Layer) -> dict[tuple[Tile, bool], Variant]:
    """Each tile's kernel, for gate_up and for down."""
    return {(tile, down): _variant(layer, tile, down) for tile in _tiles(layer) for down in (False, True)}


class Gemm:
    """One layer on one device."""

    def __init__(self, layer: Layer, options: Settings, device: torch.device) -> None:
        self.problem, self.device, self.tiles = layer.problem, device, _tiles(layer)
        self.kernels = {key: launch.load(each, device) for key, each in variants(layer).items()}

    def default(self, m: int) -> Tile:
        """With room for an expert that gets twice the mean, since a second tile reads its weights again."""
        return next((tile for tile in self.tiles if tile.tokens >= 2 * m), self.tiles[-1])

    def invariant(self) -> Tile:
        return self.default(32)

    def candidates(self, m: int) -> list[Tile]:
        return list(self.tiles)

    def run(self, tile: Tile, call: GroupedOperands) -> None:
        grid = ((len(call.groups.table) - 1) * ceil_div(call.out.shape[1], tile.rows), 1, 1)
        operands = call.payload, call.scales, call.weight, call.weight_scales
        self.kernels[tile, call.down](grid, call.out, *operands, *call.groups)

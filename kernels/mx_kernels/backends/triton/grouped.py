"""The Triton grouped GEMM as a backend."""

from dataclasses import dataclass

import torch

from mx_kernels.backends import Settings
from mx_kernels.backends.experts import Layer, Matrix, Scratch, most_tiles
from mx_kernels.backends.pipeline import Pipeline
from mx_kernels.backends.triton import grouped_kernels, launch
from mx_kernels.backends.triton.launch import TYPES, Variant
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
    return _HOPPER if (layer.arch, layer.weight_layout) == ("sm_90", FOLDED) else _PORTABLE


def _variant(layer: Layer, tile: Tile, down: bool) -> Variant:
    layout = layer.weight_layout
    operand = ("*u8:16", f"*{TYPES[formats.scale_dtype(layout)]}:16")
    signature = (
        f"*{TYPES[layer.out_dtype]}:16",
        *operand,
        *(
            operand
            if layer.format in formats.FORMATS
            else ("*u8:16", "*fp32:16" if layer.format == "nvfp4" else "*fp32")
        ),
        "*fp32",
        "i32",
        "i64:16",
        "i64",
        "*i32:16",
        "*i32",
        "*fp32",
    )
    sizes = (
        *layer.shape(down),
        down,
        layer.gating.gated and not down,
        tile.tokens,
        tile.rows,
    )
    activations = formats.payload_format(formats.GEMM_FORMATS[layer.activations], layout)
    constants = (*sizes, layer.format, activations.name, layout)
    return Variant(grouped_kernels.mx_grouped_gemm, signature, constants, tile.warps, tile.stages, True)


def variants(layer: Layer) -> dict[tuple[Tile, bool], Variant]:
    """Each tile's kernel, for gate_up and for down."""
    return {(tile, down): _variant(layer, tile, down) for tile in _tiles(layer) for down in (False, True)}


class Gemm(Pipeline):
    """One layer on one device."""

    def __init__(self, layer: Layer, options: Settings, device: torch.device) -> None:
        super().__init__(layer, device)
        self.tiles = _tiles(layer)
        self.kernels = {key: launch.load(each, device) for key, each in variants(layer).items()}

    def default(self, m: int) -> Tile:
        """With room for an expert that gets twice the mean, since a second tile reads its weights again."""
        return next((tile for tile in self.tiles if tile.tokens >= 2 * m), self.tiles[-1])

    def invariant(self) -> Tile:
        return self.default(32)

    def candidates(self, m: int) -> list[Tile]:
        return list(self.tiles)

    def multiply(self, tile: Tile, down: bool, matrix: Matrix, scratch: Scratch, rows: int, out: int) -> None:
        layer, (weight, scales, bias) = self.problem, matrix
        self.kernels[tile, down](
            (most_tiles(rows, layer.experts, tile.tokens) * ceil_div(layer.shape(down)[0], tile.rows), 1, 1),
            *(out, scratch.payload, scratch.scales, weight.data_ptr(), scales.data_ptr()),
            *((out, 0) if bias is None else (bias.data_ptr(), 1)),
            *(weight.stride(0), scales.stride(0), scratch.table, scratch.pairs, scratch.factors),
        )

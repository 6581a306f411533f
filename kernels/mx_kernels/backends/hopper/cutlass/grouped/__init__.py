"""Builds, loads and launches the grouped GEMM of ``csrc``, which includes the dense kernel's headers."""

import ctypes
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from mx_kernels.backends import DTYPE_CODES, Settings
from mx_kernels.backends.experts import ELEMENTS, Layer
from mx_kernels.backends.hopper import cutlass as cutlass_sm90
from mx_kernels.backends.hopper.cutlass.tiles import ROWS
from mx_kernels.build import jit
from mx_kernels.spec.formats import ceil_div

_SOURCE = Path(__file__).with_name("csrc") / "grouped_gemm.cu"
_POINTERS = ("x", "x_scales", "weight", "weight_scales", "table", "pairs", "factors", "out")
_NUMBERS = ("out_dtype", "rows", "n", "k", "experts", "scales", "down", "streaming", "band", "blocks")


class _Arguments(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in _POINTERS), *((name, ctypes.c_int) for name in _NUMBERS))


@dataclasses.dataclass(frozen=True)
class Tile:
    tokens: int


TILES = tuple(map(Tile, (64, 128, 192, 256)))


def default(m: int) -> Tile:
    """Room to spare is nearly free. But the widest tile has the fewest stages, so it needs many tokens to pay."""
    wanted = 256 if m >= 1024 else min(192, 1.5 * m + 16)
    return next(tile for tile in TILES if tile.tokens >= wanted)


def builds(format: str) -> list[jit.Build]:
    """FP8 and MXFP8 experts have the same kernels."""
    return [cutlass_sm90.build("cutlass-grouped", _SOURCE, ELEMENTS[format].name, tile.tokens) for tile in TILES]


@functools.cache
def _load(path: Path, device: torch.device) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    library.mx_load.restype = library.mx_grouped_gemm.restype = ctypes.c_char_p
    library.mx_grouped_gemm.argtypes = (ctypes.POINTER(_Arguments), ctypes.c_void_p)
    with torch.cuda.device(device):
        cutlass_sm90._check(library.mx_load())
    return library


@functools.cache
def _kernels(format: str, options: Settings, device: torch.device) -> dict[Tile, ctypes.CDLL]:
    return {
        tile: _load(path, device)
        for tile, path in zip(TILES, jit.ensure(builds(format), options.cache_dir), strict=True)
    }


class Gemm:
    """One layer on one device."""

    def __init__(self, layer: Layer, options: Settings, device: torch.device) -> None:
        self.layer, self.problem, self.device = layer, layer, device
        self.kernels = _kernels(layer.format, options, device)
        properties = torch.cuda.get_device_properties(device)
        self.multiprocessors, self.l2_bytes = properties.multi_processor_count, properties.L2_cache_size

    def default(self, m: int) -> Tile:
        return default(m)

    def invariant(self) -> Tile:
        return Tile(128)

    def candidates(self, m: int) -> list[Tile]:
        return list(TILES)

    def run(self, tile: Tile, call: "Any") -> None:
        layer, (n, k), rows = self.layer, self.layer.shape(call.down), len(call.payload)
        tensors = call.payload, call.scales, call.weight, call.weight_scales, *call.groups, call.out
        # Evicting weights first keeps the other operands in L2, but slows the writing of an output that cannot stay.
        streaming = not call.down or call.out.nbytes <= self.l2_bytes
        band = min(ceil_div(rows, tile.tokens * (layer.mapped or layer.experts)), 2048 // tile.tokens)
        arguments = _Arguments(
            *(each.data_ptr() for each in tensors),
            *(DTYPE_CODES[call.out.dtype], rows, n, k, layer.experts, layer.scale_counts[call.down], call.down),
            streaming,
            band,
            min(self.multiprocessors, (len(call.groups.table) - 1) * ceil_div(n, ROWS)),
        )
        stream = torch.cuda.current_stream(self.device).cuda_stream
        cutlass_sm90._check(self.kernels[tile].mx_grouped_gemm(arguments, stream))

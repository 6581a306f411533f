"""The sizes and structures on which Python and the Hopper kernels must agree. Builds are handed them from here."""

import json
import struct

import torch
from torch import Tensor

from mx_kernels.backends import DTYPE_CODES
from mx_kernels.spec import fp8
from mx_kernels.spec.formats import (
    FP8,
    FP8_BLOCK,
    MXFP4,
    MXFP8,
    NO_SHIFT,
    NVFP4,
    SEGMENT,
    Format,
    ceil_div,
    round_up,
    scale_carry,
)

TILE_N, TILE_K = 64, 128
CODE_BYTES = TILE_N * TILE_K // 2
"""Those of a 4-bit tile's elements, which its scales follow."""
TILE_BYTES = {MXFP8: TILE_N * TILE_K, MXFP4: CODE_BYTES + TILE_N * TILE_K // 64}
TILE_BYTES[NVFP4] = CODE_BYTES + TILE_N * TILE_K // NVFP4.block
FACTOR_BYTES = 4 * TILE_N // fp8.BLOCK_ROWS
"""Those of a tile's block scales in FP8."""
TILE_BYTES |= {FP8: TILE_BYTES[MXFP8], FP8_BLOCK: TILE_BYTES[MXFP8] + FACTOR_BYTES}
RUN = 2 * TILE_K
"""Columns between restarts of the tensor cores' accumulator."""
PAIRED_ROWS = 8
"""An expert's gate and up rows alternate in groups of this many, so that one thread has a column's gate and its up."""
BLOCK_ROWS, CHUNK = 2 * TILE_N, 32
"""The weight rows of a block of the CUTLASS kernel, and the step in which it counts tokens."""
DEPTH, WARPS = 2, 4
"""The tiles in a stage of the CuTeDSL kernels, and their consumer warps. One more warp is the producer."""
HEADER_BYTES = 1024
"""Their barriers take at most its first half. It keeps what follows aligned for the 128-byte swizzle."""

_FIELDS = {
    "x": "const void*",
    "x_scales": "const float*",
    "weight": "const uint8_t*",
    "weight_scales": "const float*",
    "bias": "const void*",
    "out": "void*",
    "table": "int4*",  # experts: ``backends.experts`` describes this and the next two
    "pairs": "const int*",  # null, or where each row is stored
    "factors": "const float*",  # null, or what each row is multiplied by
    "bias_dtype": "int",
    "scale_stride": "int",  # from one expert's weight scales to the next
    "m": "int",
    "out_stride": "int",
    "clusters": "int",  # in the grid
    "band": "int",  # token tiles that share a sweep of the weight's rows
    "streaming": "int",  # weights that are read just once leave L2 first
    "settled": "int",  # the preceding kernel does not write the weight
    "out_dtype": "int",
    "n": "int",
    "k": "int",
    "paired": "int",  # whether its rows are gate and up
    "pair": "int",  # blocks of a cluster that share their tokens by multicast: 1 or 2
    "split": "int",  # blocks of a cluster that share a tile's K; above 1, a cluster has one tile
    "limit": "float",  # of the gate, as are the next two
    "slope": "float",  # -alpha log2(e)
    "beta": "float",
}
_ARGUMENTS = struct.Struct("".join({"int": "i", "float": "f"}.get(kind, "P") for kind in _FIELDS.values()) + "0P")


def pack_arguments(**fields: float) -> bytes:
    """The CUTLASS kernel's ``Arguments``. A field that is not named is zero, and an unknown name is an error."""
    return _ARGUMENTS.pack(*(dict.fromkeys(_FIELDS, 0) | fields).values())


def kernel_format(weights: str) -> str:
    """The format whose kernels read these weights. Folded MXFP8 is FP8 with a scale for each row."""
    return MXFP8.name if weights == FP8.name else weights


def tiled_shape(format: Format, n: int, k: int) -> tuple[int, int, int]:
    return ceil_div(n, TILE_N), ceil_div(k, TILE_K), TILE_BYTES[format]


def scales_size(n: int, k: int) -> int:
    """The float32 numbers in a folded weight's ``scales``, which hold all that it has beside its tiles.

    First come the N row scales. At ``shifts_offset`` follow the K shifts of its columns, and then a 32-bit word that is
    zero if none of them does anything. The rest is padding, from whose size N would not follow if it varied.
    """
    return n + k // 4 + 4


def shifts_offset(n: int) -> int:
    """In bytes, and a multiple of 16."""
    return 4 * round_up(n, 4)


def rows_of(scales: Tensor, k: int) -> int:
    """The N of a folded weight."""
    return scales.shape[-1] - scales_size(0, k)


def shifts_of(scales: Tensor, k: int) -> Tensor:
    """A view of the shifts in a folded weight's ``scales``, or in those of a stack."""
    start = shifts_offset(rows_of(scales, k)) // 4
    return scales[..., start : start + k // 4].view(torch.uint8)


def set_shifts(scales: Tensor, shifts: Tensor) -> None:
    """Writes the ``[E, K]`` shifts of a stack of weights, and the word that follows them."""
    k = shifts.shape[1]
    shifts_of(scales, k).copy_(shifts)
    scales[:, (shifts_offset(rows_of(scales, k)) + k) // 4] = (shifts != NO_SHIFT).any(-1)


def for_cutedsl() -> str:
    """What ``cutedsl/device/sizes.py`` reads."""
    staged = {each.name: size for each, size in TILE_BYTES.items()}
    staged |= dict.fromkeys((FP8_BLOCK.name, "plain"), TILE_BYTES[FP8])
    tiles = {
        "TILE_N": TILE_N,
        "TILE_K": TILE_K,
        "TILE_BYTES": staged,
        "CODE_BYTES": CODE_BYTES,
        "FACTOR_BYTES": FACTOR_BYTES,
    }
    blocks = {"DEPTH": DEPTH, "WARPS": WARPS, "HEADER_BYTES": HEADER_BYTES}
    tokens = {"SEGMENT": SEGMENT, "RCEIL_CARRY": scale_carry(MXFP8, "rceil"), "NO_SHIFT": NO_SHIFT}
    return json.dumps(tiles | blocks | tokens)


def declarations() -> str:
    """All of this as C++, with no comma, at which nvcc would split it."""
    constants = {"TileN": TILE_N, "TileK": TILE_K, "Run": RUN // TILE_K, "Segment": SEGMENT, "Chunk": CHUNK}
    constants |= {"Rows": BLOCK_ROWS}
    constants |= {"PairedRows": PAIRED_ROWS, "Fp8TileBytes": TILE_BYTES[MXFP8], "Fp4TileBytes": TILE_BYTES[MXFP4]}
    constants |= {"Nvfp4TileBytes": TILE_BYTES[NVFP4], "FactorBytes": FACTOR_BYTES}
    constants |= {str(dtype).removeprefix("torch.").title(): code for dtype, code in DTYPE_CODES.items()}
    fields = " ".join(f"{kind} {name};" for name, kind in _FIELDS.items())
    numbers = " ".join(f"constexpr int k{name} = {value};" for name, value in constants.items())
    return f"{numbers} struct Arguments {{ {fields} }}; static_assert(sizeof(Arguments) == {_ARGUMENTS.size});"

"""FP8 weights: a value is an e4m3 element times a float32 scale, of its tensor, its row or its block.

Whatever a checkpoint has is put in one of three formats, with nothing rounded:

- ``FP8`` has a scale for each row, as ``[..., N]``.
- ``FP8_BLOCK`` has one for each 8 rows and 128 columns, as ``[..., ceil(N / 8), ceil(K / 128)]``.
- Blocks whose scales are all powers of two are ``MXFP8``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mx_kernels.spec import checks, reference
from mx_kernels.spec.formats import BLOCK, FLOAT_DTYPES, FP8, FP8_BLOCK, MXFP8, Format, ceil_div

BLOCK_ROWS = 8
LARGEST_SCALE = 2.0**100
_E8M0 = torch.float8_e8m0fnu
_STEP = BLOCK_ROWS, FP8_BLOCK.block

Block = tuple[int, int]
"""The rows and the columns that share a scale."""


def _in_float32(name: str, scales: object) -> Tensor:
    if scales is None:
        raise ValueError(f"{name} is missing; an FP8 value is an element times a scale")
    if isinstance(scales, bool) or not isinstance(scales, Tensor | int | float):
        raise TypeError(f"{name} is a {type(scales).__name__}; expected a number or a tensor")
    given = scales if isinstance(scales, Tensor) else torch.tensor(float(scales), dtype=torch.float32, device="cpu")
    if given.dtype not in (*FLOAT_DTYPES, _E8M0):
        raise TypeError(f"{name} has dtype {given.dtype}; expected torch.float32, a 16-bit float or {_E8M0}")
    return given.detach().float()


def check_scales(name: str, scales: object, dummy: bool = False) -> Tensor:
    """Checks the values of one or more scales, and returns them in float32. Those of a ``dummy`` are made valid."""
    values = _in_float32(name, scales)
    if dummy:
        return values.nan_to_num(1).abs().clamp(max=LARGEST_SCALE)
    if checks.has_values(values) and (bad := ~((values >= 0) & (values <= LARGEST_SCALE))).any():
        at = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{at or ''} is {values[tuple(at)].item()}; an FP8 scale is from 0 to 2^100")
    return values


def check_block(block: object) -> Block:
    if (
        not isinstance(block, tuple | list)
        or len(block) != 2
        or not all(type(size) is int and size > 0 for size in block)
    ):
        raise ValueError(f"block={block!r} is not two positive whole numbers, the rows and the columns")
    return block[0], block[1]


def _are_powers(scales: Tensor) -> bool:
    if scales.dtype == _E8M0 or not checks.has_values(scales):
        return scales.dtype == _E8M0
    return torch.equal(reference.decode_scales(_exponents(scales.float())), scales.float())


def _exponents(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


def format_for(given: Mapping[str, Any], block: object, powers_of_two: bool | None, dummy: bool = False) -> Format:
    """The one format of some weights, given their scales by name. With ``powers_of_two=None`` the values decide."""
    if block is None:
        return FP8
    rows, columns = check_block(block)
    scales = {name: torch.as_tensor(each) for name, each in given.items()}
    if powers_of_two is not False and columns % BLOCK == 0:
        others = [name for name, each in scales.items() if not _are_powers(each) and checks.has_values(each)]
        if powers_of_two and others and not dummy:
            raise ValueError(f"{others[0]} holds a scale that is no power of two, but the layer was made for those")
        if powers_of_two or all(map(_are_powers, scales.values())):
            return MXFP8
    if rows % BLOCK_ROWS or columns % FP8_BLOCK.block:
        raise ValueError(
            f"block={(rows, columns)} is not a multiple of {(BLOCK_ROWS, FP8_BLOCK.block)}, or with scales that are "
            f"powers of two, of {(1, BLOCK)}"
        )
    return FP8_BLOCK


def scale_shape(format: Format, n: int, k: int) -> tuple[int, ...]:
    return (n,) if format == FP8 else (ceil_div(n, BLOCK_ROWS), ceil_div(k, FP8_BLOCK.block))


def block_scales(
    name: str, scales: Tensor, format: Format, shape: Sequence[int], block: Block, widths: Sequence[int] | None = None
) -> Tensor:
    """A checkpoint's checked scales as ``format`` has them, for a payload of ``shape``.

    Each of the fused projections whose rows are ``widths`` begins with a block of its own.
    """
    *leading, n, k = shape
    widths, (rows, columns) = checks.widths(widths or [n], n), (1, BLOCK) if format == MXFP8 else _STEP
    if any(width % rows for width in widths[:-1]):
        raise ValueError(f"widths={list(widths)} must be multiples of {rows} for block scales, all but the last")
    counts = [ceil_div(width, block[0]) for width in widths]
    checks.shape(name, scales, (*leading, sum(counts), ceil_div(k, block[1])))
    firsts = [sum(counts[:index]) for index in range(len(widths))]
    down = [first + torch.arange(0, width, rows) // block[0] for first, width in zip(firsts, widths, strict=True)]
    across = torch.arange(0, k, columns) // block[1]
    stored = _exponents(scales.contiguous()) if format == MXFP8 else scales
    return stored.index_select(-1, across.to(scales.device)).index_select(-2, torch.cat(down).to(scales.device))


def dequantize(payload: Tensor, scales: Tensor, block: Block | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values of ``[..., N, K]`` weights, exact in float64. With no ``block``, ``scales`` broadcasts to the rows."""
    (*leading, n, k), wide = payload.shape, torch.promote_types(dtype, torch.float32)
    if block is None:
        by_row = scales[..., 0] if scales.dim() == payload.dim() and scales.shape[-1] == 1 else scales
        sizes, columns = by_row.to(wide).expand(*leading, n)[..., None], k
    else:
        sizes, columns = scales.to(wide).repeat_interleave(block[0], -2)[..., :n, :], block[1]

    def rows(payload: Tensor, sizes: Tensor) -> tuple[Tensor]:
        return ((payload.to(wide) * sizes.repeat_interleave(columns, -1)[..., :k]).to(dtype),)

    return reference.by_rows(rows, payload, sizes)[0]


def values(payload: Tensor, scales: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """``dequantize`` for the scales of ``FP8`` or ``FP8_BLOCK``."""
    return dequantize(payload, scales, None if format == FP8 else _STEP, dtype)

"""Chooses a weight's shifts: a power of two for each input column, which moves from the activation into the weight.

A folded activation keeps each value to about 2^-19 of the largest in its segment. If that largest one meets an ordinary
column of weights, its own products dwarf what is lost. If it meets a weak column, they do not. So a weak column is
scaled up at load, and its activations down before they are folded, and those of a column of zeros are dropped. Both
steps are exact. ``formats.FOLDED`` says how a shift is written.

Each function takes the float64 L2 norms of the columns, as ``[..., K]``.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.spec import reference
from mx_kernels.spec.formats import FP8, MXFP8, NO_SHIFT, SEGMENT, Format

MOST_ERROR = 5e-3
"""What folding an activation may add to a token's relative error."""
_HARMLESS = MOST_ERROR / 5
"""A weight within this is not shifted. That leaves room for a token whose lost values line up with a row."""
_ROUNDING = 2**-9 / 12**0.5 / 224
"""The mean error of an e4m3 subnormal, over the least that a segment's largest element can be."""
_OTHER_SEGMENTS = 1 / 4
"""How the other segments count. The CUTLASS GEMM drops one that lies 2^20 under the token's largest."""
_LEVEL = 1 / 4
"""Columns are raised to this share of the strongest. More would only take range from the rows."""
_NEGLIGIBLE = 2.0**-120
"""A column this far under the strongest counts as zeros: its activations would be shifted out of float32's range."""
_FP8_ROOM = 40


def error(norms: Tensor) -> Tensor:
    """What folding adds to the relative error of a token whose one huge value meets the weakest column that counts."""
    padded = reference.blocks(F.pad(norms, (0, -norms.shape[-1] % SEGMENT)), SEGMENT)
    squares = padded.square().sum(-1)
    exposed = torch.lerp(squares, squares.sum(-1, keepdim=True), _OTHER_SEGMENTS**2).sqrt()
    return _ROUNDING * (exposed / torch.where(padded > 0, padded, torch.inf).amin(-1)).amax(-1)


def choose(norms: Tensor, peaks: Tensor, format: Format) -> Tensor:
    """The shift of each column. ``peaks`` holds the largest magnitude among a column's elements, without their scales.

    An element can grow only as far as its format has room. A column that needs more takes its whole block along, or
    where only rows have scales, goes without.
    """
    strongest = norms.amax(-1, keepdim=True)
    live = norms > strongest * _NEGLIGIBLE
    needed = live & (error(norms * live)[..., None] > _HARMLESS)
    wanted = torch.where(needed, (strongest * _LEVEL / norms).log2().ceil().clamp(min=0), 0)
    room = _FP8_ROOM if format == MXFP8 else (format.largest / peaks).log2().floor()
    if format == FP8:
        wanted = wanted.clamp(max=room)
    shared = reference.blocks(wanted - room, format.block).amax(-1).repeat_interleave(format.block, -1)
    return torch.where(live, NO_SHIFT - torch.maximum(wanted, shared), 0).to(torch.uint8)


def split(shifts: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The exponents by which a weight grows: those of its blocks' scales, and what is left for its elements."""
    exponents = reference.blocks(NO_SHIFT - shifts.int(), format.block)
    shared = exponents.amin(-1, keepdim=True) % NO_SHIFT  # It is NO_SHIFT for a block of zeros.
    shared = torch.zeros_like(shared) if format == FP8 else shared
    return shared[..., 0], torch.where(exponents == NO_SHIFT, 0, exponents - shared).flatten(-2)

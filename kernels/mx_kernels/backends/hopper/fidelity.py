"""Judges whether a folded weight gives the product of its MX operands, whatever the activation."""

import torch
from torch import Tensor

from mx_kernels.backends.hopper import shifts
from mx_kernels.spec import reference

_FEWEST_ROWS = 6
_LIMITS = {
    "would change an input column by {:.1%}": 3e-3,
    "would change a block of one row by {:.1%}": 1e-2,
    "would let a huge activation on a weak column change the output by {:.1%}": shifts.MOST_ERROR,
    "would rest the output on a few huge rows, whose sums can cancel to less than FP8's tensor cores keep": 1,
}


class Tally:
    """Compares a stack of shifted weights with what folding left of them, a few rows at a time."""

    def __init__(self) -> None:
        self.columns: Tensor | int = 0
        self.blocks: list[Tensor] = []

    def add(self, given: Tensor, change: Tensor) -> None:
        """Both are float64 ``[E, rows, K]``, and finite."""
        squares = [each.square() for each in (given, change)]
        self.columns = self.columns + torch.stack([each.sum(-2) for each in squares])
        self.blocks.append(torch.stack([reference.blocks(each).sum(-1) for each in squares]).log2().float())

    def errors(self, row_squares: Tensor) -> Tensor:
        """For each weight, a figure for each of the limits. ``row_squares`` are those from before the shifts."""
        assert isinstance(self.columns, Tensor)
        sizes, changes = self.columns.sqrt()
        figures = (changes / sizes).nan_to_num(0).amax(-1), self._block_change(), shifts.error(sizes)
        return torch.stack([*figures, _concentration(row_squares)], -1)

    def _block_change(self) -> Tensor:
        """A block may be lost only if it is tiny beside both the rest of its row and the same block of other rows."""
        sizes, changes = torch.cat(self.blocks, -2)
        present = torch.where(sizes.isfinite(), sizes, torch.nan)
        usual = torch.minimum(present.nanmean(-1, keepdim=True), present.nanmean(-2, keepdim=True))
        return ((changes - torch.maximum(present, usual)) / 2).exp2().nan_to_num(0).amax((-2, -1)).double()


def _concentration(row_squares: Tensor) -> Tensor:
    """Above 1 if an output's norm is that of a few of its many numbers. Those could all come out small by chance."""
    shares = row_squares / row_squares.sum(-1, keepdim=True)
    return (((row_squares > 0).sum(-1) / 8).clamp(max=_FEWEST_ROWS) * shares.square().sum(-1)).nan_to_num(0)


def exact_errors(norms: Tensor, row_squares: Tensor) -> Tensor:
    """The errors of a stack in which no element was rounded, given the norms of its shifted columns."""
    unchanged = norms.new_zeros(len(norms))
    return torch.stack([unchanged, unchanged, shifts.error(norms), _concentration(row_squares)], -1)


def no_errors(count: int) -> Tensor:
    """The errors of a stack that is not judged."""
    return torch.zeros(count, len(_LIMITS))


def objections(errors: Tensor) -> list[str | None]:
    """For each weight of a stack, why it may not be folded, or None. This waits for the device."""
    return [
        next((text.format(own) for own, (text, most) in zip(row, _LIMITS.items(), strict=True) if own > most), None)
        for row in errors.tolist()
    ]

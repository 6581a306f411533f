"""An FP8 matrix or stack of experts as a checkpoint has it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mx_kernels.ops.functional import Stored
from mx_kernels.spec import formats, fp8


class Scaling(NamedTuple):
    """Which elements of an FP8 matrix share a scale."""

    strategy: str
    """"tensor", "channel" or "block"."""
    block: fp8.Block | None = None

    def __str__(self) -> str:
        return f"fp8 in blocks of {self.block[0]} x {self.block[1]}" if self.block else f"fp8 by {self.strategy}"

    def shape(self, n: int, k: int) -> tuple[int, int]:
        """That of an ``[n, k]`` matrix's scales."""
        rows, columns = self.block or (1 if self.strategy == "channel" else n, k)
        return formats.ceil_div(n, rows), formats.ceil_div(k, columns)


BY_TENSOR, BY_CHANNEL = Scaling("tensor"), Scaling("channel")


@dataclass(frozen=True, eq=False)
class Fp8:
    payload: Tensor
    """``[N, K]``, or ``[E, N, K]``."""
    scales: Tensor
    """In float32, with as many dimensions. Where the payload holds a gate and an up, each has its own rows here."""
    scaling: Scaling
    transposed: bool = False
    """Whether its checkpoint has a stack as ``[E, K, N]``."""

    @classmethod
    def of(cls, payload: Tensor, scales: Tensor, block: fp8.Block | None) -> Self:
        """From a layer's standard form."""
        if block is not None:
            return cls(payload, scales, Scaling("block", block))
        scales = scales.reshape(*payload.shape[:-2], -1, 1)
        return cls(payload, scales, BY_CHANNEL if scales.shape[-2] == payload.shape[-2] else BY_TENSOR)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.payload, self.scales))

    def paired(self, key: str) -> Self:
        """One that was quantized whole, with rows of scales for its gate and for its up."""
        if self.scaling == BY_TENSOR:
            return replace(self, scales=self.scales.expand(*self.scales.shape[:-2], 2, 1))
        if self.payload.shape[-2] % (2 * (self.scaling.block or (1, 1))[0]):
            raise ValueError(f"{key} is {self.scaling}, and its gate's rows do not end where a block does")
        return self

    def objection(self) -> str | None:
        """Why no kernel takes it, or None."""
        if (k := self.payload.shape[-1]) % formats.BLOCK:
            return f"K={k} is not a multiple of {formats.BLOCK}"
        try:
            fp8.format_for({"scales": self.scales}, self.scaling.block, None)
        except ValueError as problem:
            return str(problem)
        return None

    def values(self, dtype: torch.dtype) -> Tensor:
        """As an unquantized checkpoint would have them."""
        n, k = self.payload.shape[-2:]
        values = fp8.dequantize(self.payload, self.scales, self.scaling.block or (n // self.scales.shape[-2], k), dtype)
        return values.mT if self.transposed else values


Held = Stored | Fp8
"""A quantized matrix or stack in any format."""
Format = str | Scaling


def like(held: Held, tensors: Iterator[Tensor] | tuple[Tensor, ...]) -> Held:
    """Other tensors in the same format."""
    if isinstance(held, Fp8):
        payload, scales = tensors
        return Fp8(payload, scales, held.scaling)
    return tuple(tensors)

"""How one layer is quantized."""

from dataclasses import dataclass
from typing import Literal

from mx_kernels.spec.formats import BLOCK, WEIGHT_FORMATS

Activations = Literal["quantized", "16-bit", "undeclared"]
FP8_BLOCK = 128, 128


@dataclass(frozen=True)
class Scheme:
    weights: str
    """``mxfp8``, ``mxfp4``, ``nvfp4``, ``fp8``, ``unquantized``, or a name for another format, such as ``int4``."""
    activations: Activations = "quantized"
    """What the checkpoint says about the layer's input."""
    rotated: bool = False
    """Whether the input may be rotated at run time, so that nothing before the layer can quantize it."""
    block: tuple[int, int] | None = None
    """The rows and columns of an FP8 weight that share a scale. None if it has one for each row, or one in all."""
    powers_of_two: bool = False
    """Whether the config declares that those blocks' scales are powers of two."""

    @classmethod
    def of(cls, format: str) -> "Scheme":
        """The usual scheme of weights that the kernels hold in ``format``."""
        return cls("fp8", block=FP8_BLOCK) if format == "fp8_block" else cls(format)

    @property
    def format(self) -> str:
        """What the kernels call these weights. For FP8 it is ``fp8``, ``fp8_block``, or ``mxfp8`` for powers of two."""
        if self.block is None:
            return self.weights
        return "mxfp8" if self.powers_of_two else "fp8_block"

    @property
    def is_supported(self) -> bool:
        rows, columns = self.block or FP8_BLOCK
        fits = rows % 8 == 0 and columns % (BLOCK if self.powers_of_two else FP8_BLOCK[1]) == 0
        return self.weights in (*WEIGHT_FORMATS, "fp8") and fits

    @property
    def title(self) -> str:
        """The weights' format, for people."""
        return self.weights + (f" in blocks of {self.block[0]} x {self.block[1]}" if self.block else "")

    @property
    def weight_only(self) -> bool:
        return self.activations == "16-bit"


UNQUANTIZED = Scheme("unquantized", "16-bit")

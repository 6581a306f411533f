"""How one layer is quantized."""

from dataclasses import dataclass
from typing import Literal

from mx_kernels.spec.formats import WEIGHT_FORMATS

Activations = Literal["quantized", "16-bit", "undeclared"]


@dataclass(frozen=True)
class Scheme:
    weights: str
    """``mxfp8``, ``mxfp4``, ``nvfp4``, ``unquantized``, or a name for another format, such as ``int4``."""
    activations: Activations = "quantized"
    """What the checkpoint says about the layer's input."""
    rotated: bool = False
    """Whether the input may be rotated at run time, so that nothing before the layer can quantize it."""

    @property
    def is_supported(self) -> bool:
        return self.weights in WEIGHT_FORMATS

    @property
    def weight_only(self) -> bool:
        return self.activations == "16-bit"


UNQUANTIZED = Scheme("unquantized", "16-bit")

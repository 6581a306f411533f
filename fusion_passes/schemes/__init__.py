"""What a checkpoint's config says about each layer, and whether our kernels take that layer. Nothing imports vLLM."""

from fusion_passes.schemes.quantization import Quantization, read
from fusion_passes.schemes.rules import GATES, WEIGHT_ONLY, Refusal, dense_refusal, experts_refusal, quantize_refusal
from fusion_passes.schemes.scheme import UNQUANTIZED, Scheme

__all__ = [
    "GATES",
    "UNQUANTIZED",
    "WEIGHT_ONLY",
    "Quantization",
    "Refusal",
    "Scheme",
    "dense_refusal",
    "experts_refusal",
    "quantize_refusal",
    "read",
]

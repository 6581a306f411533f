"""What a checkpoint's config says about each layer, and whether our kernels take that layer. Nothing imports vLLM."""

from fusion_passes.schemes.gates import GATES, gate_named
from fusion_passes.schemes.quantization import Quantization, read
from fusion_passes.schemes.rules import WEIGHT_ONLY, Refusal, dense_refusal, experts_refusal, quantize_refusal
from fusion_passes.schemes.scheme import FP8_BLOCK, UNQUANTIZED, Scheme

__all__ = [
    "FP8_BLOCK",
    "GATES",
    "UNQUANTIZED",
    "WEIGHT_ONLY",
    "Quantization",
    "Refusal",
    "Scheme",
    "dense_refusal",
    "experts_refusal",
    "gate_named",
    "quantize_refusal",
    "read",
]

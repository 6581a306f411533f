"""The ``torch.ops.mx_kernels`` operators, and the public functions that call them."""

from mx_kernels.ops.chains import gated_mlp, linear
from mx_kernels.ops.dense import (
    act_mul_and_quant,
    add_rms_norm_and_quant,
    dequantize,
    gemm,
    quantize,
    rms_norm_and_quant,
)

__all__ = [
    "act_mul_and_quant",
    "add_rms_norm_and_quant",
    "dequantize",
    "gated_mlp",
    "gemm",
    "linear",
    "quantize",
    "rms_norm_and_quant",
]

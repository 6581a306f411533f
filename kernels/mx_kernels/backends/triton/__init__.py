"""Triton kernels for any GPU: the producers of MX activations, and a GEMM that does not fold."""

from mx_kernels.backends.triton.gemm import prepare
from mx_kernels.backends.triton.producers import (
    act_mul_and_quant,
    add_rms_norm_and_quant,
    fold,
    quantize,
    rms_norm_and_quant,
)

__all__ = ["act_mul_and_quant", "add_rms_norm_and_quant", "fold", "prepare", "quantize", "rms_norm_and_quant"]

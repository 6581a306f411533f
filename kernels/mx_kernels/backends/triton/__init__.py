"""Triton kernels for any GPU: the producers of MX activations, and a GEMM that does not fold."""

from mx_kernels.backends.triton.gemm import prepare
from mx_kernels.backends.triton.producers import act_mul_quantizer, fold, norm_quantizer, quantizer

__all__ = ["act_mul_quantizer", "fold", "norm_quantizer", "prepare", "quantizer"]

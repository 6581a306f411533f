"""MXFP8 and MXFP4 quantization and GEMM operators. Importing this needs no GPU and no compiler."""

from mx_kernels.dispatch import select_backend
from mx_kernels.functional import act_mul_and_quant, dequantize, gemm, quantize
from mx_kernels.weights import prepare_weight

__all__ = ["act_mul_and_quant", "dequantize", "gemm", "prepare_weight", "quantize", "select_backend"]

"""MXFP8 and MXFP4 quantization and GEMM operators. Importing this needs no GPU and no compiler."""

from mx_kernels.checkpoint import load_model
from mx_kernels.convert import quantize_model
from mx_kernels.dispatch import select_backend
from mx_kernels.functional import act_mul_and_quant, dequantize, gemm, quantize
from mx_kernels.linear import MXLinear
from mx_kernels.moe.experts import prepare_experts
from mx_kernels.moe.ops import fused_experts
from mx_kernels.weights import prepare_weight

__all__ = [
    "MXLinear",
    "act_mul_and_quant",
    "dequantize",
    "fused_experts",
    "gemm",
    "load_model",
    "prepare_experts",
    "prepare_weight",
    "quantize",
    "quantize_model",
    "select_backend",
]

"""MXFP8, MXFP4 and NVFP4 quantization and GEMM operators. Importing this needs no GPU and no compiler."""

from mx_kernels.linear import MXLinear
from mx_kernels.models.checkpoint import load_model
from mx_kernels.models.convert import quantize_model
from mx_kernels.models.save import save_model
from mx_kernels.ops.experts import prepare_experts
from mx_kernels.ops.functional import act_mul_and_quant, dequantize, gemm, quantize
from mx_kernels.ops.moe import fused_experts
from mx_kernels.ops.weights import prepare_weight
from mx_kernels.plan.dispatch import select_backend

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
    "save_model",
    "select_backend",
]

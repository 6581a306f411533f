"""vLLM's GEMMs for FP8 weights, each with the quantizer that vLLM gives it. None rounds the weight again.

Each takes a payload and its float32 scales, for blocks of 128 x 128 or for rows, and returns a function of the input.
"""

import torch
from torch import Tensor

from benchmarks.dense.peers import Linear

BLOCK = 128, 128


def _in_groups(x: Tensor, **layout: bool) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, BLOCK[1], use_ue8m0=False, **layout)


def deep_gemm(payload: Tensor, scales: Tensor) -> Linear:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import deepgemm_post_process_fp8_weight_block
    from vllm.utils.deep_gemm import fp8_gemm_nt

    weight = deepgemm_post_process_fp8_weight_block(payload, scales, BLOCK, use_e8m0=False)

    def run(x: Tensor) -> Tensor:
        out, quantized = (
            x.new_empty(len(x), len(payload)),
            _in_groups(x, column_major_scales=True, tma_aligned_scales=True),
        )
        fp8_gemm_nt(quantized, weight, out, is_deep_gemm_e8m0_used=False)
        return out

    return run


def flashinfer(payload: Tensor, scales: Tensor) -> Linear:
    """It quantizes the input itself. vLLM takes it for fewer than 32 tokens."""
    from vllm.utils.flashinfer import flashinfer_fp8_blockscale_gemm

    return lambda x: flashinfer_fp8_blockscale_gemm(input=x, weight=payload, weight_scale=scales, out_dtype=x.dtype)


def cutlass(payload: Tensor, scales: Tensor) -> Linear:
    from vllm._custom_ops import cutlass_scaled_mm

    def run(x: Tensor) -> Tensor:
        rows, factors = _in_groups(x, column_major_scales=True)
        return cutlass_scaled_mm(rows, payload.T, factors, scales.T, x.dtype)

    return run


def triton(payload: Tensor, scales: Tensor) -> Linear:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    def run(x: Tensor) -> Tensor:
        rows, factors = _in_groups(x)
        return w8a8_triton_block_scaled_mm(rows, payload, factors, scales, list(BLOCK), x.dtype)

    return run


def cutlass_by_channel(payload: Tensor, scales: Tensor) -> Linear:
    from vllm._custom_ops import cutlass_scaled_mm, scaled_fp8_quant

    def run(x: Tensor) -> Tensor:
        rows, factors = scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return cutlass_scaled_mm(rows, payload.T, factors, scales, torch.bfloat16)

    return run


FP8_PEERS = {
    "fp8-block": {"DeepGEMM": deep_gemm, "FlashInfer": flashinfer, "vLLM CUTLASS": cutlass, "vLLM Triton": triton},
    "fp8-channel": {"vLLM CUTLASS": cutlass_by_channel},
}

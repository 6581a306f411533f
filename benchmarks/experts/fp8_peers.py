"""vLLM's kernels for FP8 experts. Each runs exactly a whole checkpoint's recipe, or raises with the reason."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from benchmarks.experts.contender import Run
from benchmarks.experts.layers import Checkpoint


def _activation_scales(checkpoint: Checkpoint) -> list[Tensor] | list[None]:
    given = checkpoint.activation_scales
    return [None, None] if given is None else [each.clone() for each in given]


def _whole_blocks(checkpoint: Checkpoint) -> list[int]:
    shape, block = checkpoint.shape, checkpoint.recipe.block
    if block is None or any(size % step for size in (shape.hidden, shape.intermediate) for step in block):
        raise NotImplementedError("this kernel of vLLM's is timed on whole blocks only")
    return list(block)


def vllm_triton(checkpoint: Checkpoint) -> Run:
    recipe = checkpoint.recipe
    block = recipe.block and _whole_blocks(checkpoint)
    if recipe.per_token != recipe.per_channel:
        raise NotImplementedError("vLLM's Triton kernel has one switch for per-token and per-channel scales")
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    scales = [
        each if recipe.per_channel else each.flatten() for each in (checkpoint.gate_up_scales, checkpoint.down_scales)
    ]
    config = fp8_w8a8_moe_quant_config(
        *scales,
        *_activation_scales(checkpoint),
        per_act_token_quant=recipe.per_token and not block,
        per_out_ch_quant=recipe.per_channel and not block,
        block_shape=block,
    )
    return lambda x, ids, weights: fused_experts(
        x, checkpoint.gate_up, checkpoint.down, weights, ids, quant_config=config
    )


def vllm_cutlass(checkpoint: Checkpoint) -> Run:
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    shape, recipe, (first_scale, second_scale) = checkpoint.shape, checkpoint.recipe, _activation_scales(checkpoint)
    widths = shape.hidden, shape.intermediate, 2 * shape.intermediate, shape.hidden
    strides = [torch.full((shape.experts,), width, device=checkpoint.down.device) for width in widths]
    scales = [each.flatten(1) for each in (checkpoint.gate_up_scales, checkpoint.down_scales)]

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out, workspaces = torch.empty_like(x), x.new_empty(2, ids.numel(), max(widths))
        payload, scale = _custom_ops.scaled_fp8_quant(x, first_scale, use_per_token_if_dynamic=recipe.per_token)
        run_cutlass_moe_fp8(
            *(out, payload, checkpoint.gate_up, checkpoint.down, ids, MoEActivation.SILU, shape.experts, None),
            *(*scales, scale, second_scale, *strides, *workspaces, None, x.dtype),
            *(recipe.per_token, recipe.per_channel, False, weights, None),
        )
        return out

    return run


def modular(backend: str, checkpoint: Checkpoint) -> Run:
    """Experts with block scales as an engine on one GPU runs them, for "DEEPGEMM" or "FLASHINFER_CUTLASS".

    DeepGEMM runs at every size, though vLLM would give a few tokens to Triton.
    """
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8
    from vllm.v1.worker import workspace

    shape, device, silu = checkpoint.shape, checkpoint.down.device, MoEActivation.SILU
    chosen, block = fp8.Fp8MoeBackend[backend], _whole_blocks(checkpoint)
    kind = DeepGemmExperts if backend == "DEEPGEMM" else fp8.backend_to_kernel_cls(chosen)[0]
    with set_current_vllm_config(VllmConfig()):
        moe = config.FusedMoEConfig(
            *(shape.experts, shape.top_k, shape.hidden, shape.intermediate, shape.experts, shape.experts, silu, device),
            *(config.RoutingMethodType.Renormalize, config.FusedMoEParallelConfig.make_no_parallel(), torch.bfloat16),
        )
        layer = SimpleNamespace(weight_block_size=block, moe_config=moe, activation=silu)
        tensors = checkpoint.gate_up, checkpoint.down, checkpoint.gate_up_scales, checkpoint.down_scales
        *matrices, first_scales, second_scales = kind.prepare_fp8_weights(layer, *tensors, None, None)
        scales = fp8.make_fp8_moe_quant_config(chosen, first_scales, second_scales, None, None, block_shape=block)
        kernel = fp8.make_fp8_moe_kernel(scales, moe, kind, chosen)
    own = workspace.WorkspaceManager(device)  # Another's growing would free what this one's graph reads.

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        with mock.patch.object(workspace, "_manager", own):
            return kernel.apply(x, *matrices, weights, ids, silu, shape.experts, None, False)

    return run

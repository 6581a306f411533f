"""Expert kernels to time. Each takes a checkpoint, and runs exactly its recipe or raises with the reason."""

import functools
import json
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

import mx_kernels as mx
from benchmarks.moe_layers import Checkpoint, Recipe
from benchmarks.peers import humming_layer

Run = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the tokens, the ids and the router's weights."""


def ours(checkpoint: Checkpoint, backend: str) -> Run:
    experts = checkpoint.prepare(backend, strict=True)
    return lambda x, ids, weights: mx.fused_experts(x, experts, ids, weights)


def _activation_scales(checkpoint: Checkpoint) -> list[Tensor] | list[None]:
    given = checkpoint.activation_scales
    return [None, None] if given is None else [each.clone() for each in given]


def vllm_triton(checkpoint: Checkpoint) -> Run:
    recipe = checkpoint.recipe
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
        per_act_token_quant=recipe.per_token,
        per_out_ch_quant=recipe.per_channel,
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


def marlin(checkpoint: Checkpoint) -> Run:
    """vLLM 0.26's choice on Hopper, with 16-bit activations."""
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
    from vllm.scalar_type import scalar_types
    from vllm.utils.torch_utils import set_default_torch_dtype

    layer = SimpleNamespace(params_dtype=torch.bfloat16)
    tensors = checkpoint.gate_up, checkpoint.down, checkpoint.gate_up_scales, checkpoint.down_scales
    with set_default_torch_dtype(torch.bfloat16):
        if checkpoint.recipe.format == "mxfp8":
            kind, packed = (
                scalar_types.float8_e4m3fn,
                marlin_utils_fp8.prepare_mxfp8_moe_layer_for_marlin(layer, *tensors),
            )
        else:
            kind = scalar_types.float4_e2m1f
            packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, *tensors, None, None)
    workspace = marlin_utils.marlin_make_workspace_new(checkpoint.down.device, 4)
    operands = *packed[:2], None, None, *packed[2:4]
    return lambda x, ids, weights: fused_marlin_moe(x, *operands, weights, ids, kind.id, workspace=workspace)


def humming(checkpoint: Checkpoint, activation: dict[str, str]) -> Run:
    """Humming's indexed GEMMs, with vLLM 0.35's sorting, activation and sum: it sorts again if their tiles differ."""
    from humming.layer import HummingLayerMethod
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    shape = checkpoint.shape

    def load(payload: Tensor, scales: Tensor) -> tuple[Callable[..., Tensor], Callable[[int], int]]:
        """The GEMM, and the tokens in its tile for a number of pairs."""
        layer = humming_layer(payload, scales, activation)
        tuning = HummingLayerMethod.get_default_tuning_configs(layer, gemm_type="indexed")
        compute = json.dumps({"gemm_type": "indexed"})
        gemm = functools.partial(layer, compute_config=compute, tuning_config=json.dumps(tuning))
        return gemm, lambda pairs: next(each["block_shape"][0] for low, high, each in tuning if low < pairs <= high)

    gate_up, first_tile = load(checkpoint.gate_up, checkpoint.gate_up_scales)
    down, second_tile = load(checkpoint.down, checkpoint.down_scales)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        pairs = ids.numel()

        @functools.cache
        def sort(tile: int) -> dict[str, object]:
            order = moe_align_block_size(ids, tile, shape.experts, ignore_invalid_experts=True)
            return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), order, strict=True), valid_shape_m=pairs)

        both, product = x.new_empty(pairs, 2 * shape.intermediate), x.new_empty(pairs, shape.intermediate)
        torch.ops._C.silu_and_mul(product, gate_up(x, both, top_k=shape.top_k, **sort(first_tile(pairs))))
        parts = down(product, x.new_empty(pairs, shape.hidden), top_k=1, **sort(second_tile(pairs)))
        return moe_fused_mul_sum(parts.view(*ids.shape, -1), weights)

    return run


OURS = {
    "CUTLASS": functools.partial(ours, backend="cutlass"),
    "Triton": functools.partial(ours, backend="triton"),
}
FP8_PEERS = {"vLLM Triton": vllm_triton, "vLLM CUTLASS": vllm_cutlass}
MX_PEERS = {
    "Marlin": marlin,
    "Humming A16": functools.partial(humming, activation={}),
    "Humming A8": functools.partial(humming, activation={"dtype": "float8e4m3"}),
}


def contenders(recipe: Recipe) -> dict[str, Callable[[Checkpoint], Run]]:
    return OURS | (FP8_PEERS if recipe.format == "fp8" else MX_PEERS)

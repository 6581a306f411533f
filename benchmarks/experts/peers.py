"""Expert kernels to time. Each takes a checkpoint, and runs exactly its recipe or raises with the reason.

A peer gets the padding, the sorting, the gate kernel and the sum that vLLM gives it. No contender is charged for the
router's top-k, or for padding its tokens.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import mx_kernels as mx
from benchmarks.experts import flashinfer_peer, fp8_peers, gates, humming_peers
from benchmarks.experts.contender import Builder, Contender, Run, padding
from benchmarks.experts.layers import Checkpoint, Recipe
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import ceil_div, round_up


def ours(checkpoint: Checkpoint, token_counts: Sequence[int], backend: str | None = None) -> Contender:
    few, gating = checkpoint.prepare_distinct(backend, strict=True), checkpoint.shape.gating._asdict()

    def load() -> Run:
        experts = checkpoint.spread_all(few)
        return lambda x, ids, weights: mx.fused_experts(x, experts, ids, weights, **gating)

    return Contender(load)


def _as_stored(kernel: Callable[[Checkpoint], Run]) -> Builder:
    """For vLLM's FP8 kernels, which read a checkpoint's own layout."""

    def build(checkpoint: Checkpoint, token_counts: Sequence[int]) -> Contender:
        if checkpoint.shape.gating != SILU or checkpoint.shape.biases:
            raise NotImplementedError("the FP8 peers are timed with a plain gate and no biases only")
        return Contender(lambda: kernel(checkpoint.spread_all(checkpoint)))

    return build


def marlin(checkpoint: Checkpoint, token_counts: Sequence[int]) -> Contender:
    """vLLM's other kernel on Hopper, with 16-bit activations."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_fp8
    from vllm.scalar_type import scalar_types
    from vllm.utils.torch_utils import set_default_torch_dtype

    format, gate = checkpoint.recipe.format, gates.of_vllm(checkpoint.shape)
    steps = {"mxfp8": (1, 1), "mxfp4": (256, 128), "nvfp4": (64, 128 if checkpoint.shape.hidden % 128 else 64)}
    few, layer = checkpoint.padded(*steps[format]), SimpleNamespace(params_dtype=torch.bfloat16)
    shape, tensors = few.shape, (few.gate_up, few.down, few.gate_up_scales, few.down_scales)
    if format != "mxfp4" and shape.biases:
        raise NotImplementedError(f"vLLM gives Marlin no biases with {format} experts")
    names: tuple[str, ...] = ("w1", "w2", "w1_scale", "w2_scale")
    with set_default_torch_dtype(torch.bfloat16):
        if format == "mxfp8":
            packed = marlin_utils_fp8.prepare_mxfp8_moe_layer_for_marlin(layer, *tensors)
        elif format == "mxfp4":
            names += ("bias1", "bias2")
            packed = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
                layer, *tensors, few.gate_up_bias, few.down_bias
            )
        else:
            names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
            layer.num_experts, layer.hidden_size = len(few.down), shape.hidden
            layer.intermediate_size_per_partition = shape.intermediate
            first = few.gate_up, few.gate_up_scales, few.gate_up_global_scales
            second = few.down, few.down_scales, few.down_global_scales
            packed = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *first, *second, shape.gating.gated)

    def add(parts: Tensor, out: Tensor, *_: object) -> Tensor:
        _custom_ops.moe_sum(parts, out)
        return out

    kernel = functools.partial(
        fused_marlin_moe,
        quant_type_id=(scalar_types.float8_e4m3fn if format == "mxfp8" else scalar_types.float4_e2m1f).id,
        workspace=marlin_utils.marlin_make_workspace_new(few.down.device, 4),
        activation_func=lambda _, out, rows, **__: gate(out, rows),
        moe_sum=add,
        bias1=None,
        bias2=None,
    )

    def load() -> Run:
        whole = {name: few.spread(each) for name, each in zip(names, packed, strict=True) if each is not None}
        return lambda x, ids, weights: kernel(x, **whole, topk_weights=weights, topk_ids=ids)

    return Contender(load, padding(few))


def _routing_bits(ids: Tensor, experts: int) -> Tensor:
    """A bit for each expert of each token, laid out as the top-k kernel of ``triton_kernels`` leaves them."""
    words = torch.zeros(ceil_div(experts, 32), round_up(len(ids), 32), dtype=torch.int32, device=ids.device)
    words.scatter_add_(0, ids.T.long() // 32, 1 << ids.T % 32)
    return words.view(torch.uint32).T[: len(ids)]


def triton_kernels(checkpoint: Checkpoint, token_counts: Sequence[int]) -> Contender:
    """OpenAI's kernels, vLLM's choice for gpt-oss on Hopper. They fuse that model's gate, and no other."""
    if checkpoint.recipe.format != "mxfp4":
        raise NotImplementedError("vLLM runs triton_kernels on MXFP4 experts only")
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernel_fused_experts
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    # isort: split
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig, matmul_ogs  # vLLM's imports put it on the path
    from triton_kernels.routing import routing_from_bitmatrix
    from triton_kernels.tensor import Bitmatrix

    few = checkpoint.padded(1, 64)
    shape, gate = few.shape, gates.of_vllm(few.shape)
    swizzled = _swizzle_mxfp4(few.gate_up, few.gate_up_scales), _swizzle_mxfp4(few.down, few.down_scales)

    def spread(wrapped: Any) -> Any:
        storage = dataclasses.replace(wrapped.storage, data=few.spread(wrapped.storage.data))
        return dataclasses.replace(wrapped, storage=storage, shape=[shape.experts, *wrapped.shape[1:]], shape_max=None)

    def load() -> Run:
        first, second = (spread(payload) for payload, _, _ in swizzled)
        precisions = [
            PrecisionConfig(weight_scale=spread(scales), flex_ctx=FlexCtx(rhs_data=flex))
            for _, flex, scales in swizzled
        ]
        biases = [None if each is None else few.spread(each.float()) for each in (few.gate_up_bias, few.down_bias)]
        config = mxfp4_w4a16_moe_quant_config(*precisions, *biases)

        def run(x: Tensor, ids: Tensor, weights: Tensor, bits: Tensor) -> Tensor:
            chosen = Bitmatrix(bits, shape=[len(x), 32 * bits.shape[1]], shape_max=[len(x), None])
            routing, gather, scatter = routing_from_bitmatrix(chosen, weights, ids, shape.experts, shape.top_k)
            if shape.interleaved and shape.gating == gates.OAI:
                operands = torch.empty_like(x), x, first, second, routing, gather, scatter
                return triton_kernel_fused_experts(*operands, topk=shape.top_k, quant_config=config)
            rows = matmul_ogs(x, first, biases[0], routing, gather_indx=gather, precision_config=precisions[0])
            gate(product := x.new_empty(ids.numel(), shape.intermediate), rows.view(ids.numel(), -1))
            more = {"scatter_indx": scatter, "precision_config": precisions[1], "gammas": routing.gate_scal}
            return matmul_ogs(product, second, biases[1], routing, **more).view(x.shape)

        return run

    return Contender(
        load, lambda x, ids, weights: (x, ids.short(), weights.bfloat16(), _routing_bits(ids, shape.experts))
    )


OURS: dict[str, Builder] = {
    "ours": ours,
    "CUTLASS": functools.partial(ours, backend="cutlass"),
    "Triton": functools.partial(ours, backend="triton"),
}
FP8_PEERS = {
    "vLLM Triton": _as_stored(fp8_peers.vllm_triton),
    "vLLM CUTLASS": _as_stored(fp8_peers.vllm_cutlass),
}
BLOCK_PEERS = {
    "vLLM Triton": FP8_PEERS["vLLM Triton"],
    "DeepGEMM": _as_stored(functools.partial(fp8_peers.modular, "DEEPGEMM")),
    "FlashInfer": _as_stored(functools.partial(fp8_peers.modular, "FLASHINFER_CUTLASS")),
}
"""vLLM's own CUTLASS kernel for experts takes no block scales on Hopper."""
_A8, _A8_128 = {"dtype": "float8e4m3"}, {"dtype": "float8e4m3", "group_size": 128}
MX_PEERS: dict[str, Builder] = {
    "Humming A8": functools.partial(humming_peers.indexed, activation=_A8),
    "Humming A8/128": functools.partial(humming_peers.indexed, activation=_A8_128),
    "Humming grouped A8": functools.partial(humming_peers.grouped, activation=_A8),
    "Humming grouped A8/128": functools.partial(humming_peers.grouped, activation=_A8_128),
    "FlashInfer W4A8": flashinfer_peer.w4a8,
    "Humming A16": functools.partial(humming_peers.indexed, activation={}),
    "Humming grouped A16": functools.partial(humming_peers.grouped, activation={}),
    "triton_kernels": triton_kernels,
    "Marlin": marlin,
}
"""Humming's FP8 activations have a scale for each token, or for each 128 elements as vLLM gives DeepSeek V4.

The closest rivals come first, so that they take turns with ours even where few fit in memory.
"""
ON_REQUEST = {"FlashInfer W4A8"}
"""Timed only where ``--only`` names it, since it first builds a large library."""


def contenders(recipe: Recipe, only: Sequence[str] | None = None) -> dict[str, Builder]:
    everyone = OURS | (BLOCK_PEERS if recipe.block else FP8_PEERS if recipe.format == "fp8" else MX_PEERS)
    return {name: everyone[name] for name in (everyone if only is None else only) if name in everyone}

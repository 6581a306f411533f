"""Expert kernels to time. Each takes a checkpoint, and runs exactly its recipe or raises with the reason.

A peer gets the padding, the sorting, the gate kernel and the sum that vLLM gives it. No contender is charged for the
router's top-k, or for padding its tokens.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mx_kernels as mx
from benchmarks.experts import fp8_peers, gates
from benchmarks.experts.fp8_peers import Run
from benchmarks.experts.layers import Checkpoint, Recipe
from benchmarks.peers import humming_layer
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import ceil_div, round_up


class Contender(NamedTuple):
    """Holds only the checkpoint's distinct experts, repacked. Each ``load`` lays out a new copy of the whole layer."""

    load: Callable[[], Run]
    inputs: Callable[[Tensor, Tensor, Tensor], tuple[Any, ...]] = lambda *batch: batch
    built: bool = False
    """Whether its kernels are all there before it has run."""


Builder = Callable[[Checkpoint, Sequence[int]], Contender]
"""Takes the numbers of tokens to come too."""


def _padding(checkpoint: Checkpoint) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    return lambda x, ids, weights: (F.pad(x, (0, checkpoint.shape.hidden - x.shape[1])), ids, weights)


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

    return Contender(load, _padding(few))


def humming(checkpoint: Checkpoint, token_counts: Sequence[int], activation: dict[str, Any]) -> Contender:
    """Its indexed GEMMs, as vLLM 0.35 runs them: it sorts again if their tiles differ.

    Humming would build a kernel for every range of sizes. Here it is shown only those that ``token_counts`` select.
    """
    from humming.forward import humming_forward, may_process_input
    from humming.kernel.humming import HummingKernel
    from humming.tune import get_heuristics_config
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    few = checkpoint.padded(activation.get("group_size", 1), activation.get("group_size", 64))
    shape, compute, gate = few.shape, json.dumps({"gemm_type": "indexed"}), gates.of_humming(few.shape)
    locks = torch.zeros(2048, dtype=torch.int32, device=few.down.device)

    def prepare(
        payload: Tensor, scales: Tensor, global_scales: Tensor | None, bias: Tensor | None
    ) -> tuple[Any, dict[str, Tensor], dict[int, dict[str, Any]]]:
        """A GEMM's config, its tensors, and its kernel for each number of pairs."""
        layer = humming_layer(payload, scales, global_scales, bias, activation)
        config = dataclasses.replace(layer.humming_config, num_experts=shape.experts)
        counts = [tokens * shape.top_k for tokens in token_counts]
        kernels = {pairs: get_heuristics_config(config, pairs, gemm_type="indexed") for pairs in counts}
        ranges = [[pairs - 1, pairs, each] for pairs, each in kernels.items()]
        HummingKernel.prepare_kernels(config.to_str(), compute, json.dumps(ranges))  # builds them in parallel
        return config, dict(layer.named_parameters()), kernels

    gemms = (
        prepare(few.gate_up, few.gate_up_scales, few.gate_up_global_scales, few.gate_up_bias),
        prepare(few.down, few.down_scales, few.down_global_scales, few.down_bias),
    )
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=locks.device)
    may_process_input(gemms[0][0], empty(1, shape.hidden))  # builds its kernels for any number of rows
    may_process_input(gemms[1][0], empty(1, shape.width), **gate)
    for tokens in {min(each, 256 + each % 16) for each in token_counts}:  # more would take the same kernels
        moe_fused_mul_sum(empty(tokens, shape.top_k, shape.hidden), empty(tokens, shape.top_k, dtype=torch.float32))

    def load() -> Run:
        whole = [{name: few.spread(each) for name, each in tensors.items()} for _, tensors, _ in gemms]

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            pairs = ids.numel()

            @functools.cache
            def sort(tile: int) -> dict[str, Tensor]:
                order = moe_align_block_size(ids, tile, shape.experts, ignore_invalid_experts=True)
                return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), order, strict=True))

            orders = [sort(kernels[pairs]["block_shape"][0]) for *_, kernels in gemms]
            for down, (config, _, kernels) in enumerate(gemms):
                x, by_group, by_token = may_process_input(config, x, **(gate if down else {}))
                x = humming_forward(
                    *(config, x),
                    **whole[down],
                    **orders[down],
                    outputs=x.new_empty(pairs, shape.hidden if down else shape.width, dtype=torch.bfloat16),
                    input_scale=by_group if "group_size" in activation else by_token,
                    locks=locks,
                    top_k=1 if down else shape.top_k,
                    valid_shape_m=pairs,
                    compute_config=compute,
                    tuning_config=json.dumps(kernels[pairs]),
                )
            return moe_fused_mul_sum(x.view(*ids.shape, -1), weights)

        return run

    return Contender(load, _padding(few), built=True)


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
MX_PEERS: dict[str, Builder] = {
    "Humming A8": functools.partial(humming, activation={"dtype": "float8e4m3"}),
    "Humming A8/128": functools.partial(humming, activation={"dtype": "float8e4m3", "group_size": 128}),
    "Humming A16": functools.partial(humming, activation={}),
    "triton_kernels": triton_kernels,
    "Marlin": marlin,
}
"""Humming's FP8 activations have a scale for each token, or for each 128 elements as vLLM gives DeepSeek V4.

The closest rivals come first, so that they take turns with ours even where few fit in memory.
"""


def contenders(recipe: Recipe, only: Sequence[str] | None = None) -> dict[str, Builder]:
    everyone = OURS | (BLOCK_PEERS if recipe.block else FP8_PEERS if recipe.format == "fp8" else MX_PEERS)
    return {name: everyone[name] for name in (everyone if only is None else only) if name in everyone}

"""Humming's experts, in the two forms that vLLM runs. ``activation`` is Humming's input config, empty for 16 bits."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.experts import gates
from benchmarks.experts.contender import Contender, Run, padding
from benchmarks.experts.layers import Checkpoint
from benchmarks.peers import humming_layer


class _Gemm:
    """Humming would build a kernel for every range of sizes. Here it is shown only those that the tokens select."""

    def __init__(self, layer: Any, few: Checkpoint, kind: str, token_counts: Sequence[int]) -> None:
        from humming.kernel.humming import HummingKernel
        from humming.tune import get_heuristics_config

        self.few, self.tensors = few, dict(layer.named_parameters())
        self.config = dataclasses.replace(layer.humming_config, num_experts=few.shape.experts)
        self.compute = json.dumps({"gemm_type": kind})
        self.locks = torch.zeros(2048, dtype=torch.int32, device=few.down.device)
        counts = [tokens * few.shape.top_k for tokens in token_counts]
        self.kernels = {pairs: get_heuristics_config(self.config, pairs, gemm_type=kind) for pairs in counts}
        ranges = [[pairs - 1, pairs, each] for pairs, each in self.kernels.items()]
        HummingKernel.prepare_kernels(self.config.to_str(), self.compute, json.dumps(ranges))  # builds them in parallel

    def load(self) -> dict[str, Tensor]:
        return {name: self.few.spread(each) for name, each in self.tensors.items()}

    def process(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        """The GEMM's input and its scales, from one kernel that can also apply the gate or permute the rows."""
        from humming.forward import may_process_input

        x, by_group, by_token = may_process_input(self.config, x, **options)
        return x, by_group if self.config.input_quant_mode.has_group_scale else by_token

    def __call__(self, x: Tensor, scales: Tensor | None, pairs: int, **operands: Any) -> Tensor:
        from humming.forward import humming_forward

        return humming_forward(
            *(self.config, x),
            **operands,
            outputs=x.new_empty(pairs, self.config.shape_n - self.config.pad_shape_n, dtype=torch.bfloat16),
            input_scale=scales,
            locks=self.locks,
            valid_shape_m=pairs,
            compute_config=self.compute,
            tuning_config=json.dumps(self.kernels[pairs]),
        )


def _prepare(
    checkpoint: Checkpoint, token_counts: Sequence[int], activation: dict[str, Any], kind: str
) -> tuple[Checkpoint, _Gemm, _Gemm]:
    few = checkpoint.padded(activation.get("group_size", 1), activation.get("group_size", 64))
    gate_up = humming_layer(few.gate_up, few.gate_up_scales, few.gate_up_global_scales, few.gate_up_bias, activation)
    down = humming_layer(few.down, few.down_scales, few.down_global_scales, few.down_bias, activation)
    return few, _Gemm(gate_up, few, kind, token_counts), _Gemm(down, few, kind, token_counts)


def indexed(checkpoint: Checkpoint, token_counts: Sequence[int], activation: dict[str, Any]) -> Contender:
    """The GEMMs gather their own rows. vLLM sorts again if their tiles differ."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    few, gate_up, down = _prepare(checkpoint, token_counts, activation, "indexed")
    shape, gate = few.shape, gates.of_humming(few.shape)
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device=few.down.device)
    gate_up.process(empty(1, shape.hidden))  # builds its kernels for any number of rows
    down.process(empty(1, shape.width), **gate)
    for tokens in {min(each, 256 + each % 16) for each in token_counts}:  # more would take the same kernels
        moe_fused_mul_sum(empty(tokens, shape.top_k, shape.hidden), empty(tokens, shape.top_k, dtype=torch.float32))

    def load() -> Run:
        first, second = gate_up.load(), down.load()

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            pairs = ids.numel()

            @functools.cache
            def sort(tile: int) -> dict[str, Tensor]:
                order = moe_align_block_size(ids, tile, shape.experts, ignore_invalid_experts=True)
                return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), order, strict=True))

            orders = [sort(each.kernels[pairs]["block_shape"][0]) for each in (gate_up, down)]
            rows = gate_up(*gate_up.process(x), pairs, **first, **orders[0], top_k=shape.top_k)
            rows = down(*down.process(rows, **gate), pairs, **second, **orders[1], top_k=1)
            return moe_fused_mul_sum(rows.view(*ids.shape, -1), weights)

        return run

    return Contender(load, padding(few), built=True)


def grouped(checkpoint: Checkpoint, token_counts: Sequence[int], activation: dict[str, Any]) -> Contender:
    """The steps of vLLM's ``HummingGroupedExperts``, its choice under expert parallelism, with every expert local.

    Humming's input kernel permutes the tokens, unless their scales are by group: vLLM quantizes those itself, before
    they would travel between ranks, and then permutes them.
    """
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permutes
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    few, gate_up, down = _prepare(checkpoint, token_counts, activation, "grouped_contiguous")
    shape, gate = few.shape, gates.of_humming(few.shape)

    def load() -> Run:
        first, second = gate_up.load(), down.load()
        scratch = permutes.MoEPermuteScratch(shape.experts, shape.experts, few.down.device)
        scratch.reserve(max(token_counts) * shape.top_k)  # growing later would free what a graph reads

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            pairs, out = ids.numel(), torch.empty_like(x)
            if group := activation.get("group_size"):
                quantized = per_token_group_quant_fp8(x, group)
                x, scales, offsets, places, _ = permutes.moe_permute(*quantized, ids, shape.experts, scratch=scratch)
            else:
                offsets, places = permutes.moe_prepare_scatter(ids, None, scratch)
                x, scales = gate_up.process(x, layout="scatter", scatter_idx=places, num_valid_tokens=offsets[-1:])
            rows = gate_up(x, scales, pairs, **first, expert_layout=offsets)
            x, scales = down.process(rows, **gate, num_valid_tokens=offsets[-1:])
            rows = down(x, scales, pairs, **second, expert_layout=offsets)
            permutes.moe_unpermute(out, rows.view(*ids.shape, -1), weights, places.flatten(), offsets)
            return out

        return run

    return Contender(load, padding(few))

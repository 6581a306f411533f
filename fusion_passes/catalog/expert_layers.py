"""The experts of a mixture-of-experts decoder, from its configuration."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fusion_passes.catalog import families
from fusion_passes.catalog.configs import is_family, size
from mx_kernels.backends.experts import Layer
from mx_kernels.ops import experts
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats

_TOP_K = ("top_k_experts", "moe_k", "moe_top_k", "moe_topk", "num_experts_per_token", "num_experts_per_tok")


def hidden(config: Any) -> int:
    return size(config, "routed_expert_hidden_size", "moe_latent_size", "hidden_size", needed=True)


def width(config: Any) -> int:
    return size(config, "moe_intermediate_size", "expert_intermediate_size", "intermediate_size", needed=True)


def top_k(config: Any) -> int:
    return size(config, *_TOP_K, needed=True)


def weights_on_a_rank(config: Any, ranks: int) -> int:
    matrices = 2 if families.activation(config).endswith("_no_mul") else 3
    return families.expert_count(config) * matrices * hidden(config) * width(config) // ranks


def shard(config: Any, ranks: int, expert_parallel: bool) -> int:
    """The intermediate size on every rank. Two families pad it."""
    if expert_parallel or ranks == 1:
        return width(config)
    part = formats.ceil_div(width(config), ranks)
    if is_family(config, "gpt_oss"):
        return formats.round_up(part, formats.BLOCK)
    if width(config) % ranks:
        raise ValueError(f"{ranks} ranks do not divide an expert's {width(config)} columns")
    if is_family(config, "kimi_linear") and size(config, "routed_expert_hidden_size"):
        return max(part, getattr(config, "min_moe_intermediate_per_partition", 256))
    return part


def layers(
    config: Any,
    ranks: int,
    expert_parallel: bool,
    weights: str,
    arch: str,
    dtype: torch.dtype,
    options: Options,
) -> list[Layer]:
    """What vLLM hands ``fused_experts`` on ``ranks`` GPUs, which split either each expert or their number."""
    total, whole, gate = families.expert_count(config), expert_parallel and ranks > 1, families.gate(config)
    block = 1 if weights == "fp8" else min(formats.gemm_format(weights).block, formats.BLOCK)
    if (part := shard(config, ranks, whole)) % block:
        raise ValueError(f"tp={ranks} does not split an expert's {width(config)} columns into multiples of {block}")
    part = formats.round_up(part, formats.BLOCK)
    problem = experts.problem_of(
        arch, weights, experts.mx_layout(arch, options), hidden(config), part, dtype, options, gate.gated
    )
    return [
        Layer(
            **vars(problem),
            experts=local,
            mapped=total * whole,
            top_k=top_k(config),
            weight_on_input=is_family(config, "llama4"),
            gating=gate,
            routing_dtypes=(torch.int32, torch.float32, torch.int32),
        )
        for local in (sorted({total // ranks, formats.ceil_div(total, ranks)} - {0}) if whole else [total])
    ]


def as_delivered(layer: Layer) -> Iterator[Layer]:
    """The further forms in which vLLM's dispatchers hand a data-parallel rank its tokens.

    They have applied any router weight that goes on the input, and may ask the router for int64 ids. Under expert
    parallelism DeepEP v2 may deliver a row for each pair of token and expert.
    """
    layer = replace(layer, weight_on_input=False)
    wide = replace(layer, routing_dtypes=(torch.int64, torch.float32, torch.int32 if layer.mapped else torch.int64))
    yield from (layer, wide, *[replace(wide, top_k=1)] * bool(layer.mapped))

"""The experts of a mixture-of-experts decoder, from its configuration."""

from typing import Any

import torch

from fusion_passes.cli.models import size
from mx_kernels.backends.experts import Layer
from mx_kernels.ops import experts
from mx_kernels.plan.options import Options
from mx_kernels.spec import experts as reference
from mx_kernels.spec import formats


def count(config: Any) -> int:
    return size(config, "num_local_experts", "num_experts", "n_routed_experts")


def _width(config: Any) -> int:
    return size(config, "moe_intermediate_size", "intermediate_size", needed=True)


def mlp_widths(config: Any) -> dict[str, int]:
    """The intermediate sizes of any plain MLP and any shared experts, which vLLM joins into one."""
    shared = size(config, "n_shared_experts", "moe_num_shared_experts") + (config.model_type == "llama4_text")
    widths = {
        "": size(config, "intermediate_size_mlp", "intermediate_size", needed=not count(config)),
        "shared ": size(config, "shared_expert_intermediate_size") or shared * _width(config),
    }
    return {prefix: width for prefix, width in widths.items() if width}


def layers(
    config: Any, tp: int, expert_parallel: bool, weights: str, arch: str, dtype: torch.dtype, options: Options
) -> list[Layer]:
    """What vLLM hands ``fused_experts`` on ``tp`` ranks, which split either each expert or their number."""
    total, hidden, width = count(config), config.hidden_size, _width(config)
    whole = expert_parallel and tp > 1
    if width % (formats.BLOCK * (parts := 1 if whole else tp)):
        raise ValueError(f"tp={tp} does not split an expert's {width} columns into multiples of {formats.BLOCK}")
    width //= parts
    return [
        Layer(
            **vars(experts.problem_of(arch, weights, experts.mx_layout(arch, options), hidden, width, dtype, options)),
            experts=local,
            mapped=total * whole,
            top_k=size(config, "num_experts_per_tok", needed=True),
            scale_counts=(2 * width, hidden),
            per_tensor_activations=False,
            weight_on_input=config.model_type == "llama4_text",
            gating=reference.SILU,
            routing_dtypes=(torch.int32, torch.float32, torch.int32),
        )
        for local in (sorted({total // tp, formats.ceil_div(total, tp)} - {0}) if whole else [total])
    ]

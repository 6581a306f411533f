"""Has CUDA graphs replay longer steps than vLLM's defaults do. Python launches our kernels more slowly than they run.

vLLM's own setting would also raise ``max_cudagraph_capture_size``. FlashAttention splits every step up to that size 32
ways, through a buffer that vLLM does not budget for. Attention runs between the pieces of these graphs, so only the
manager that captures them needs to know their sizes.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import weights
from fusion_passes.schemes import Refusal

LONGEST = 2048
STEP = 64
"""A step is padded to the next graph's size. CUTLASS's tiles are multiples of this, so padding adds no tile."""


def concerns(model: nn.Module, load: state.Load) -> bool:
    """The served model, if it has weights of ours and any graphs. Its drafts follow it."""
    has_graphs = load.config.compilation_config.cudagraph_mode.name != "NONE"
    return has_graphs and not load.is_draft and bool(weights.prepared_layers(model))


def _are_piecewise(mode: Any) -> bool:
    return mode.mixed_mode().name == "PIECEWISE"


def offer(model: nn.Module, load: state.Load) -> Refusal | None:
    """Stages of a pipeline might decide differently, and data-parallel ranks would all be padded to the busiest."""
    mode, parallel = load.config.compilation_config.cudagraph_mode, load.config.parallel_config
    if load.arch != "sm_90":
        return Refusal(f"the GPU is {load.arch}, not sm_90", False)
    if refusal := compat.why_not_compiled(load.config, model):
        return refusal
    if load.state.graph_setting:
        return Refusal(f"{load.state.graph_setting} is set", False)
    if not _are_piecewise(mode):
        return Refusal(f"cudagraph_mode is {mode.name}", False)
    for kind in ("pipeline", "data", "decode_context", "prefill_context"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            return Refusal(f"{kind.replace('_', ' ')} parallelism is on", False)
    return None


def _sizes_past(largest: int, config: Any) -> list[int]:
    scheduler = config.scheduler_config
    most = min(LONGEST, scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.model_config.max_model_len)
    return [size for size in range(STEP, most + 1, STEP) if size > largest]


def plan_graphs(original: Callable[[Any], None], manager: Any) -> None:
    """The configuration gets its own sizes back, since vLLM checks them against each other whenever it is copied."""
    engine, compilation = state.of(manager.vllm_config), manager.compilation_config
    if not (engine and engine.is_on("graphs") and _are_piecewise(manager.cudagraph_mode)):
        return original(manager)
    own = compilation.prefill_cudagraph_capture_token_sizes
    compilation.prefill_cudagraph_capture_token_sizes = [*own, *_sizes_past(max(own, default=0), manager.vllm_config)]
    try:
        original(manager)
    finally:
        compilation.prefill_cudagraph_capture_token_sizes = own

"""The fusion pass in vLLM's terms."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch._dynamo.utils import counters
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context

from fusion_passes.fusion_pass import FusionPass
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import linear
from fusion_passes.integrations.vllm.passes import blackwell, producers, projections, rocm, router
from fusion_passes.lowering import Lowering
from fusion_passes.schemes import Refusal
from fusion_passes.sites import Consumer, Producer

COUNTER = "mx_fusion:"
"""With a graph's tally after it, the name of an Inductor counter. Inductor stores the counters with a compiled graph
and counts them again on a cache hit, so the tally arrives even where the pass does not run."""


class VllmFusionPass(FusionPass, InductorPass):
    """``earlier`` is the pass that held vLLM's one slot. Without ``choose_backends``, a vendor's GEMM is kept."""

    def __init__(self, earlier: Any, piecewise: bool, choose_backends: bool, **options: object) -> None:
        super().__init__(**options)
        self.earlier, self.piecewise, self.choose_backends = earlier, piecewise, choose_backends
        self.state = state.State(self.options)

    def producers(self) -> Sequence[Producer]:
        norms = producers.ir_norm, producers.in_place_norm, producers.norm_in_collective
        return (producers.custom_activation, *norms, *super().producers())

    def consumers(self) -> Sequence[Consumer]:
        return (*super().consumers(), blackwell.quantize, rocm.quantizing_gemm)

    def lowerings(self) -> Sequence[Lowering]:
        return (*super().lowerings(), *([blackwell.lower_mm_mxfp8] if self.choose_backends else []))

    def m_range(self, m: Any) -> tuple[int, float]:
        """vLLM reuses one trace for every range of token counts, so a symbol's own bounds mean nothing."""
        if is_concrete_int(m):
            return int(m), int(m)
        tokens = get_pass_context().compile_range
        return (tokens.start, tokens.end) if m.node.expr.is_Symbol else (1, math.inf)

    def __call__(self, graph: Graph) -> None:
        if self.earlier and (
            not self.piecewise or self.earlier.is_applicable_for_range(get_pass_context().compile_range)
        ):
            self.earlier(graph)
        if self.piecewise:
            if self.state.is_on("router"):
                router.join(graph)
            if self.state.is_on("prefetch") and "norm" not in self.options.disable:
                projections.start_early(graph)
            counters["inductor"][COUNTER + json.dumps(vars(self.run(graph).tally()))] += 1

    def uuid(self) -> str:
        key = super().uuid(), self.earlier and self.earlier.uuid(), self.choose_backends, self.state.cache_key()
        return hashlib.sha256(repr(key).encode()).hexdigest()


def concerns(model: nn.Module, load: state.Load) -> bool:
    """Whether the model has a quantizer for an activation or a norm to join."""
    return any(linear.quantizes(kernel) for _, kernel in linear.mx_layers(model).values())


def obstacle(model: nn.Module, load: state.Load) -> Refusal | None:
    if not load.config.lora_config or load.is_draft:
        return compat.why_not_compiled(load.config, model)
    ours = sum(isinstance(kernel, linear.Kernel) for _, kernel in linear.mx_layers(model).values())
    still = f" ({ours} dense layers still run on our GEMMs)" if ours else ""
    reason = f"LoRA is enabled, and an adapter reads its layer's input in 16 bits{still}"
    return Refusal(reason, False, "merge the adapter into the checkpoint")

"""The fusion pass in vLLM's terms."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from torch._dynamo.utils import counters
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context

from fusion_passes.backend import SLOT
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.integrations.vllm import blackwell, producers, rocm, router
from fusion_passes.lowering import Lowering
from fusion_passes.sites import Consumer, Producer

COUNTER = "mx_fusion:"
"""With a graph's tally after it, the name of an Inductor counter. Inductor stores the counters with a compiled graph
and counts them again on a cache hit, so the tally arrives even where the pass does not run."""


class VllmFusionPass(FusionPass, InductorPass):
    """``earlier`` is the pass that held vLLM's one slot. Without ``choose_backends``, a vendor's GEMM is kept."""

    def __init__(self, earlier: Any, piecewise: bool, choose_backends: bool, **options: object) -> None:
        super().__init__(**options)
        self.earlier, self.piecewise, self.choose_backends = earlier, piecewise, choose_backends
        self.layouts: list[dict[str, str]] = []
        """Each loaded model's layer layouts. They depend on weight values, of which vLLM's cache key knows nothing."""
        self.obstacle: str | None = None
        """Why the loaded model cannot fuse, if that is known before it is compiled."""
        self.announced = False
        self.joins_routers = False
        """Whether the loaded model has experts of ours, whose routers may join their norms."""
        self.joins_rotary = False
        """It depends on the attention backend. One that vLLM chooses as it loads is not in its cache key."""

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
            if self.joins_routers:
                router.join(graph)
            counters["inductor"][COUNTER + json.dumps(vars(self.run(graph).tally()))] += 1

    def uuid(self) -> str:
        loaded = self.layouts, self.joins_routers, self.joins_rotary
        state = super().uuid(), self.earlier and self.earlier.uuid(), self.choose_backends, loaded
        return hashlib.sha256(repr(state).encode()).hexdigest()


def installed(config: Any) -> VllmFusionPass | None:
    held = config and config.compilation_config.inductor_compile_config.get(SLOT)
    return held if isinstance(held, VllmFusionPass) else None

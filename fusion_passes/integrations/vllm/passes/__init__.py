"""The rewrites that the plugin makes around its layers. To add one, give it a row in ``REWRITES``."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fusion_passes.integrations.vllm import state
from fusion_passes.integrations.vllm.passes import (
    graph_pass,
    projections,
    prompt_graphs,
    rope,
    router,
    top_k,
    uncompiled,
)
from fusion_passes.schemes import Refusal


class Rewrite(NamedTuple):
    title: str
    concerns: Callable[[nn.Module, state.Load], bool]
    """Whether the model has the layers that it works on. If not, the report leaves it out."""
    offer: Callable[[nn.Module, state.Load], Refusal | None]
    """Readies a loaded model for it, or says why it is off."""


def _activations(model: nn.Module, load: state.Load) -> Refusal | None:
    return None if uncompiled.is_offered(model) else graph_pass.obstacle(model, load)


REWRITES = {
    "act": Rewrite("the fusion of activations", graph_pass.concerns, _activations),
    "norm": Rewrite("the fusion of norms", graph_pass.concerns, graph_pass.obstacle),
    "router": Rewrite("the fusion of routers", router.concerns, router.offer),
    "topk": Rewrite("the choice of experts", top_k.concerns, top_k.offer),
    "rotary": Rewrite("the rotary fusion", rope.concerns, rope.offer),
    "prefetch": Rewrite("the GEMM for 16-bit projections", projections.concerns, projections.offer),
    "graphs": Rewrite("graphs for longer prompts", prompt_graphs.concerns, prompt_graphs.offer),
}
"""By their names in ``MX_FUSION_DISABLE``."""


def offer(model: nn.Module, load: state.Load) -> dict[str, Refusal | None]:
    """Why each rewrite that concerns the model is off, or None if it is on."""
    return {
        name: Refusal(f"MX_FUSION_DISABLE names {name}", False)
        if name in load.options.disable
        else each.offer(model, load)
        for name, each in REWRITES.items()
        if each.concerns(model, load)
    }

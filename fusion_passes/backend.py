"""Installing the pass in Inductor, beside whatever passes are there."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from fusion_passes.fusion_pass import FusionPass
from fusion_passes.integrations.torchao import ExposeQuantize
from fusion_passes.patterns.scalars import SpecializeScalars
from mx_kernels.plan.options import Options

SLOT = "post_grad_custom_post_pass"


@dataclasses.dataclass(frozen=True)
class Chain(CustomGraphPass):
    """Several passes in Inductor's one slot."""

    passes: tuple[Callable[[Graph], None], ...]

    def __call__(self, graph: Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> tuple[Any, ...] | None:
        """None, which turns Inductor's cache off, if any pass has no identity."""
        uuids = tuple(each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.passes)
        return uuids if all(uuids) else None


def _members(held: Any) -> list[Any]:
    if isinstance(held, Chain):
        held = held.passes
    if isinstance(held, list | tuple):
        return [each for member in held for each in _members(member)]
    return [] if held is None else [held]


def _passes_in(slot: str, inductor: Mapping[str, Any]) -> list[Any]:
    return _members([getattr(config, slot), inductor.get(slot)])


def _chained(slot: str, ours: Sequence[Any], inductor: Mapping[str, Any]) -> Any:
    """``ours`` after the global configuration's passes and ``inductor``'s, and in place of an earlier one of ours."""
    theirs: list[Any] = []
    for each in _passes_in(slot, inductor):
        if not isinstance(each, FusionPass) and each not in (*theirs, *ours):
            theirs.append(each)
    return Chain((*theirs, *ours)) if len(theirs) + len(ours) > 1 else ours[0]


def install(fusion: Callable[[Graph], None], inductor: Mapping[str, Any]) -> dict[str, Any]:
    """The Inductor options ``inductor``, with our passes added."""
    ours: dict[str, list[Any]] = {"pre_grad_custom_pass": [SpecializeScalars(), ExposeQuantize()], SLOT: [fusion]}
    return {**inductor, **{slot: _chained(slot, each, inductor) for slot, each in ours.items()}}


def inductor_options(inductor: Mapping[str, Any] | None = None, /, **options: object) -> dict[str, Any]:
    """The ``options`` for ``torch.compile`` that add the pass to Inductor.

    ``options`` are this package's settings, and ``inductor`` holds Inductor options of your own. Passes in it, and
    those in ``torch._inductor.config`` at the time of this call, run before ours.
    """
    return install(FusionPass(**options), inductor or {})


def mx_fusion(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The ``torch.compile`` backend. ``options`` may mix this package's settings with Inductor's."""
    inductor = {name.replace("-", "_"): each for name, each in (options or {}).items()}
    ours = {field.name: inductor.pop(field.name) for field in dataclasses.fields(Options) if field.name in inductor}
    installed = [each for each in _passes_in(SLOT, inductor) if isinstance(each, FusionPass)]
    fusion = installed[-1] if installed and not ours else FusionPass(**ours)
    return torch._TorchCompileInductorWrapper(mode, install(fusion, inductor), None)(module, inputs)

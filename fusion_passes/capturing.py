"""Captures a model's FX graph and runs the pass on it, with no code generation. Unit tests build on these two."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.export import ExportedProgram, UnflattenedModule
from torch.fx import Graph, GraphModule

from fusion_passes import decompose, inspection
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Report


class CapturedGraph:
    """``graph`` is the FX graph. Calling this runs it as it now stands, with the model's own arguments and results."""

    def __init__(self, module: GraphModule, call: Callable[..., Any]) -> None:
        self.graph, self._module, self._call = module.graph, module, call

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Inputs that the graph was not captured for are an error, since a new trace would not be this graph."""
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
            return self._call(*inputs, **keywords)

    def operators(self) -> list[str]:
        """The names of the operators that it calls, in order, but for views and arithmetic on sizes."""
        targets = (node.target for node in self.graph.nodes)
        operators = (each for each in targets if isinstance(each, torch._ops.OpOverload) and not each.is_view)
        return [each._opname for each in operators if each._opname != "sym_size"]

    def __str__(self) -> str:
        return self._module.print_readable(print_output=False)


def capture(
    model: Callable[..., Any], *inputs: Any, kwargs: dict[str, Any] | None = None, dynamic: bool = False
) -> CapturedGraph:
    """The graph of ``model(*inputs, **kwargs)``, as the pass receives it under ``torch.compile``. It runs once.

    A graph break is an error. With ``dynamic`` every size is symbolic, and without it those of ``mark_dynamic`` are.
    """
    inspection.refuse_meta(inputs, kwargs)
    kept: list[GraphModule] = []

    def stop(graph: Graph) -> None:
        if graph.output_node().meta.get("user_visible_output_idxs") is not None:  # Subgraphs come first, and lack it.
            raise inspection.Stop

    def keep(module: GraphModule) -> Callable[..., Any]:
        module.recompile()
        kept.append(module)
        return make_boxed_func(module)

    def compiler(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return inspection.through_post_grad(module, example_inputs, stop, keep)

    function = inspection.private_copy(lambda *args, **keywords: model(*args, **keywords))
    call = torch.compile(function, backend=compiler, dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        call(*inputs, **(kwargs or {}))
    if not kept:
        raise ValueError("the model calls no operator on these inputs, so there is no graph to capture")
    return CapturedGraph(kept[-1], call)


def fuse(graph: CapturedGraph | GraphModule | ExportedProgram | Graph, **options: object) -> Report:
    """Runs the pass on a graph of ``capture``, ``make_fx`` or ``torch.export``, in place. ``options`` are settings."""
    if isinstance(graph, UnflattenedModule):
        raise TypeError("a site spans several of an unflattened module's graphs, so fuse the program before unflatten")
    top = getattr(graph, "graph", graph)
    if not isinstance(top, Graph) or not isinstance(owner := top.owning_module, GraphModule):
        raise TypeError(f"fuse takes a graph of fusion_passes.capture, make_fx or torch.export, not {type(graph)}")
    fusion, report = FusionPass(**options), Report()
    modules = [each for each in owner.modules() if isinstance(each, GraphModule)]
    for module in modules:
        decompose.annotate(module.graph)
    with contextlib.ExitStack() as stack:
        if isinstance(graph, ExportedProgram):  # Its signature names the nodes that it returns.
            stack.enter_context(owner._set_replace_hook(graph.graph_signature.get_replace_hook()))
        for module in modules:
            report.extend(fusion.run(module.graph))
            module.recompile()
    fusion.finish(top, report)
    return report

"""Runs the pass on a model's graphs as Inductor would, without generating code, and keeps what it did."""

import copy
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

from fusion_passes import backend
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Report


class _Captured(BaseException):
    """Ends a compilation once its graph has been seen. Inductor would wrap an ``Exception``."""


def visit_post_grad(module: GraphModule, inputs: Sequence[Any], visit: Callable[[Graph], None]) -> None:
    """Calls ``visit`` on each graph that Inductor would give the pass for a Dynamo graph. No cache is involved."""

    def inner_compile(graph: GraphModule, inputs: Sequence[Any], **details: Any) -> Any:
        compile_fx.view_to_reshape(graph)
        with torch.no_grad():
            mode = compile_fx.fake_tensor_prop(graph, inputs)
        with V.set_fake_mode(mode):
            compile_fx._recursive_post_grad_passes(graph, is_inference=details.get("is_inference", False))
        raise _Captured

    theirs = [each for each in backend.passes_in({}) if not isinstance(each, FusionPass)]
    patches = {backend.SLOT: backend.Chain((*theirs, visit)), "fx_graph_cache": False, "fx_graph_remote_cache": False}
    with torch._inductor.config.patch(patches), torch._functorch.config.patch(enable_autograd_cache=False):
        try:
            compile_fx.compile_fx(copy.deepcopy(module), inputs, inner_compile=inner_compile)
        except _Captured:
            return


def trace(call: Callable[[], Any], compiler: Callable[..., Any]) -> None:
    """Runs ``call`` under Dynamo, and then forgets the frames that only this run compiled."""
    # Dynamo keeps its cache on code objects. This copy takes the entry that would land on the model's forward.
    private = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    known = set(convert_frame.input_codes.seen_ids)
    try:
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            torch.compile(private, backend=compiler, dynamic=False)()
    finally:
        for code in [reference() for reference in convert_frame.input_codes.seen]:
            if code is not None and id(code) not in known:
                torch._C._dynamo.eval_frame.reset_code(code)


def report_of(run: Callable[[Graph], Report], model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Joins the reports that ``run`` gives for the graphs of one call of ``model``."""
    total = Report()

    def compiler(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        report = Report()
        visit_post_grad(module, example_inputs, lambda graph: report.extend(run(graph)))

        def forward(*args: Any) -> Any:
            # After a graph break, layers share one graph, whose sites count once for each.
            total.extend(report)
            return module(*args)

        return forward

    with torch.no_grad():
        trace(lambda: model(*inputs, **keywords), compiler)
    return total


def explain(model: Callable[..., Any], *inputs: Any, kwargs: dict[str, Any] | None = None, **options: object) -> Report:
    """What compiling ``model(*inputs, **kwargs)`` with ``options`` would fuse, and why it would leave the rest.

    The model runs once, uncompiled. The report's ``fused`` and ``skipped`` have one entry for each site.
    """
    return report_of(FusionPass(**options).run, model, *inputs, **(kwargs or {}))

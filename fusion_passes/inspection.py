"""Runs the pass on a model's graphs as Inductor would, without generating code, and keeps what it did."""

import contextlib
import copy
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree

from fusion_passes import backend
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.report import Report

_NO_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


class Stop(BaseException):
    """Ends a compilation once its graph has been seen. Inductor would wrap an ``Exception``."""


def through_post_grad(
    module: GraphModule, inputs: Sequence[Any], ours: Callable[[Graph], None], then: Callable[[GraphModule], Any]
) -> Any:
    """Compiles a Dynamo graph with ``ours`` as the pass, no cache, and ``then`` in place of code generation.

    If ``ours`` raises ``Stop``, Inductor's later passes are left out.
    """

    def inner_compile(graph: GraphModule, inputs: Sequence[Any], **details: Any) -> Any:
        compile_fx.view_to_reshape(graph)
        with torch.no_grad():
            mode = compile_fx.fake_tensor_prop(graph, inputs)
        with V.set_fake_mode(mode), contextlib.suppress(Stop):
            compile_fx._recursive_post_grad_passes(graph, is_inference=details.get("is_inference", False))
        return then(graph)

    with torch._inductor.config.patch(backend.install(ours, {})), torch._functorch.config.patch(_NO_CACHE):
        return compile_fx.compile_fx(copy.deepcopy(module), inputs, inner_compile=inner_compile)


def refuse_meta(*inputs: Any) -> None:
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in pytree.tree_leaves(inputs)):
        raise ValueError(
            "Inductor drops all work on the meta device, so nothing could fuse; use the CPU, "
            "or give fusion_passes.fuse the result of torch.export.export"
        )


def _stop(graph: GraphModule) -> None:
    raise Stop


def _compiled_frames() -> dict[int, types.CodeType]:
    seen = (reference() for reference in convert_frame.input_codes.seen)
    return {id(code): code for code in seen if code and eval_frame._debug_get_cache_entry_list(code)}


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its cache on code objects. This copy takes the entry that would land on a model's forward."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


def _trace(call: Callable[[], Any], compiler: Callable[..., Any]) -> None:
    """Runs ``call`` under Dynamo, and then forgets the frames that only this run compiled."""
    known = _compiled_frames()
    try:
        with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.accumulated_recompile_limit):
            torch.compile(private_copy(call), backend=compiler, dynamic=False)()
    finally:
        for identity, code in _compiled_frames().items():
            if identity not in known:
                eval_frame.reset_code(code)


def report_of(run: Callable[[Graph], Report], model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Joins the reports that ``run`` gives for the graphs of one call of ``model``."""
    refuse_meta(inputs, keywords)
    total = Report()

    def compiler(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        report = Report()
        with contextlib.suppress(Stop):
            through_post_grad(module, example_inputs, lambda graph: report.extend(run(graph)), _stop)

        def forward(*args: Any) -> Any:
            # After a graph break, layers share one graph, whose sites count once for each.
            total.extend(report)
            return module(*args)

        return forward

    with torch.no_grad():
        _trace(lambda: model(*inputs, **keywords), compiler)
    return total


def explain(model: Callable[..., Any], *inputs: Any, kwargs: dict[str, Any] | None = None, **options: object) -> Report:
    """What compiling ``model(*inputs, **kwargs)`` with ``options`` would fuse, and why it would leave the rest.

    The model runs once, uncompiled. The report's ``fused`` and ``skipped`` have one entry for each site.
    """
    return report_of(FusionPass(**options).run, model, *inputs, **(kwargs or {}))

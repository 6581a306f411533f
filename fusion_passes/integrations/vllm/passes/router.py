"""Joins a router to the norm before it, where vLLM would send it to cuBLAS.

gpt-oss applies its router in the compiled graph. Qwen3's lies inside the experts' operator, and is first taken out.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph

from fusion_passes import codegen
from fusion_passes.graph import Editor, aten, is_contiguous, look_through, same, source, value
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import moe_method
from fusion_passes.integrations.vllm.passes.producers import FUNCTIONALIZED, ir_norm, operator_name
from fusion_passes.schemes import Refusal
from fusion_passes.sites import Produced
from mx_kernels.ops.projections import project
from mx_kernels.ops.router import MOST_COLUMNS, is_wanted, norm_and_route, takes

codegen.call_directly([norm_and_route])


def _held(model: nn.Module) -> dict[Any, Any]:
    """By their runners, the routers to take out."""
    gates = {each.experts: gate for each in model.modules() if (gate := compat.held_gate(each))}
    return {each: gates[each] for each in moe_method.our_runners(model) if each in gates}


def _routers(model: nn.Module) -> list[Any]:
    """Those, and the linear layers that have a bias and an output for each of our experts."""
    shapes = {(layer.moe_config.num_logical_experts,) for layer in moe_method.our_layers(model)}
    found = (each for each in model.modules() if getattr(getattr(each, "bias", None), "shape", None) in shapes)
    return [*_held(model).values(), *(each for each in found if getattr(getattr(each, "weight", None), "ndim", 0) == 2)]


def concerns(model: nn.Module, load: state.Load) -> bool:
    return bool(_routers(model))


def _obstacle(model: nn.Module, load: state.Load) -> Refusal | None:
    if not is_wanted(load.options):
        cause = "batch invariance is on" if load.options.batch_invariant else "MX_FUSION_DISABLE names norm"
        return Refusal(cause, False)
    if load.config.lora_config and not load.is_draft:
        return Refusal("LoRA is enabled, and an adapter may change a router's logits", False)
    if not any(takes(each.weight.dtype, each.weight.shape[1]) for each in _routers(model)):
        return Refusal(f"it takes 16-bit routers with a hidden size of up to {MOST_COLUMNS}", False)
    return compat.why_not_compiled(load.config, model)


def _route_first(
    gate: Any, forward: Callable[..., Any], hidden_states: Tensor, router_logits: Any, *rest: Any, **more: Any
) -> Any:
    return forward(hidden_states, gate(hidden_states)[0], *rest, **more)


def offer(model: nn.Module, load: state.Load) -> Refusal | None:
    if refusal := _obstacle(model, load):
        return refusal
    for runner, gate in _held(model).items():
        runner.gate, runner.forward = None, functools.partial(_route_first, gate, runner.forward)
    return None


def _linear(node: Any) -> tuple[Any, ...]:
    """The input, the weight and the bias of a linear layer, or nothing."""
    if node.target is project:
        return node.args[:3]
    if node.target not in (aten.addmm.default, aten.mm.default) or node.kwargs:
        return ()
    bias, (rows, transposed) = node.args[0] if len(node.args) == 3 else None, node.args[-2:]
    is_transposed = transposed.target is aten.permute.default and transposed.args[1] == [1, 0]
    return (rows, source(transposed), bias) if is_transposed else ()


def _join(editor: Editor, logits: Any) -> None:
    if not (operands := _linear(logits)):
        return
    rows, weight, bias = operands
    normed, _ = look_through(rows)
    norm = ir_norm(normed, dtype := value(logits).dtype)
    if not isinstance(norm, Produced) or not norm.totals or not same(value(normed).shape, value(rows).shape):
        return
    if value(rows).dim() != 2 or not takes(dtype, value(rows).shape[1]) or (bias and value(bias).dim() != 1):
        return
    given = filter(None, parameters := (norm.arguments["weight"], weight, bias))
    if not all(each.op == "placeholder" and value(each).dtype == dtype and is_contiguous(each) for each in given):
        return
    first = min([*norm.nodes, *norm.totals], key=editor.position.__getitem__)
    call = editor.call(
        first, norm_and_route, *map(norm.arguments.get, ("x", "residual")), *parameters, norm.arguments["eps"]
    )
    for old, new in zip(([normed], norm.totals, [logits]), editor.unpack(first, call), strict=True):
        for each in old:
            editor.replace(each, new)


def join(graph: Graph) -> None:
    editor = Editor(graph)
    for node in [each for each in graph.nodes if each.target in FUNCTIONALIZED]:
        if operator_name(node.args[0]) == "vllm::moe_forward":
            _join(editor, node.kwargs["router_logits"])

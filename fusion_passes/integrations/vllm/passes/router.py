"""Joins a router that has a bias, as gpt-oss's does, to the norm before it.

vLLM has a quick kernel for the routers that have none, and sends these to cuBLAS, which takes two launches.
"""

from typing import Any

from torch import nn
from torch.fx import Graph

from fusion_passes import codegen
from fusion_passes.graph import Editor, aten, is_contiguous, source, value
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import moe_method
from fusion_passes.integrations.vllm.passes.producers import FUNCTIONALIZED, ir_norm, operator_name
from fusion_passes.schemes import Refusal
from fusion_passes.sites import Produced
from mx_kernels.ops.router import MOST_COLUMNS, is_wanted, norm_and_route, takes

codegen.call_directly([norm_and_route])


def routers(model: nn.Module) -> list[Any]:
    """The linear layers that have a bias, and an output for each of our experts."""
    shapes = {(layer.moe_config.num_logical_experts,) for layer in moe_method.our_layers(model)}
    biased = (each for each in model.modules() if getattr(getattr(each, "bias", None), "shape", None) in shapes)
    return [each for each in biased if getattr(getattr(each, "weight", None), "ndim", 0) == 2]


def concerns(model: nn.Module, load: state.Load) -> bool:
    return bool(routers(model))


def obstacle(model: nn.Module, load: state.Load) -> Refusal | None:
    if not is_wanted(load.options):
        cause = "batch invariance is on" if load.options.batch_invariant else "MX_FUSION_DISABLE names norm"
        return Refusal(cause, False)
    if load.config.lora_config and not load.is_draft:
        return Refusal("LoRA is enabled, and an adapter may change a router's logits", False)
    if not any(takes(each.weight.dtype, each.weight.shape[1]) for each in routers(model)):
        return Refusal(f"it takes 16-bit routers with a hidden size of up to {MOST_COLUMNS}", False)
    return compat.why_not_compiled(load.config, model)


def _join(editor: Editor, logits: Any) -> None:
    if logits.target is not aten.addmm.default or logits.kwargs:
        return
    bias, normed, transposed = logits.all_input_nodes
    norm = ir_norm(normed, dtype := value(logits).dtype)
    if not isinstance(norm, Produced) or not norm.totals or not takes(dtype, value(normed).shape[1]):
        return
    if transposed.target is not aten.permute.default or transposed.args[1] != [1, 0] or value(bias).dim() != 1:
        return
    parameters = norm.arguments["weight"], source(transposed), bias
    if not all(each.op == "placeholder" and value(each).dtype == dtype and is_contiguous(each) for each in parameters):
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

"""Joins a router that has a bias, as gpt-oss's does, to the norm before it.

vLLM has a quick kernel for the routers that have none, and sends these to cuBLAS, which takes two launches.
"""

from typing import Any

from torch.fx import Graph

from fusion_passes import codegen
from fusion_passes.graph import Editor, aten, is_contiguous, source, value
from fusion_passes.integrations.vllm.producers import FUNCTIONALIZED, ir_norm, operator_name
from fusion_passes.sites import Produced
from mx_kernels.ops.router import norm_and_route, takes

codegen.call_directly([norm_and_route])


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

"""Brings a graph of ``make_fx`` or ``torch.export`` into the form that Inductor hands the pass, where that matters.

Only the elementwise operators, views and norms that lead to a quantization are decomposed. Inductor's own graphs
have none left to decompose.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode, UnsupportedOperatorException
from torch.fx import Graph, Interpreter, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fusion_passes.graph import CAST, Editor, arguments, aten, is_tensor, is_view, mutates, same, source, value

_COMPOUND = {
    *(aten.rms_norm, aten._fused_rms_norm, aten.layer_norm, aten.native_layer_norm),
    *(aten.gelu, aten.clamp, aten._to_copy, aten.detach, aten.t, aten.transpose),
}
_COMPOSITE = {aten.type_as, aten.dropout, aten.multiply, aten.true_divide, aten.special_erf, aten.special_expit}
"""PyTorch defines these by other operators, and does not mark them as elementwise or as views."""


def _functional(target: Any) -> Any:
    """``mul`` for ``mul_``."""
    if isinstance(target, OpOverload) and target.namespace == "aten" and target._opname.endswith("_"):
        return getattr(getattr(aten, target._opname[:-1], None), target._overloadname, target)
    return target


def _is_step(target: Any) -> bool:
    """Whether an operator can be part of an activation or a norm."""
    if not isinstance(target, OpOverload):
        return target is operator.getitem
    named = target.overloadpacket in _COMPOUND or target.overloadpacket in _COMPOSITE
    return named or target.is_view or torch.Tag.pointwise in target.tags or target in (CAST, aten.mean.dim)


def _is_copy(node: Node) -> bool:
    if node.target in (aten.pad.default, aten.constant_pad_nd.default):
        return all(each == 0 for each in arguments(node)["pad"])
    return node.target is aten.cat.default and len(arguments(node)["tensors"]) == 1


def _is_compound(target: Any) -> bool:
    if not isinstance(target, OpOverload) or target is aten.reshape.default or target._schema.is_mutable:
        return False
    return target.overloadpacket in _COMPOUND or target._can_decompose()


def _steps_before(ends: Iterable[Node]) -> set[Node]:
    found, pending = set[Node](), list(ends)
    while pending:
        if (node := pending.pop()) not in found and (_is_step(_functional(node.target)) or _is_copy(node)):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _may_alias(node: Node) -> bool:
    return is_view(node) or mutates(node) or getattr(node.target, "overloadpacket", None) in _COMPOSITE


def _write_elsewhere(editor: Editor, node: Node) -> Node:
    """Makes an in-place operator functional, if nothing else can see the tensor that it overwrites."""
    written = source(node)
    if _functional(node.target) is node.target or not isinstance(written.target, OpOverload) or _may_alias(written):
        return node
    if any(_may_alias(user) or user > node for user in written.users if user is not node):
        return node
    new = editor.call(node, _functional(node.target), *node.args, **node.kwargs)
    if value(new).dtype != value(node).dtype or not same(value(new).stride(), value(node).stride()):
        editor.graph.erase_node(new)
        return node
    node.replace_all_uses_with(new)
    editor.graph.erase_node(node)
    return new


def _inline(editor: Editor, node: Node) -> list[Node]:
    """Replaces an operator by its parts, and returns them."""
    inputs = node.all_input_nodes

    def compute(*values: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return values[0].clone() if _is_copy(node) else node.target(*args, **kwargs)  # type: ignore[operator]

    values = [value(each) for each in inputs]
    with detect_fake_mode(values):  # type: ignore[union-attr]
        parts = make_fx(compute, select_decomp_table())(*values).graph
    parts.eliminate_dead_code()
    if any(part.op == "get_attr" for part in parts.nodes):
        return []
    made = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    for part in (each for each in parts.nodes if each.op == "call_function"):
        args, kwargs = map_arg((part.args, part.kwargs), made.__getitem__)
        made[part] = editor.call(node, part.target, *args, **kwargs)
    result: Any = map_arg(parts.output_node().args[0], made.__getitem__)
    pairs = [(node, result)] if is_tensor(node) else [(user, result[user.args[1]]) for user in node.users]
    for old, new in pairs:
        old.replace_all_uses_with(new)
    for old in dict.fromkeys([*(old for old, _ in pairs), node]):
        editor.graph.erase_node(old)
    editor.erase(new_nodes := [made[part] for part in made if part.op != "placeholder"])
    return [each for each in new_nodes if not each._erased]


def towards(graph: Graph, quantized: Iterable[Node]) -> None:
    """Decomposes the steps that lead to the values ``quantized``."""
    steps = _steps_before(quantized)
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        if source(check) in steps:  # It has held since the trace, and would count as a second user.
            graph.erase_node(check)
    if not any(_is_compound(node.target) or _is_copy(node) or mutates(node) for node in steps):
        return
    editor = Editor(graph)
    for node in [node for node in graph.nodes if node in steps]:
        node = _write_elsewhere(editor, node) if mutates(node) else node
        if (_is_compound(node.target) or _is_copy(node)) and node.users:
            for part in filter(mutates, _inline(editor, node)):
                _write_elsewhere(editor, part)


class _Annotator(Interpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.owning_module, graph=graph)  # type: ignore[arg-type]
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)

    def _fake(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)

    def run_node(self, node: Node) -> Any:
        with self.mode:
            try:
                result = value(node) if node.op == "placeholder" else super().run_node(node)
            except (DynamicOutputShapeException, UnsupportedOperatorException):  # Only real tensors give its shape.
                result = pytree.tree_map_only(torch.Tensor, self._fake, value(node))
            if node.op in ("placeholder", "get_attr"):
                result = pytree.tree_map_only(torch.Tensor, self._fake, result)
        if node.op != "output":
            node.meta["val"] = result
        return result


def annotate(graph: Graph) -> None:
    """Gives every node a fake value of one mode. Tracing with real tensors leaves each value a mode of its own."""
    calls = [node for node in graph.nodes if node.op in ("call_function", "call_method", "call_module") and node.users]
    if any("val" not in node.meta for node in (*calls, *graph.find_nodes(op="placeholder")) if node.users):
        raise ValueError(
            "this graph does not record its values' shapes; take one from fusion_passes.capture, make_fx or "
            "torch.export, and not from symbolic_trace or a torch.compile backend"
        )
    modes = {getattr(value(node), "fake_mode", None) for node in graph.nodes if is_tensor(node)}
    if len(modes) > 1:
        _Annotator(graph).run()

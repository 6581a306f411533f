"""Tells a near miss, which deserves a line in the report, from a value that no producer computes."""

import operator

import torch
from torch.fx import Node

from fusion_passes.graph import CAST, aten, is_reshape
from fusion_passes.sites import Miss

_KINDS: dict[object, str] = {
    **dict.fromkeys([aten.rsqrt.default, aten.sqrt.default], "norm"),
    **dict.fromkeys([aten.exp.default, aten.sigmoid.default, aten.erf.default, aten.tanh.default], "act"),
    **dict.fromkeys([aten.relu.default, aten.silu.default], "act"),
    **dict.fromkeys([aten.relu_.default, aten.silu_.default, aten.gelu_.default, aten.sigmoid_.default], "act"),
}
_EXPECTED = {"act": "act(gate) * up with SiLU or GELU", "norm": "x * rsqrt(mean(x^2) + eps) * weight"}
_REACH = 24


def _is_elementwise(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return torch.Tag.pointwise in node.target.tags or node.target.is_view or node.target is CAST
    return node.target is operator.getitem


def lookalike(node: Node) -> Miss | None:
    """Searches the few elementwise operators that lead to ``node`` for a sign of an activation or a norm."""
    paths = [[node]]
    for path in paths:
        if kind := _KINDS.get(path[-1].target):
            steps = [each for each in reversed(path) if each.target is not CAST and not is_reshape(each)]
            names = ", ".join(each.target.__name__.partition(".")[0] for each in steps)  # type: ignore[union-attr]
            return Miss(kind, f"the value is not {_EXPECTED[kind]}: it comes from {names}")
        if len(paths) < _REACH and _is_elementwise(path[-1]):
            paths += [[*path, each] for each in path[-1].all_input_nodes]
    return None

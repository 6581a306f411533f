"""The two halves of a fusion site: what produces a value, and what quantizes it. The pass combines any two."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from fusion_passes.graph import Editor, arguments, aten, escapes, is_contiguous, look_through, results, value
from mx_kernels import ops


@dataclass(frozen=True)
class Half:
    """Half of a tensor's last axis, for a producer that takes gate and up as one tensor."""

    of: Node
    index: int
    interleaved: bool = False

    def build(self, editor: Editor, before: Node) -> Node:
        width = value(self.of).shape[-1]
        start = self.index * (1 if self.interleaved else width // 2)
        stop, step = (width, 2) if self.interleaved else (start + width // 2, 1)
        return editor.call(before, aten.slice.Tensor, self.of, -1, start, stop, step)


@dataclass(frozen=True)
class Produced:
    """A computation that one of the fused operators can do. Build it with ``gated`` or ``normed``."""

    kind: str
    """Its name in the ``disable`` setting."""
    name: str
    operator: Any
    arguments: dict[str, Any]
    """The operator's arguments, but for format, rounding and layout."""
    nodes: Sequence[Node]
    """The nodes that fusing makes redundant. Another user of any of them stops the fusion."""
    totals: Sequence[Node] = ()
    """The nodes that hold ``x + residual``, whose users get the operator's third result."""

    @property
    def inputs(self) -> dict[str, Node]:
        tensors = {name: each.of if isinstance(each, Half) else each for name, each in self.arguments.items()}
        return {name: each for name, each in tensors.items() if isinstance(each, Node)}

    def built(self, editor: Editor, before: Node) -> dict[str, Any]:
        """The arguments, with each ``Half`` made a node ahead of ``before``."""
        return {
            name: each.build(editor, before) if isinstance(each, Half) else each
            for name, each in self.arguments.items()
        }


@dataclass(frozen=True)
class Miss:
    """A computation that looks like a producer, and why it is not one."""

    kind: str
    reason: str


def gated(
    nodes: Sequence[Node],
    gate: Node | Half,
    up: Node | Half,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Produced:
    """``reference.act_mul`` of these arguments."""
    name = ("clamped " if limit is not None else "") + ("swiglu" if alpha != 1 or beta else activation) + "*mul"
    scalars = {"activation": activation, "limit": limit, "alpha": alpha, "beta": beta}
    return Produced("act", name, ops.act_mul_and_quant, {"gate": gate, "up": up, **scalars}, nodes)


def normed(
    nodes: Sequence[Node], x: Node, weight: Node, eps: float, residual: Node | None = None, totals: Sequence[Node] = ()
) -> Produced | Miss:
    """``reference.rms_norm`` of these arguments. An add whose sum is not contiguous stays, and feeds the operator."""
    if strided := next((total for total in totals if not is_contiguous(total)), None):
        if strided.target is aten.add.Tensor:
            return normed(nodes, strided, weight, eps)
        return Miss("norm", "the residual sum is not contiguous")
    given = {"x": x, "weight": weight, "eps": eps}
    if residual is None:
        return Produced("norm", "rms_norm", ops.rms_norm_and_quant, given, nodes)
    return Produced("norm", "add+rms_norm", ops.add_rms_norm_and_quant, given | {"residual": residual}, nodes, totals)


@dataclass(frozen=True)
class Quantize:
    """One MX quantization. As it stands, this describes an operator that returns a payload and its scales.

    Those may have any shape and any one-byte dtype. A subclass describes anything else.
    """

    node: Node
    input: Node
    format: str
    rounding: str
    layout: str
    targets: Sequence[Node] = ()
    """The scales of the weights for which it folds its input, if that is its layout."""
    inner: Sequence[Node] = field(default=(), kw_only=True)
    """The other nodes of a quantization that is written as several."""

    def outputs(self) -> tuple[Sequence[Node], Sequence[Node]]:
        """The nodes that hold the payload, and those that hold the scales."""
        return results(self.node, 0), results(self.node, 1)

    def key(self) -> Hashable | None:
        """Equal for quantizations that differ in their target at most. None keeps this one to itself."""
        outputs = [node for nodes in self.outputs() for node in nodes]
        if len(self.targets) > 1 or any(escapes(node) or not is_contiguous(node) for node in outputs):
            return None
        width = str(value(self.input).shape[-1])
        return self.node.target, look_through(self.input)[0], width, self.format, self.rounding, self.layout

    def refusal(self, produced: Produced) -> str | None:
        """Why this cannot be fused with ``produced``, beyond the reasons that hold for every site."""
        return None

    def emit(self, editor: Editor, before: Node, produced: Produced) -> Sequence[Node]:
        """Inserts the fused operator, and returns its payload, its scales and, after a residual add, the sum."""
        given = produced.built(editor, before)
        given |= {"format": self.format, "rounding": self.rounding, "layout": self.layout, "targets": [*self.targets]}
        ordered = (given[each.name] for each in produced.operator._schema.arguments)
        return editor.unpack(before, editor.call(before, produced.operator, *ordered))

    def replace(self, editor: Editor, payload: Node, scales: Node) -> None:
        """Hands over a ready payload and scales. Their leading axes may be those from before a reshape."""
        for nodes, new in zip(self.outputs(), (payload, scales), strict=True):
            for old in nodes:
                editor.replace(old, new)


def part_for(editor: Editor, before: Node, produced: Sequence[Node], targets: Sequence[Node], own: Node) -> list[Node]:
    """The payload and the scales that a producer has written for one of its targets."""
    if len(targets) <= 1:
        return list(produced[:2])
    return [editor.call(before, aten.select.int, each, 0, targets.index(own)) for each in produced[:2]]


Producer = Callable[[Node, torch.dtype], Produced | Miss | None]
"""Recognises the computation that ends at a node, and whose value is quantized from the given dtype."""

Consumer = Callable[[Node], Quantize | None]
"""Recognises a quantization at a node."""


def mx_quantize(node: Node) -> Quantize | None:
    if node.target is not ops.quantize:
        return None
    *given, targets = arguments(node).values()
    return Quantize(node, *given, targets or ())  # type: ignore[call-arg]

"""Finds each quantization's producer, decides whether the two can become one operator, and rewrites them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.fx import Node

from fusion_passes.graph import (
    Editor,
    arguments,
    aten,
    escapes,
    is_contiguous,
    is_float_cast,
    is_reshape,
    is_tensor,
    is_view,
    look_through,
    readers,
    same,
    value,
)
from fusion_passes.patterns.lookalikes import lookalike
from fusion_passes.report import Site, locate
from fusion_passes.sites import Consumer, Half, Miss, Produced, Producer, Quantize, part_for
from mx_kernels.spec.formats import FLOAT_DTYPES, MOST_TARGETS


def _quantizations(editor: Editor, consumers: Sequence[Consumer]) -> Iterator[Quantize]:
    """Each is read when its turn comes, so it sees the rewrites before it."""
    for node in list(editor.graph.nodes):
        if node.op == "call_function" and not node._erased:
            found = next(filter(None, (consumer(node) for consumer in consumers)), None)
            if found is not None:
                yield found


def share(editor: Editor, consumers: Sequence[Consumer]) -> None:
    """Makes projections that quantize one input in the same way use one quantization."""
    first: dict[Hashable, tuple[Node, Node]] = {}
    siblings: dict[Hashable, list[Quantize]] = defaultdict(list)
    for quantize in _quantizations(editor, consumers):
        if (manner := quantize.key()) is None:
            continue
        form = manner, editor.writes_before[quantize.node]
        key = form, *quantize.targets
        if key in first and all(editor.position[each] < editor.position[quantize.node] for each in first[key]):
            quantize.replace(editor, *first[key])
        elif all(outputs := quantize.outputs()):
            for node in (nodes[0] for nodes in outputs if quantize.node in nodes[0].all_input_nodes):
                quantize.node.append(node)
                editor.position[node] = editor.position[quantize.node]
            first[key] = outputs[0][0], outputs[1][0]
            if quantize.targets:
                siblings[form].append(quantize)
    for group in siblings.values():
        for start in range(0, len(group), MOST_TARGETS):
            _fold_together(editor, group[start : start + MOST_TARGETS])


def _fold_together(editor: Editor, group: Sequence[Quantize]) -> None:
    """Each weight needs an input that is folded for it, but one operator can write them all."""
    at = group[0].node
    if len(group := [each for each in group if editor.make_available(each.targets[0], at)]) < 2:
        return
    targets = [each.targets[0] for each in group]
    stacked = editor.unpack(at, editor.call(at, at.target, *(arguments(at) | {"targets": targets}).values()))
    for quantize, own in zip(group, targets, strict=True):
        quantize.replace(editor, *part_for(editor, quantize.node, stacked, targets, own))


def _payload_readers(quantize: Quantize) -> list[Node]:
    found = [user for node in quantize.outputs()[0] for user, _ in readers(node)]
    return [user for part in found for user, _ in readers(part)] if len(quantize.targets) > 1 else found


def _is_saved_for_backward(node: Node, user: Node) -> bool:
    if user.op != "output" or "partitioner_tag" not in node.meta:
        return False
    returned = user.meta.get("user_visible_output_idxs")
    return returned is not None and all(user.args[0][index] is not node for index in returned)  # type: ignore[index]


def _second_user(quantize: Quantize, produced: Produced, between: Sequence[Node]) -> Node | None:
    inside = {*produced.nodes, *between, *produced.totals, *quantize.inner, quantize.node}
    pending = [node for node in (*between, *produced.nodes) if node not in produced.totals]
    for node in pending:
        for user in node.users:
            if user in inside or user.target is aten.sym_size.int or _is_saved_for_backward(node, user):
                continue
            if not is_float_cast(user):
                return user
            pending.append(user)  # A match leaves out the casts that widen its operands.
    return None


def _dtype_refusal(produced: Produced, between: Sequence[Node], dtype: torch.dtype) -> str | None:
    for name, node in produced.inputs.items():
        if value(node).dtype not in (FLOAT_DTYPES if name == "weight" else {dtype}.intersection(FLOAT_DTYPES)):
            return f"mixed dtypes: {name} is {value(node).dtype}, and the quantized value is {dtype}"
    for node in filter(is_tensor, (*produced.nodes, *between)):
        if value(node).dtype not in (dtype, torch.float32):
            return f"mixed dtypes: a step is computed in {value(node).dtype}, and the quantized value is {dtype}"
    return None


def _shape_refusal(produced: Produced, result: torch.Tensor, quantized: torch.Tensor) -> str | None:
    if result.dim() == 0 or not same(result.shape[-1], quantized.shape[-1]):
        return f"a reshape from {list(result.shape)} to {list(quantized.shape)} changes the last axis"
    for name, node in produced.inputs.items():
        shape, wanted = value(node).shape, result.shape[-1:] if name == "weight" else result.shape
        # Sizes that went through one elementwise operator are equal unless one is 1, even where that is unprovable.
        broadcast = [same(size, 1) for size in shape] != [same(size, 1) for size in wanted]
        if broadcast and not isinstance(produced.arguments[name], Half):
            return f"{name} has shape {list(shape)}, not {list(wanted)}, so it is broadcast"
    return None


def _refusal(editor: Editor, quantize: Quantize, produced: Produced, result: Node, between: list[Node]) -> str | None:
    quantized = value(quantize.input)
    reason = _dtype_refusal(produced, between, quantized.dtype) or _shape_refusal(produced, value(result), quantized)
    if reason:
        return reason
    if user := _second_user(quantize, produced, between):
        use = "returned" if user.op == "output" else f"used by {user.target}"
        return f"the unquantized value has a second user: it is also {use}"
    moved = (*produced.nodes, *produced.totals)
    if any(editor.writes_before[node] != editor.writes_before[quantize.node] for node in moved):
        return "an in-place operator runs before the quantization, and may change the inputs"
    if not all(is_contiguous(node) for nodes in quantize.outputs() for node in nodes):
        return "the quantization's results are not contiguous"
    return quantize.refusal(produced)


def _rewrite(editor: Editor, quantize: Quantize, produced: Produced) -> None:
    """The operator goes right after its last input, so that every later user of the residual sum can read it."""
    start = min((*produced.nodes, *produced.totals), key=editor.position.__getitem__)
    last = max((*produced.inputs.values(), *quantize.targets), key=editor.position.__getitem__)
    before = start if editor.position[last] < editor.position[start] else last.next
    while editor.position[before] <= editor.position[last]:
        before = before.next
    payload, scales, *total = fused = quantize.emit(editor, before, produced)
    quantize.replace(editor, payload, scales)
    editor.erase([quantize.node, quantize.input])
    for old in produced.totals:
        later = [user for user in old.users if editor.position[user] >= editor.position[before]]
        # An earlier view must go on sharing its memory with what the later users get.
        if not any(is_view(user) and escapes(user) for user in old.users if user not in later):
            for user in later:
                user.replace_input_with(old, total[0])
    editor.erase([*produced.totals, *fused])


def fuse(
    editor: Editor, producers: Sequence[Producer], consumers: Sequence[Consumer], disable: Sequence[str]
) -> Iterator[tuple[Site, list[Node]]]:
    """Fuses what can be fused. Yields every quantization's site, with the nodes that read its payload."""
    for quantize in _quantizations(editor, consumers):
        result, between = look_through(quantize.input, lambda node: is_reshape(node) or is_float_cast(node))
        dtype = value(quantize.input).dtype
        found = next(filter(None, (producer(result, dtype) for producer in producers)), None) or lookalike(result)
        users = [quantize.node, *_payload_readers(quantize)]
        where = locate(result if found else quantize.node)
        if found is None:
            yield Site("plain", "quantize", quantize.format, *where, "no activation or norm comes before it"), users
        elif isinstance(found, Miss):
            yield Site(found.kind, found.kind, quantize.format, *where, found.reason), users
        else:
            reason = f"the disable setting names {found.kind}" if found.kind in disable else None
            if (reason := reason or _refusal(editor, quantize, found, result, between)) is None:
                _rewrite(editor, quantize, found)
            yield Site(found.kind, found.name, quantize.format, *where, reason), users

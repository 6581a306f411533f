"""Removes the operators that change nothing and that Inductor leaves in, so that no pattern need look through them."""

import operator

from torch.fx import Node

from fusion_passes.graph import Editor, aten, escapes, is_reshape, is_view, same, source, value

_SPLITS = (aten.split.Tensor, aten.unsafe_split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


def _split_into_one(node: Node) -> Node | None:
    """The tensor of which a node is the only part."""
    is_part = node.target is operator.getitem and source(node).target in _SPLITS
    return source(source(node)) if is_part and len(value(source(node))) == 1 else None


def _viewed_back(node: Node) -> Node | None:
    """The tensor to which a run of views returns."""
    earlier = node
    while is_reshape(earlier) and is_view(earlier):
        earlier = source(earlier)
        old, new = value(earlier), value(node)
        if old.dim() == new.dim() and same((*old.shape, *old.stride()), (*new.shape, *new.stride())):
            return earlier
    return None


def remove(editor: Editor) -> None:
    for find in (_split_into_one, _viewed_back):
        for node in list(editor.graph.nodes):
            if (original := find(node)) is not None and not escapes(node):
                editor.replace(node, original)

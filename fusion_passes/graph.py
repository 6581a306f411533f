"""Reading and editing a post-grad graph, without ever guarding on a symbolic size."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = {
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.alias.default,
    aten.clone.default,
}
_MAY_WRITE = ("triton_kernel_wrapper_mutation", "wrap_with_set_grad_enabled", "wrap_with_autocast")
"""Higher-order operators. ``torch.export`` leaves in-place operators in the regions of the last two."""
_PROVENANCE = ("stack_trace", "nn_module_stack", "from_node", "custom", "stream")


def value(node: Node) -> Any:
    """The fake tensor, or tuple of them, that a node computes."""
    return node.meta["val"]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)


def same(left: Any, right: Any) -> bool:
    """Whether two sizes, or two shapes, are equal for every input."""
    return statically_known_true(sym_eq(left, right))


def is_contiguous(node: Node) -> bool:
    """Whether a value lies in memory as our operators' results do, for every input.

    Only such a value may be replaced by one of those: ``as_strided`` and in-place operators are traced with addresses.
    """
    tensor, plain, clamped = value(node), 1, 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if not (same(size, 1) or same(stride, plain) or same(stride, clamped)):
            return False
        plain, clamped = plain * size, clamped * torch.sym_max(size, 1)
    return same(tensor.storage_offset(), 0)


def is_reshape(node: Node) -> bool:
    """Whether a node holds its first argument's elements in the same order."""
    if node.target in (aten.slice.Tensor, aten.select.int, aten.expand.default):
        return same(value(node).numel(), value(source(node)).numel())
    if node.target is aten.permute.default:
        sizes, order = value(source(node)).shape, arguments(node)["dims"]
        moved = [axis % len(sizes) for axis in order if not same(sizes[axis], 1)]
        return moved == sorted(moved)
    return node.target in _RESHAPES


def is_view(node: Node) -> bool:
    """Whether a node may share its first argument's memory."""
    if node.target is operator.getitem:
        return is_view(source(node))
    return node.target in (aten._unsafe_view.default, aten.unsafe_split.Tensor) or getattr(
        node.target, "is_view", False
    )


def is_float_cast(node: Node) -> bool:
    return node.target is CAST and value(node).is_floating_point() and value(source(node)).is_floating_point()


def source(node: Node) -> Node:
    return node.all_input_nodes[0]


def look_through(node: Node, transparent: Callable[[Node], bool] = is_reshape) -> tuple[Node, list[Node]]:
    """The first node upstream that is not transparent, and those on the way to it."""
    passed = []
    while transparent(node):
        passed.append(node)
        node = source(node)
    return node, passed


def readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that reads ``node``'s elements through any reshapes, with the argument by which it does."""
    for user in node.users:
        if is_reshape(user):
            yield from readers(user)
        elif user.target is not aten.sym_size.int:
            yield user, node


def results(node: Node, index: int) -> list[Node]:
    """The nodes that pick one of an operator's results."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def arguments(node: Node) -> dict[str, Any]:
    """An operator call's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {each.name: each.default_value for each in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    return getattr(node.target, "__name__", None) in _MAY_WRITE


def escapes(node: Node) -> bool:
    """Whether a value's memory, under any view, is returned or handed to an in-place operator."""
    return any(user.op == "output" or mutates(user) or (is_view(user) and escapes(user)) for user in node.users)


class Editor:
    """Adds nodes with their fake values, and knows the order of all nodes, so that each edit takes constant time."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.position: dict[Node, int] = {}
        self.writes_before: dict[Node, int] = {}
        """How many in-place operators precede a node. A read may move only between nodes that agree on this."""
        self._sizes: dict[Any, Node] = {}
        self._axes: dict[Any, list[tuple[Node, int]]] = {}
        """The tensors that have each symbolic size, with the axis."""
        writes = 0
        for position, node in enumerate(graph.nodes):
            self.position[node], self.writes_before[node] = position, writes
            writes += mutates(node)
            if isinstance(size := node.meta.get("val"), torch.SymInt):
                self._sizes.setdefault(size.node.expr, node)
            self._note_axes(node)

    def _note_axes(self, node: Node) -> None:
        for axis, size in enumerate(value(node).shape if is_tensor(node) else ()):
            if not is_concrete_int(size):
                self._axes.setdefault(size.node.expr, []).append((node, axis))

    def call(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Inserts ``target(*args, **kwargs)`` ahead of the node ``before``."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        self.position[node], self.writes_before[node] = self.position[before], self.writes_before[before]
        node.meta.update({key: before.meta[key] for key in _PROVENANCE if key in before.meta})
        fake_args, fake_kwargs = inputs = map_arg((args, kwargs), value)
        mode = detect_fake_mode([value(each) for each in node.all_input_nodes])
        with contextlib.ExitStack() as stack:
            if mode is not None:  # Arithmetic on sizes has none.
                stack.enter_context(mode)
                stack.enter_context(mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext())
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        if getattr(target, "namespace", "aten") not in ("aten", "mx_kernels"):
            # Inductor gives an operator these strides. Ours take any, so they are spared the copies.
            node.meta["eager_input_vals"] = inputs
        self._note_axes(node)
        return node

    def make_available(self, node: Node, reader: Node) -> bool:
        """Whether a value can be read as early as ``reader``. A constant is moved ahead for that."""
        if node.op == "get_attr" and self.position[node] >= self.position[reader]:
            reader.prepend(node)
            self.position[node] = self.position[reader] - 1
        return self._precedes(node, reader)

    def unpack(self, before: Node, node: Node) -> list[Node]:
        """One node for each result of an operator."""
        return [self.call(before, operator.getitem, node, index) for index in range(len(value(node)))]

    def update(self, node: Node, **changes: Any) -> None:
        """Changes arguments of an operator call, by name, in ways that leave its result's shape as it is."""
        names = list(arguments(node))
        for name, argument in changes.items():
            if (index := names.index(name)) < len(node.args):
                node.update_arg(index, argument)
            else:
                node.update_kwarg(name, argument)
        if "eager_input_vals" in node.meta and any(isinstance(each, Node) for each in changes.values()):
            node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), value)

    def reshape(self, before: Node, node: Node, shape: Sequence[Any]) -> Node:
        if same(tuple(value(node).shape), tuple(shape)):
            return node
        sizes = [self._size(before, node, size) for size in shape]
        # Reshape infers only one size, so the others are read from the first tensors that have them. The last to
        # appear is the one inferred, since reading it is the likeliest to keep a replaced value alive.
        origins = {axis: self._origin(before, shape[axis]) for axis, size in enumerate(sizes) if size is None}
        order = sorted(origins, key=lambda axis: self.position[found[0]] if (found := origins[axis]) else math.inf)
        for axis in order[:-1]:
            if (origin := origins[axis]) is None:
                raise RuntimeError(f"no value before {before.name} has the size {shape[axis]} of {list(shape)}")
            sizes[axis] = self.call(before, aten.sym_size.int, *origin)
        return self.call(before, aten.reshape.default, node, [-1 if size is None else size for size in sizes])

    def _precedes(self, node: Node, before: Node) -> bool:
        return not node._erased and self.position[node] < self.position[before]

    def _origin(self, before: Node, size: torch.SymInt) -> tuple[Node, int] | None:
        return next((each for each in self._axes.get(size.node.expr, ()) if self._precedes(each[0], before)), None)

    def _size(self, before: Node, node: Node, size: Any) -> int | Node | None:
        """A size as an argument, if it is constant, computed already, or one of ``node``'s own."""
        if is_concrete_int(size):
            return int(size)
        known = self._sizes.get(size.node.expr)
        if known is not None and self._precedes(known, before):
            return known
        axis = next((axis for axis, own in enumerate(value(node).shape) if same(own, size)), None)
        return None if axis is None else self.call(before, aten.sym_size.int, node, axis)

    def replace(self, old: Node, new: Node) -> None:
        """Gives ``old``'s users the bytes of ``new``, in the shape and dtype that they expect."""
        if value(new).dtype != value(old).dtype:
            new = self.call(old, aten.view.dtype, new, value(old).dtype)
        old.replace_all_uses_with(self.reshape(old, new, value(old).shape))
        self.erase([old])

    def erase(self, nodes: Iterable[Node]) -> None:
        """Removes those of ``nodes`` that nothing uses, and then whatever only they used."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not (node._erased or node.users or node.is_impure()):
                pending += node.all_input_nodes
                self.graph.erase_node(node)

"""Finds the rotary embedding before a call of attention in Dynamo's graph, and moves it into the cache's write.

vLLM's own models call an operator, with positions and a table. Those of transformers, Llama among them, spell the
arithmetic out, with each token's cosines and sines. Either must turn the halves of whole heads. With an FP8
cache, the queries are quantized between the two, by an operator or by arithmetic, and the kernel does that too.
It also takes on an RMSNorm of each head before the rotation, as Qwen3 has.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion_passes.integrations.vllm import compat
from mx_kernels.backends.triton.rotary import HEAD_SIZES

_RESHAPES = ("view", "reshape", "contiguous")
_E4M3 = torch.float8_e4m3fn


class Rotation(NamedTuple):
    source: Node
    is_transposed: bool
    """Whether ``source`` is ``[1, heads, tokens, size]``. Otherwise it begins with the tokens."""
    angles: tuple[Node, Node, Node | None]
    """The kernel's ``cos``, ``sin`` and ``positions``."""
    norm: tuple[Node, float] | None = None
    """The gain and the epsilon with which each head of ``source`` is normed first."""


class Queries(NamedTuple):
    rotated: Node
    scale: Node | None = None
    """Given if they are then quantized to e4m3."""
    call: Node | None = None
    """The operator that does so, if there is one."""


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _operands(node: Any, target: Any, *last: Any) -> tuple[Any, ...]:
    """The arguments of a call of ``target`` before ``last``, or nothing if it is any other."""
    if not isinstance(node, Node) or target not in (node.target, str(node.target).removesuffix(".default")):
        return ()
    given = *node.args, *node.kwargs.values()
    return given[: len(given) - len(last)] if given[len(given) - len(last) :] == last else ()


def _by_operator(result: Node, index: int, size: int) -> Rotation | None:
    (call,) = _operands(result, operator.getitem, index) or (None,)
    if not (operands := next(filter(None, (_operands(call, each, True) for each in compat.ROTATIONS)), ())):
        return None
    positions, *sources, head_size, table = operands
    table = (_operands(table, "to") or (table,))[0]
    if head_size != size or len(call.users) > 2 or {positions.op, table.op} != {"placeholder"}:
        return None
    order, rows = _value(positions), _value(table)
    is_plain = (order.dtype, order.stride(), rows.shape[1:], rows.stride()) == (torch.int64, (1,), (size,), (size, 1))
    return Rotation(sources[index], False, (table, table, positions)) if is_plain else None


def _spelt_out(result: Node, size: int) -> Rotation | None:
    """``(x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin).transpose(1, 2)``"""
    try:
        (total,) = _operands(result, "transpose", 1, 2)
        (x, cos), (turned, sin) = (_operands(each, operator.mul) for each in _operands(total, operator.add))
        ((negated, low),) = _operands(turned, torch.cat, -1)
        (high,) = _operands(negated, operator.neg)
        (cos,), (sin,) = (_operands(each, "unsqueeze", 1) for each in (cos, sin))
    except ValueError:
        return None
    halves = (low, slice(None, size // 2)), (high, slice(size // 2, None))
    if any(_operands(each, operator.getitem, (..., part)) != (x,) for each, part in halves):
        return None
    heads = _value(x)

    def has_a_row_a_token(rows: Tensor) -> bool:
        is_plain = (rows.dim(), rows.dtype, rows.storage_offset()) == (3, heads.dtype, 0) and rows.is_contiguous()
        return is_plain and all(
            statically_known_true(a == b) for a, b in zip(rows.shape, heads[:, 0].shape, strict=True)
        )

    is_plain = heads.dim() == 4 and statically_known_true(heads.shape[0] == 1) and heads.shape[3] == size
    return (
        Rotation(x, True, (cos, sin, None))
        if is_plain and all(has_a_row_a_token(_value(each)) for each in (cos, sin))
        else None
    )


def _users(node: Node) -> list[Node]:
    return [each for each in node.users if each.target != "size"]


def _before_reshapes(node: Node) -> Node:
    while node.op == "call_method" and node.target in _RESHAPES and len(node.all_input_nodes[0].users) == 1:
        node = node.all_input_nodes[0]
    return node


def _rotation(heads: Node, index: int, size: int) -> Rotation | None:
    """Of the queries at index 0, or the keys at 1. Nothing else may use the result."""
    heads = _before_reshapes(heads)
    return _by_operator(heads, index, size) or _spelt_out(heads, size)


def _before_norm(rotation: Rotation, size: int) -> Rotation | None:
    """The same rotation from the input of the norm before it, if that has a head for a row and a fixed gain."""
    if rotation.is_transposed or not (operands := _operands(_before_reshapes(rotation.source), compat.RMS_NORM, None)):
        return None
    heads, gain, eps = operands
    (gain,) = _operands(gain, compat.find(compat.PARAMETER_DATA)) or (gain,)
    if not (isinstance(gain, Node) and gain.op == "placeholder" and isinstance(eps, float) and eps >= 0):
        return None
    x, weight = _value(heads), _value(gain)
    is_plain = (x.dim(), x.shape[-1], weight.shape, weight.dtype) == (3, size, (size,), x.dtype)
    has_same_tokens = statically_known_true(x.shape[0] == _value(rotation.source).shape[0])
    return rotation._replace(source=heads, norm=(gain, eps)) if is_plain and has_same_tokens else None


def _quantized_by_operator(query: Node) -> Queries | None:
    """``static_scaled_fp8_quant(empty, x, scale)``, of which ``query`` is a view."""
    for call in _users(filled := query.all_input_nodes[0]) if query.target == "view" else ():
        operands = _operands(call, compat.QUANTIZE_FP8)
        if operands[:1] == (filled,) and filled.target is torch.empty and {*_users(filled)} == {call, query}:
            return Queries(operands[1], operands[2], call)
    return None


def _quantized_by_arithmetic(query: Node) -> Queries | None:
    """``(x.to(float32) * scale.to(float32).reciprocal()).clamp(-448, 448).to(e4m3)``"""
    try:
        (clamped,) = _operands(_before_reshapes(query), "to", _E4M3)
        (product,) = _operands(clamped, "clamp", -448, 448)
        wide, factor = _operands(product, operator.mul)
        (x,), (wide_scale,) = _operands(wide, "to", torch.float32), _operands(factor, "reciprocal")
        (scale,) = _operands(wide_scale, "to", torch.float32)
    except ValueError:
        return None
    return Queries(x, scale) if all(len(_users(each)) == 1 for each in (clamped, product, wide)) else None


def _queries(query: Node) -> Queries | None:
    if _value(query).dtype != _E4M3:
        return Queries(query)
    found = _quantized_by_operator(query) or _quantized_by_arithmetic(query)
    if found is None or found.scale is None or len(_users(found.rotated)) > 1:
        return None
    return found if (_value(found.scale).dtype, _value(found.scale).numel()) == (torch.float32, 1) else None


def _by_token(rotation: Rotation) -> Tensor:
    source = _value(rotation.source)
    return source.transpose(1, 2)[0] if rotation.is_transposed else source


def _has_whole_vectors(x: Tensor, like: Tensor) -> bool:
    """Whether each token has the elements that it has in ``like``, in order, from a multiple of 16 bytes."""
    is_aligned = all(isinstance(each, int) and each % 8 == 0 for each in (x.storage_offset(), x.stride(0)))
    return is_aligned and x.shape[1:].numel() == like.shape[1:].numel() and x[0].is_contiguous()


def _is_dead_after(node: Node, last: Node) -> bool:
    """Whether nothing after ``last`` reads a tensor's memory, in the graph or outside it."""
    storage = _value(node).untyped_storage()

    def shares(each: Node) -> bool:
        values = _value(each) if isinstance(_value(each), tuple | list) else [_value(each)]
        return any(isinstance(x, Tensor) and x.untyped_storage() is storage for x in values)

    aliases, waiting = set(), [node]
    while waiting:
        aliases.add(alias := waiting.pop())
        waiting += [each for each in (*alias.users, *alias.all_input_nodes) if each not in aliases and shares(each)]
    return not any(each.op == "placeholder" or any(user > last for user in each.users) for each in aliases)


def _call(method: str, x: Node, *arguments: int) -> Node:
    node = x.graph.call_method(method, (x, *arguments))
    node.meta["example_value"] = getattr(_value(x), method)(*arguments)
    return node


def _unrotated(rotation: Rotation, shape: torch.Size) -> Node:
    source = _call("transpose", rotation.source, 1, 2) if rotation.is_transposed else rotation.source
    return _call("view", source, -1, *shape[1:])


def _empty_e4m3(like: Node) -> Node:
    form: dict[str, Any] = {"dtype": _E4M3, "memory_format": torch.contiguous_format}
    node = like.graph.call_function(torch.empty_like, (like,), form)
    node.meta["example_value"] = torch.empty_like(_value(like), **form)
    return node


def _erase(node: Node) -> None:
    """With all that only it used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if not each.users and not each._erased and each.op != "placeholder":
            _erase(each)


def _can_turn(first: Rotation, second: Rotation, attend: Node) -> bool:
    """Whether the kernel can rotate these queries and keys in place."""
    query, key, value = map(_value, _operands(attend, compat.ATTEND)[:3])
    tensors, dtype = (_by_token(first), _by_token(second), value), key.dtype
    return (
        dtype in (torch.bfloat16, torch.float16)
        and all(each.dtype == dtype for each in tensors)
        and query.shape[-1] in HEAD_SIZES
        and _value(first.angles[0]).dtype in (dtype, torch.float32)
        and all(map(_has_whole_vectors, tensors, (query, key, key)))
        and len({(id(each.untyped_storage()), each.storage_offset()) for each in tensors}) == len(tensors)
        and all(_is_dead_after(each.source, attend) for each in (first, second))
    )


def _with_norms(
    first: Rotation, second: Rotation, attend: Node, size: int
) -> tuple[Rotation, Rotation, dict[str, Any]]:
    """The rotations from before their norms and the operator's arguments for those, or else the rotations as given."""
    query, key = (_before_norm(each, size) for each in (first, second))
    if query and key and query.norm and key.norm and query.norm[1] == key.norm[1] and _can_turn(query, key, attend):
        return query, key, {"query_gain": query.norm[0], "key_gain": key.norm[0], "eps": query.norm[1]}
    return first, second, {}


def _fuse(attend: Node, fused: Any) -> bool:
    query, key, value, _, name = _operands(attend, compat.ATTEND)[:5]
    write: Any = attend.kwargs.get("kv_cache_dummy_dep")
    if _operands(write, compat.WRITE_CACHE) != (key, value, name) or {*query.users, *key.users} != {write, attend}:
        return False
    if (queries := _queries(query)) is None:
        return False
    size = _value(query).shape[-1]
    first, second = _rotation(queries.rotated, 0, size), _rotation(key, 1, size)
    if first is None or second is None or first.angles != second.angles:
        return False
    first, second, norms = _with_norms(first, second, attend, size)
    if not _can_turn(first, second, attend):
        return False
    graph = attend.graph
    with graph.inserting_before(write):
        heads = _unrotated(first, _value(query).shape), _unrotated(second, _value(key).shape)
        fp8 = (_empty_e4m3(heads[0]), queries.scale) if queries.scale else ()
        graph.call_function(fused, (*heads, value, *first.angles, name, *fp8), norms).meta["example_value"] = None
    attend.args = (fp8 or heads)[0], heads[1], *attend.args[2:]
    attend.update_kwarg("kv_cache_dummy_dep", None)
    for each in filter(None, (write, queries.call, query)):
        _erase(each)
    return True


def attention_calls(graph: Graph) -> list[Node]:
    return [each for each in graph.nodes if _operands(each, compat.ATTEND)]


def rewrite(graph: Graph, fused: Any) -> int:
    """Returns how many calls of the operator ``fused`` it made."""
    return sum(_fuse(node, fused) for node in attention_calls(graph))

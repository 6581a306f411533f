"""Carries the fusion through lowered GEMMs: an activation into the one before it, a quantization into the one after.

A chain becomes one operator if some M gains by it. That operator then chooses its kernels by each call's M.
"""

import dataclasses
import operator
from typing import Any

from torch.fx import Node

from fusion_passes import lowering
from fusion_passes.graph import Editor, arguments, aten, is_contiguous, look_through, same, source, value
from fusion_passes.lowering import Target
from fusion_passes.report import Gemm
from mx_kernels import ops
from mx_kernels.backends import Fused
from mx_kernels.ops.chains import may_round
from mx_kernels.plan import dispatch
from mx_kernels.spec.experts import Gating

_CUTS = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)


def _spans(gemm: Node, target: Target, **step: Any) -> tuple[range, ...]:
    """The ranges of M in which a GEMM takes on a step."""
    if (chosen := lowering.buckets_of(gemm, target)) is None:
        return ()
    problem, options = Fused(**vars(chosen[0]), **step), target.options_for(arguments(gemm)["options"])
    return tuple(dispatch.fusing(problem, chosen[1], options).values())


def _rounding_spans(producer: Node, gemm: Node, target: Target) -> tuple[range, ...]:
    given = arguments(producer)
    return _spans(gemm, target, rounding=given["rounding"]) if may_round(given["format"], given["layout"]) else ()


def _producer(gemm: Node, editor: Editor, kind: Any) -> Node | None:
    """The operator of a kind that feeds this GEMM alone, from values of the dtype that the GEMM writes."""
    picked, _ = look_through(arguments(gemm)["payload"])
    if picked.target is not operator.getitem or (producer := source(picked)).target is not kind:
        return None
    fits = lowering.sole_gemms(producer) == [gemm] and value(source(producer)).dtype == value(gemm).dtype
    return producer if fits and editor.writes_before[producer] == editor.writes_before[gemm] else None


def _half_of(node: Node, index: int) -> list[Node]:
    """The way up from a node to the GEMM of whose every row it is the first or second half. Empty if there is none."""
    half, after = look_through(node)
    if (cut := source(half) if half.target is operator.getitem else half).target not in _CUTS:
        return []
    gemm, before = look_through(whole := source(cut))
    if gemm.target is not ops.gemm or not is_contiguous(whole):
        return []
    n, part, width = value(gemm).shape[-1], value(half), value(node).shape[-1]
    found = value(whole).shape[-1], 2 * width, part.shape[-1], part.stride(-1), part.storage_offset()
    return [*after, half, cut, *before, gemm] if same(found, (n, n, width, 1, index * width)) else []


def _gate_up(activation: Node) -> Node | None:
    """The GEMM whose halves are an activation's gate and up, and have no other use."""
    given = arguments(activation)
    gate, up = _half_of(given["gate"], 0), _half_of(given["up"], 1)
    if not (gate and up and gate[-1] is up[-1]):
        return None
    inside = {*gate, *up, activation}
    users = (user for node in (*gate, *up) for user in node.users)
    return gate[-1] if all(user in inside or user.target is aten.sym_size.int for user in users) else None


def _weights(given: dict[str, Any]) -> tuple[Any, ...]:
    return given["weight"], given["weight_scales"], given["bias"]


def _last_settings(producer: Node, gemm: Node) -> tuple[str, ...]:
    written, given = arguments(producer), arguments(gemm)
    own = (given[name] for name in ("weight_format", "weight_layout", "backend", "options"))
    return written["format"], written["rounding"], written["layout"], *own


def _join_mlp(editor: Editor, down: Node, gemms: dict[Node, Gemm], target: Target) -> None:
    if not (activation := _producer(down, editor, ops.act_mul_and_quant)) or not (gate_up := _gate_up(activation)):
        return
    first, given, second = arguments(gate_up), arguments(activation), arguments(down)
    if first["options"] != second["options"] or editor.writes_before[gate_up] != editor.writes_before[down]:
        return
    gating = Gating(*(given[name] for name in Gating._fields[:4]))
    if not (gates := _spans(gate_up, target, gating=gating)):
        return
    rounds = dispatch.overlaps(_rounding_spans(activation, down, target), gates)
    gemms[gate_up] = dataclasses.replace(gemms[gate_up], gates=gates)
    gemms[down] = dataclasses.replace(gemms[down], quantizes=rounds)
    tensors = first["payload"], first["scales"], *_weights(first), *_weights(second)
    own = (first[name] for name in ("layout", "weight_format", "weight_layout", "out_dtype", "backend"))
    settings = *own, *gating[:4], *_last_settings(activation, down)
    editor.replace(down, editor.call(down, ops.gated_mlp, *tensors, *settings))


def _join_linear(editor: Editor, gemm: Node, gemms: dict[Node, Gemm], target: Target) -> None:
    if (quantize := _producer(gemm, editor, ops.quantize)) and (spans := _rounding_spans(quantize, gemm, target)):
        gemms[gemm] = dataclasses.replace(gemms[gemm], quantizes=spans)
        given = source(quantize), *_weights(arguments(gemm)), *_last_settings(quantize, gemm)
        editor.replace(gemm, editor.call(gemm, ops.linear, *given))


def join(editor: Editor, gemms: dict[Node, Gemm], target: Target) -> None:
    """Rewrites the chains among ``gemms``, and notes there what each GEMM takes on."""
    for rewrite in (_join_mlp, _join_linear):
        for node in list(gemms):
            if node.target is ops.gemm and not node._erased:
                rewrite(editor, node, gemms, target)

"""Fixes each GEMM's settings and, where M allows, its backend; and has producers write the layout that it reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fusion_passes.graph import Editor, arguments, look_through, readers, results, same, value
from fusion_passes.report import Gemm
from fusion_passes.sites import part_for
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats

FUSED_OPERATORS = (ops.act_mul_and_quant, ops.rms_norm_and_quant, ops.add_rms_norm_and_quant)
QUANTIZERS = (ops.quantize, *FUSED_OPERATORS)


@dataclass(frozen=True)
class Target:
    """What a lowering needs to know. The fields are the methods of the same names in ``FusionPass``."""

    arch: Callable[[Any], str]
    options_for: Callable[[str], Options]
    m_range: Callable[[Any], tuple[int, float]]
    buckets: Callable[[Problem, Options], dispatch.Buckets]


Lowering = Callable[[Editor, Node, Target], Gemm | None]
"""Lowers a node if it is a GEMM that this function knows."""


def traced_range(m: Any) -> tuple[int, float]:
    """The least and greatest value of a row count."""
    if is_concrete_int(m):
        return int(m), int(m)
    # Tracing assumes that a symbol is 2 or more, but a caller that drops the guards passes 1 too.
    traced = {symbol: m.node.shape_env.bound_sympy(symbol) for symbol in m.node.expr.free_symbols}
    ranges = {
        symbol: ValueRanges(1, each.upper) if each.is_int and each.lower == 2 else each
        for symbol, each in traced.items()
    }
    bounds = bound_sympy(m.node.expr, ranges)
    return int(max(1, bounds.lower)), float(bounds.upper)


def buckets_of(gemm: Node, target: Target) -> tuple[Problem, dispatch.Buckets] | None:
    """None if N or K is symbolic."""
    given, out = arguments(gemm), value(gemm)
    payload, weight = value(given["payload"]), (given["weight_format"], given["weight_layout"])
    if not (is_concrete_int(out.shape[-1]) and is_concrete_int(payload.shape[-1])):
        return None
    arch = target.arch(out.device)
    problem = dispatch.problem_of(arch, payload, *weight, out.shape[-1], out.dtype)
    return problem, target.buckets(problem, target.options_for(given["options"]))


def sole_gemms(producer: Node) -> list[Node]:
    """The GEMMs that read a producer's payload and scales, as a pair and row for row; none if anything else does."""
    uses = [use for index in (0, 1) for node in results(producer, index) for use in readers(node)]
    for user, _ in uses:
        if user.target is not ops.gemm:
            return []
        given = arguments(user)
        origins = {name: look_through(each)[0] for name, each in given.items() if isinstance(each, Node)}
        picked = {name: each.args[1] for name, each in origins.items() if producer in each.all_input_nodes}
        if picked != {"payload": 0, "scales": 1} or given["layout"] != arguments(producer)["layout"]:
            return []
        if not same(value(given["payload"]).shape[-1], value(producer)[0].shape[-1]):
            return []
    return list(dict.fromkeys(user for user, _ in uses))


def write_wanted_layout(editor: Editor, producer: Node, target: Target) -> None:
    """Spares the GEMMs a conversion on every call, where only they can see the layout and they agree on it."""
    given, gemms = arguments(producer), sole_gemms(producer)
    chosen = [each for gemm in gemms if (each := buckets_of(gemm, target))]
    wanted = {buckets.wanted(problem.weight_layout) for problem, buckets in chosen}
    if len(chosen) != len(gemms) or len(wanted) != 1 or (layout := wanted.pop()) in (None, given["layout"]):
        return
    own = [arguments(gemm)["weight_scales"] for gemm in gemms]
    targets = list(dict.fromkeys(own)) if layout == formats.FOLDED else []
    if len(targets) > formats.MOST_TARGETS or not all(editor.make_available(each, producer) for each in targets):
        return
    new = editor.call(producer, producer.target, *(given | {"layout": layout, "targets": targets}).values())
    fused = editor.unpack(producer, new)
    for old in results(producer, 2):
        editor.replace(old, fused[2])
    for gemm, target_of_gemm, (problem, _) in zip(gemms, own, chosen, strict=True):
        stale, leading = gemm.all_input_nodes, value(gemm).shape[:-1]
        payload, scales = part_for(editor, gemm, fused, targets, target_of_gemm)
        editor.update(
            gemm,
            payload=editor.reshape(gemm, payload, (*leading, value(payload).shape[-1])),
            scales=editor.reshape(gemm, scales, formats.scale_shape(layout, leading, problem.k)),
            layout=layout,
        )
        editor.erase(stale)
    editor.erase(fused)


def lower_gemm(editor: Editor, node: Node, target: Target) -> Gemm | None:
    if node.target is not ops.gemm:
        return None
    editor.update(node, options=target.options_for(arguments(node)["options"]).to_json())
    if (chosen := buckets_of(node, target)) is None:
        return None
    problem, buckets = chosen
    backend = buckets.over(*target.m_range(math.prod(value(node).shape[:-1])))
    editor.update(node, backend=backend)
    return Gemm(problem.n, problem.k, buckets, backend)

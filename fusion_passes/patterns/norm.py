"""RMSNorm over the last axis, and the residual add before it."""

import functools

import torch
from torch._inductor.pattern_matcher import KeywordArg, PatternExpr
from torch.fx import Node

from fusion_passes.graph import aten, is_float_cast, same, value
from fusion_passes.patterns.expressions import Call, Either, Operand, Product, Scalar, Sum, match
from fusion_passes.sites import Miss, Produced, normed

_x = functools.partial(Operand, KeywordArg("x"))


def _inverse_rms() -> PatternExpr:
    square = Either(Call(aten.pow.Tensor_Scalar, _x(), 2), Product(_x(), _x()))
    return Call(aten.rsqrt.default, Sum(Call(aten.mean.dim, square, [Scalar("axis")], True), Scalar("eps")))


_NORM = Product(_inverse_rms(), _x(), Operand(KeywordArg("weight")))
_UNWEIGHTED = Product(_inverse_rms(), _x())
_ADD = Sum(_x(), Operand(KeywordArg("residual")))


def rms_norm(node: Node, dtype: torch.dtype) -> Produced | Miss | None:
    """A weight that is itself computed, such as Gemma's ``1 + w``, stays in the graph and feeds the operator."""
    if not (found := match(_NORM, node, dtype)):
        return Miss("norm", "the norm has no weight") if match(_UNWEIGHTED, node, dtype) else None
    x, weight, eps = (found.kwargs[name] for name in ("x", "weight", "eps"))
    if found.kwargs["axis"] not in (-1, value(x).dim() - 1):
        return Miss("norm", "the norm is not over the last axis")
    add = match(_ADD, x, dtype)
    if add and add.nodes == [x]:
        terms = add.kwargs["x"], add.kwargs["residual"]
        rounded = [user for user in x.users if is_float_cast(user) and value(user).dtype == dtype]
        totals = [x] if value(x).dtype == dtype else rounded[:1]  # Two results must not become one tensor.
        if all(value(term).dtype == dtype and same(value(term).shape, value(x).shape) for term in terms):
            return normed(found.nodes, terms[0], weight, eps, terms[1], totals)
    return normed(found.nodes, x, weight, eps)

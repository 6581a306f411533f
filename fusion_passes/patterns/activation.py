"""Gated activations: ``act(gate) * up``, with SiLU or GELU, and the clamps and offset that some models add."""

import functools
import math

import torch
from torch._inductor.pattern_matcher import KeywordArg, PatternExpr
from torch.fx import Node

from fusion_passes.graph import aten
from fusion_passes.patterns.expressions import Call, Constant, Either, Operand, Product, Scalar, Sum, match
from fusion_passes.sites import Produced, gated

_gate = functools.partial(Operand, KeywordArg("gate"))
_up = functools.partial(Operand, KeywordArg("up"))


def _silu() -> PatternExpr:
    denominator = Sum(Call(aten.exp.default, Call(aten.neg.default, _gate())), Constant(1))
    sigmoid = Call(aten.sigmoid.default, Either(Product(_gate(), Scalar("alpha")), _gate()))
    return Either(
        Product(Either(Call(aten.div.Tensor, _gate(), denominator), Call(aten.silu.default, _gate())), _up()),
        Product(Call(aten.sigmoid.default, _gate()), _gate(), _up()),
        Product(sigmoid, _gate(), _up()),
    )


def _gelu(curve: PatternExpr) -> PatternExpr:
    return Product(Sum(curve, Constant(1)), Constant(0.5), _gate(), _up())


def _erf() -> PatternExpr:
    scaled = Either(Product(_gate(), Constant(math.sqrt(0.5))), Call(aten.div.Tensor, _gate(), Constant(math.sqrt(2))))
    return Call(aten.erf.default, scaled)


def _tanh() -> PatternExpr:
    cubic = Either(
        Product(Call(aten.pow.Tensor_Scalar, _gate(), 3), Constant(0.044715)),
        Product(Constant(0.044715), _gate(), _gate(), _gate()),
    )
    return Call(aten.tanh.default, Product(Sum(cubic, _gate()), Constant(math.sqrt(2 / math.pi))))


_ACTIVATIONS = {"silu": _silu(), "gelu": _gelu(_erf()), "gelu_tanh": _gelu(_tanh())}
_OFFSET = Sum(_up(), Scalar("beta"))
_CLAMPED_GATE = Call(aten.clamp_max.default, _gate(), Scalar("limit"))
_CLAMPED_UP = Call(aten.clamp_max.default, Call(aten.clamp_min.default, _up(), Scalar("low")), Scalar("high"))


def gated_activation(node: Node, dtype: torch.dtype) -> Produced | None:
    """A clamp or an offset that the operator cannot express stays in the graph, and feeds the operator."""
    for activation, pattern in _ACTIVATIONS.items():
        if not (found := match(pattern, node, dtype)):
            continue
        nodes, given = found.nodes, found.kwargs
        if offset := match(_OFFSET, given["up"], dtype):
            nodes, given = nodes + offset.nodes, given | offset.kwargs
        gate, up = match(_CLAMPED_GATE, given["gate"], dtype), match(_CLAMPED_UP, given["up"], dtype)
        if gate and up and 0 < gate.kwargs["limit"] == up.kwargs["high"] == -up.kwargs["low"]:
            nodes, given = nodes + gate.nodes + up.nodes, given | gate.kwargs | {"up": up.kwargs["up"]}
        return gated(nodes, activation=activation, **given)
    return None

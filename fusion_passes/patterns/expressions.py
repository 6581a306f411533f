"""Arithmetic for Inductor's pattern matcher that ignores casts and operand order, and checks every scalar.

The casts that a match passes are among its nodes, so the pass can refuse one that narrows the values.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import (
    MULTIPLE,
    CallFunction,
    FailedMatch,
    KeywordArg,
    Match,
    MatchContext,
    PatternExpr,
)
from torch.fx import Node

from fusion_passes.graph import aten, is_float_cast, is_reshape, is_tensor, look_through, same, source, value

_NO = FailedMatch("no match")
_MUL = (aten.mul.Tensor, aten.mul.Scalar)
_ADD = (aten.add.Tensor, aten.add.Scalar)


class _Context(MatchContext):
    dtype: torch.dtype


def match(pattern: PatternExpr, node: Node, dtype: torch.dtype) -> Match | None:
    """Matches the computation that ends at ``node``, looking for operands of ``dtype``."""
    context = _Context([pattern], graph=node.graph)
    context.dtype = dtype
    return context.match(pattern, node) or None  # type: ignore[return-value]


def _keeps_values(node: Node) -> bool:
    return is_float_cast(node) or (is_reshape(node) and same(value(node).shape, value(source(node)).shape))


def _first(ctx: Any, pattern: PatternExpr, attempts: Iterable[Sequence[tuple[PatternExpr, Any]]]) -> Any:
    """The first attempt in which each pattern matches its node. A failed attempt leaves no bindings behind."""
    for attempt in attempts:
        bound, found = dict(ctx.pattern_to_node), Match(ctx, pattern)
        for part, node in attempt:
            if not (each := ctx.match(part, node)):
                break
            found.extend(each)
        else:
            return found
        ctx.pattern_to_node = bound
    return _NO


class Either(PatternExpr):
    def __init__(self, *choices: PatternExpr) -> None:
        self.choices = choices

    def _match(self, node: Any, ctx: Any) -> Any:
        return _first(ctx, self, ([(choice, node)] for choice in self.choices))


class Call(CallFunction):
    """An operator call with no keyword arguments, which ``CallFunction`` would ignore, such as add's ``alpha``."""

    def __init__(self, targets: Any, *args: Any) -> None:
        super().__init__(targets, *args, _users=MULTIPLE)

    def _match(self, node: Any, ctx: Any) -> Any:
        if not is_tensor(node):
            return _NO
        node, passed = look_through(node, _keeps_values)
        found = _NO if node.kwargs else super()._match(node, ctx)
        if isinstance(found, Match):
            found.nodes += passed
        return found


class Product(PatternExpr):
    """Factors in any order and grouping. The first is matched first, so it should be the most telling."""

    targets = _MUL

    def __init__(self, *terms: PatternExpr) -> None:
        self.terms = terms

    def _group(self, terms: Sequence[PatternExpr]) -> PatternExpr:
        return terms[0] if len(terms) == 1 else type(self)(*terms)

    def _match(self, node: Any, ctx: Any) -> Any:
        if not is_tensor(node):
            return _NO
        node, passed = look_through(node, _keeps_values)
        if node.target not in self.targets or node.kwargs or len(node.args) != 2:
            return _NO
        head, *rest = self.terms
        attempts = (
            [(self._group([head, *beside]), left), (self._group([each for each in rest if each not in beside]), right)]
            for count in range(len(rest))
            for beside in itertools.combinations(rest, count)
            for left, right in (node.args, node.args[::-1])
        )
        if found := _first(ctx, self, attempts):
            found.nodes += [node, *passed]
        return found


class Sum(Product):
    targets = _ADD


class Operand(PatternExpr):
    """A tensor, taken from before any cast that widens it. Operands made from one ``KeywordArg`` are one tensor."""

    def __init__(self, argument: KeywordArg) -> None:
        self.argument = argument

    def _match(self, node: Any, ctx: Any) -> Any:
        def widens(node: Node) -> bool:
            return is_float_cast(node) and value(node).dtype == torch.float32 != ctx.dtype

        return ctx.match(self.argument, look_through(node, widens)[0]) if is_tensor(node) else _NO


class Scalar(KeywordArg):
    """Captures a finite Python number."""

    def _match(self, node: Any, ctx: Any) -> Any:
        return super()._match(float(node), ctx) if isinstance(node, int | float) and math.isfinite(node) else _NO


class Constant(PatternExpr):
    """A given number, to the digits with which people write it."""

    def __init__(self, number: float) -> None:
        self.number = number

    def _match(self, node: Any, ctx: Any) -> Any:
        close = isinstance(node, int | float) and math.isclose(node, self.number, rel_tol=1e-6)
        return Match(ctx, self) if close else _NO

"""What the steps of a layer on a GPU pass to each other.

A *pair* is a token with one of its top-k slots. Pairs are sorted by expert, in a fixed order, into *rows*; those with
no local expert get none. Each expert's rows are cut into tiles, which an int32 table lists on the device: first
``(tiles, rows, 0, 0)``, then ``(expert, first row, rows, the expert's tiles)`` for each tile. The two zeros are
counters from which gate_up and down may draw their tiles, and which they leave at zero.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mx_kernels.backends import Problem
from mx_kernels.spec.experts import Gating


@dataclass(frozen=True)
class Layer:
    """Everything about a call but its number of tokens."""

    problem: Problem
    experts: int
    mapped: int
    """The length of the expert map, or 0."""
    top_k: int
    scale_counts: tuple[int, int]
    """How many scales an expert's gate_up and down have along N."""
    per_tensor_activations: bool
    weight_on_input: bool
    gating: Gating
    routing_dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]
    """Those of the ids, the router weights and the expert map."""

    @property
    def format(self) -> str:
        return self.problem.weights.removesuffix("-experts")

    @property
    def hidden(self) -> int:
        return self.problem.k

    @property
    def intermediate(self) -> int:
        return self.problem.n // 2

    def shape(self, down: bool) -> tuple[int, int]:
        """The N and K of one of the two GEMMs."""
        return (self.hidden, self.intermediate) if down else (2 * self.intermediate, self.hidden)


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None


class Groups(NamedTuple):
    table: Tensor
    """Its length allows for the most tiles that any routing could need."""
    pairs: Tensor
    """Each row's pair."""
    factors: Tensor
    """The float32 number by which each row's result is multiplied."""


@dataclass(slots=True)
class GroupedOperands:
    """One grouped GEMM. Gate_up keeps the rows' order; down applies the factors, and writes in the pairs' order."""

    down: bool
    payload: Tensor
    scales: Tensor
    weight: Tensor
    weight_scales: Tensor
    groups: Groups
    out: Tensor

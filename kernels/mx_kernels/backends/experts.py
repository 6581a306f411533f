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
from mx_kernels.spec.formats import FOLDED, ceil_div


@dataclass(frozen=True, kw_only=True)
class Layer(Problem):
    """Everything about a call but its number of tokens. N and K are gate_up's, and M is the mean tokens an expert."""

    experts: int
    mapped: int
    """The length of the expert map, or 0."""
    top_k: int
    weight_on_input: bool
    gating: Gating
    routing_dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]
    """Those of the ids, the router weights and the expert map."""
    adapted: bool = False
    """Whether each call comes with ``Adapters``. They need the rows between the GEMMs, which must then stay apart."""
    interleaved_adapters: bool = False

    @property
    def format(self) -> str:
        return self.weights.removesuffix("-experts")

    @property
    def hidden(self) -> int:
        return self.k

    @property
    def intermediate(self) -> int:
        return self.n // (1 + self.gating.gated)

    @property
    def has_shifts(self) -> bool:
        return self.weight_layout == FOLDED and self.activations != "fp8"

    def shape(self, down: bool) -> tuple[int, int]:
        """The N and K of one of the two GEMMs."""
        return (self.hidden, self.intermediate) if down else (self.n, self.k)

    def tokens_per_expert(self, tokens: int) -> int:
        """The mean, rounded up. The real counts are known only on the device."""
        return ceil_div(tokens * self.top_k, self.mapped or self.experts)


Matrix = tuple[Tensor, Tensor, Tensor | None]
"""The experts' gate_up or down, its scales and its float32 bias. Each expert's part of each is contiguous."""


class Call(NamedTuple):
    """One call on the current device, with a token or more. Every tensor is contiguous, and x and out are aligned."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None
    gate_up: Matrix
    down: Matrix
    activation_scales: Tensor | None
    out: Tensor


class Scratch(NamedTuple):
    """The addresses of a call's temporaries, which share one allocation."""

    table: int
    """Its length allows for the most tiles that any routing could need."""
    pairs: int
    """Each row's pair."""
    factors: int
    """The float32 number by which each row's result is multiplied."""
    shifted: int
    """Each row's expert if its down has shifts, and otherwise -1."""
    rows: int
    """Each pair's row, from the sort."""
    counts: int
    """Each expert's number of rows, from the sort."""
    scales: int
    payload: int
    """The quantized rows that the next GEMM reads."""
    results: int
    """Gate_up's result in the rows' order, and then down's in the pairs' order."""


def most_tiles(pairs: int, experts: int, tokens: int) -> int:
    """Each expert that has rows leaves at most one tile partly filled."""
    return (pairs + min(pairs, experts) * (tokens - 1)) // tokens

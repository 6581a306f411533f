"""Finds which of our gates a transformers experts module computes, by trying each on it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating, activate

_TOLERANCE = 2e-6


def _candidates(experts: Any) -> Iterator[Gating]:
    """Families name their constants differently, so every number that the module or its activation holds is tried."""
    if not experts.has_gate:
        yield Gating("relu2")
        return
    held = (each for module in experts.modules() for each in vars(module).values())
    numbers = list(dict.fromkeys(float(each) for each in held if type(each) in (int, float) and 0 < each < math.inf))
    for limit in (None, *numbers):
        yield from (Gating(activation, limit) for activation in formats.ACTIVATIONS)
    for limit, alpha, beta in itertools.product((None, *numbers), (1.0, *numbers), (1.0, 0.0)):
        yield Gating("silu", limit, alpha, beta)
    yield from (Gating("situ", situ=sizes) for sizes in itertools.product(numbers, (None, *numbers)))


@torch.no_grad()
def gating_of(experts: Any) -> Gating | None:
    """None if the module's gate is none of ours, or has weights."""
    if any(True for child in experts.children() for _ in (*child.parameters(), *child.buffers())):
        return None
    sizes = torch.cat([torch.linspace(0, 8, 33, device="cpu"), torch.logspace(-6, 6, 25, device="cpu")]).float()
    gate, up = torch.cartesian_prod(torch.cat([sizes, -sizes]), torch.cat([sizes, -sizes])[::5]).T
    if experts.has_gate:
        rows = torch.cat([gate, up])[None]
        theirs = experts._apply_gate(
            rows.clone() if experts.is_concatenated else torch.stack([gate, up], 1).view(1, -1)
        )
    else:
        rows = gate[None].contiguous()
        theirs = experts.act_fn(rows.clone())
    allowed = _TOLERANCE * (theirs.abs() + gate.abs().clamp(max=8) * (1 + up.abs()))
    return next(
        (each for each in _candidates(experts) if ((activate(rows, each) - theirs).abs() <= allowed).all()), None
    )

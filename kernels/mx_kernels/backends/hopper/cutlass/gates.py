"""How the kernel is told an activation: ``csrc/gates.cuh`` has a type for each."""

import math

from mx_kernels.spec.experts import Gating

_ACTIVATIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh"}


def values(gating: Gating | None) -> str:
    """The template argument of an Output."""
    if gating is None:
        return "Plain"
    if gating.activation == "situ":
        return "Gated<Situ>"
    form = "Product" if gating.limit is None and gating.beta == 0 else "Clamped"
    return f"Gated<{form}<{_ACTIVATIONS[gating.activation]}>>"


def arguments(gating: Gating | None) -> tuple[float, float, float]:
    """The kernel's ``limit``, ``slope`` and ``beta``."""
    if gating is None:
        return 0.0, 0.0, 0.0
    if gating.activation == "situ":
        return gating.situ[0], 0.0, gating.situ[1] or 0.0
    return gating.limit or math.inf, -gating.alpha * math.log2(math.e), gating.beta

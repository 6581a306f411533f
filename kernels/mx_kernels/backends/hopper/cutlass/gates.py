"""How the kernel is told an activation: ``csrc/gates.cuh`` has a type for each."""

import math

from mx_kernels.spec.experts import Gating

ACTIVATIONS = {"silu": "Silu", "gelu_tanh": "GeluTanh"}
"""Those that an epilogue applies. SiTU and the exact gelu take so much arithmetic that it loses there."""


def values(gating: Gating | None) -> str:
    """The template argument of an Output."""
    if gating is None:
        return "Plain"
    form = "Product" if gating.limit is None and gating.beta == 0 else "Clamped"
    return f"Gated<{form}<{ACTIVATIONS[gating.activation]}>>"


def arguments(gating: Gating | None) -> tuple[float, float, float]:
    """The kernel's ``limit``, ``slope`` and ``beta``."""
    if gating is None:
        return 0.0, 0.0, 0.0
    return gating.limit or math.inf, -gating.alpha * math.log2(math.e), gating.beta

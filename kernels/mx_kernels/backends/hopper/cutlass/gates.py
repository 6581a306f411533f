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


def arguments(gating: Gating | None) -> dict[str, float]:
    if gating is None:
        return {}
    return {"limit": gating.limit or math.inf, "slope": -gating.alpha * math.log2(math.e), "beta": gating.beta}

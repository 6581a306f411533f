"""The kernels that the peers run between their two GEMMs."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.experts.layers import Shape
from mx_kernels.spec.experts import SILU, Gating

CLAMPED = Gating(limit=10.0)
OAI = Gating(limit=7.0, alpha=1.702, beta=1.0)
SITU = Gating("situ")


def of_humming(shape: Shape) -> dict[str, str]:
    """Humming's input kernel compiles an expression of the gate ``a`` and up ``b``. vLLM gives it fast arithmetic."""
    activation, limit, alpha, beta, (gate_size, up_size) = shape.gating
    if activation not in ("silu", "situ"):
        raise NotImplementedError(f"the peers are not timed with {activation}")
    gate, up = "g", f"(u + {float(beta)}f)" if beta else "u"
    if activation == "situ":
        gate = f"{float(gate_size)}f * tanhf(g / {float(gate_size)}f)"
        up = "u" if up_size is None else f"{float(up_size)}f * tanhf(u / {float(up_size)}f)"
    clamp = "" if limit is None else "g = fminf(g, {0}f); u = fminf(fmaxf(u, -{0}f), {0}f);".format(float(limit))
    power = f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(g * {-1.442695041 * alpha}f));'
    body = f"float e; {clamp} {power} return __fdividef({gate}, 1.f + e) * {up};"
    kind = "binary_interleaved" if shape.interleaved else "binary_split"
    return {"activation_type": kind, "activation_impl": f"[](float g, float u) {{ {body} }}(a, b)"}


def of_vllm(shape: Shape) -> Callable[[Tensor, Tensor], object]:
    """Takes the output, then the first GEMM's result. Where this vLLM has no kernel for a gate, Humming's stands in."""
    gating, kernels = shape.gating, torch.ops._C
    if shape.interleaved:
        if gating == OAI:
            return kernels.swigluoai_and_mul
    elif gating == SILU:
        return kernels.silu_and_mul
    elif gating.activation == "silu" and gating.limit is not None:
        return lambda out, rows: kernels.silu_and_mul_with_clamp(out, rows, *gating[1:4])
    elif gating == SITU and hasattr(kernels, "situ_and_mul"):
        return lambda out, rows: kernels.situ_and_mul(out, rows, *gating.situ)
    from humming.ops import process_input

    expression = of_humming(shape)
    return lambda out, rows: process_input(rows, outputs=out, **expression)

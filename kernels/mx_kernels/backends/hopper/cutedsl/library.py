"""Builds and loads the kernels of ``device``, and says how they are told a gate."""

import functools
import importlib.metadata
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from mx_kernels.backends.hopper import layout
from mx_kernels.build import jit
from mx_kernels.spec.experts import ACTIVATIONS, Gating

_FOLDER = Path(__file__).parent
_SOURCES = tuple(sorted(_FOLDER.glob("device/*.py")))
_SCRIPT = "import sys; sys.path.insert(0, sys.argv[1]); from device.build import main; main(*sys.argv[2:])"


def build(name: str, weights: str, dtype: torch.dtype, **more: int) -> jit.Build:
    half, weights = dtype == torch.float16, layout.kernel_format(weights)
    variant = json.dumps({"weights": weights, "half": half, **more})
    versions = map(importlib.metadata.version, ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return jit.Build(
        name=f"cutedsl-{weights}-{name}-{'fp16' if half else 'bf16'}",
        suffix=".o",
        command=(sys.executable, "-P", "-c", _SCRIPT, str(_FOLDER), variant),
        sources=_SOURCES,
        key=(variant, layout.for_cutedsl(), *versions),
        environment=(("CUTE_DSL_ARCH", "sm_90a"), ("MX_LAYOUT", layout.for_cutedsl())),
    )


@functools.cache
def load(path: Path) -> Callable[..., None]:
    import cutlass.cute

    return cutlass.cute.runtime.load_module(str(path), enable_tvm_ffi=True)["launch"]


def gate_arguments(gating: Gating) -> tuple[int, float, float, float]:
    """The fields of ``device.gates.Gate``. Adding -0.0 changes no number, not even a zero's sign."""
    limit, slope = gating.limit or math.inf, -gating.alpha * math.log2(math.e)
    return ACTIVATIONS.index(gating.activation), float(limit), slope, float(gating.beta) or -0.0

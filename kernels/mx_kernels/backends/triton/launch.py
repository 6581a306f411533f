"""Compiles kernels from explicit signatures and launches them.

Triton's own launcher specialises on the values of arguments, M among them, and would compile during graph capture.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from mx_kernels import machine

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.uint8: "u8"}

Launch = Callable[..., None]
"""Takes the grid as three numbers, then the kernel's run-time arguments."""


@dataclass(frozen=True)
class Variant:
    """A kernel with all that its code depends on.

    ``signature`` has the types of the run-time arguments, which come first; ":16" promises a multiple of 16.
    ``constants`` has the rest but ``SM``, which comes last: the NVIDIA compute capability, or 0 on other hardware.
    """

    kernel: Any
    signature: tuple[str, ...]
    constants: tuple[object, ...]
    warps: int
    stages: int = 1
    dependent_launch: bool = False


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0


def compile_variant(variant: Variant, arch: str) -> CompiledKernel:
    """Needs no GPU."""
    sm, names = capability(arch), variant.kernel.arg_names
    constants = dict(zip(names[len(variant.signature) :], (*variant.constants, sm), strict=True))
    types = [each.removesuffix(":16") for each in variant.signature] + ["constexpr"] * len(constants)
    aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(variant.signature) if each.endswith(":16")}
    options = {"num_warps": variant.warps, "num_stages": variant.stages}
    if variant.dependent_launch and sm >= 90:
        options["launch_pdl"] = True
    target = GPUTarget("cuda", sm, 32) if sm else GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    source = ASTSource(variant.kernel, dict(zip(names, types, strict=True)), constants, aligned)
    return triton.compile(source, target=target, options=options)


_loaded: dict[tuple[Variant, torch.device], Launch] = {}


def load(variant: Variant, device: torch.device) -> Launch:
    """Compiles a variant and loads it on a device, so that launching it does neither."""
    if (variant, device) in _loaded:
        return _loaded[variant, device]
    arch = machine.device_arch(device)
    with torch.cuda.device(device), triton.knobs.cache.scope():
        # Inductor moves Triton's cache into its own when it compiles but not when it loads, so a warm start would miss.
        if (inductor := os.environ.get("TORCHINDUCTOR_CACHE_DIR")) and triton.knobs.cache.dir.startswith(inductor):
            triton.knobs.cache.dir = triton.knobs.cache.get_triton_dir("cache")
        compiled, constants = compile_variant(variant, arch), (*variant.constants, capability(arch))
        index = torch.cuda.current_device()
        compiled[1, 1, 1]  # Indexing loads the binary.

    def launch(grid: tuple[int, int, int], *arguments: object) -> None:
        with torch.cuda.device(index):
            compiled[grid](*arguments, *constants, stream=torch._C._cuda_getCurrentRawStream(index))

    _loaded[variant, device] = launch
    return launch


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor that starts on a 16-byte boundary."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else tensor.contiguous().clone()

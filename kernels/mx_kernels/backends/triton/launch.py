"""Compiles kernels from explicit signatures and launches them.

Triton's own launcher specialises on the values of arguments, M among them, and would compile during graph capture.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import FileCacheManager

from mx_kernels.build import jit, machine

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.uint8: "u8"}

Launch = Callable[..., None]
"""Takes the grid as three numbers, then the kernel's run-time arguments.

A pointer is a tensor or its address. An address is faster, since Triton asks the driver about each tensor.
"""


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

    def __post_init__(self) -> None:
        _hash_callees_first(self.kernel)


def _hash_callees_first(function: Any) -> None:
    """In Triton 3.6 a kernel's cache key depends on which of its helpers were hashed before it, so all must be."""
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for name in {*function.fn.__code__.co_names} - {function.__name__}:
            _hash_callees_first(function.__globals__.get(name))
        hash(function)


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_")) if arch.startswith("sm_") else 0


def compile_variant(variant: Variant, arch: str) -> CompiledKernel:
    """Needs no GPU."""
    sm, names = capability(arch), variant.kernel.arg_names
    constants = dict(zip(names[len(variant.signature) :], (*variant.constants, sm), strict=True))
    types = [each.removesuffix(":16") for each in variant.signature] + ["constexpr"] * len(constants)
    aligned = {(i,): [["tt.divisibility", 16]] for i, each in enumerate(variant.signature) if each.endswith(":16")}
    flags = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    if variant.dependent_launch and sm >= 90:
        flags["launch_pdl"] = True
    target = GPUTarget("cuda", sm, 32) if sm else GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    source = ASTSource(variant.kernel, dict(zip(names, types, strict=True)), constants, aligned)
    try:
        return triton.compile(source, target=target, options=flags)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise RuntimeError(
            f"cannot build {source.name} in the kernel cache {triton.knobs.cache.dir} ({error}): delete that folder if "
            "it is damaged, point MX_FUSION_CACHE_DIR at a writable one, or fill it beforehand with `mx-fusion warmup`"
        ) from error


def cache_dir() -> Path:
    """Not Triton's own cache, which Inductor and vLLM move about, so that a later start would miss."""
    return jit.cache_dir(jit.expand(os.environ.get("MX_FUSION_CACHE_DIR", ""))) / "triton"


class _MovableCache(FileCacheManager):
    """Triton lists a kernel's files by their absolute paths, so its own cache misses once it is copied elsewhere."""

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            names = json.loads(Path(self.cache_dir, f"__grp__{filename}").read_bytes())["child_paths"]
        except (FileNotFoundError, ValueError):
            return None
        files = {name: self.get_file(name) for name in names}
        return files if all(files.values()) else None


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Makes Triton use ``cache_dir``, with keys that do not depend on what this process has compiled before."""
    with triton.knobs.cache.scope(), triton.knobs.nvidia.scope():
        triton.knobs.cache.dir, triton.knobs.cache.manager_class = str(cache_dir()), _MovableCache
        # Inductor switches to this ptxas at its first compilation, and the version of ptxas is part of every key.
        if os.environ.get("TRITON_PTXAS_PATH") == str(Path(torch.__file__).with_name("bin") / "ptxas"):
            triton.knobs.nvidia.ptxas = None
            get_ptxas_version.cache_clear()
        yield


_loaded: dict[tuple[Variant, torch.device], Launch] = {}


def load(variant: Variant, device: torch.device) -> Launch:
    """Compiles a variant and loads it on a device, so that launching it does neither."""
    if (variant, device) in _loaded:
        return _loaded[variant, device]
    arch = machine.device_arch(device)
    with cached():
        compiled, constants = compile_variant(variant, arch), (*variant.constants, capability(arch))
    # Triton builds its host code now, which a read-only cache cannot take.
    with torch.cuda.device(device), cached() if os.access(cache_dir(), os.W_OK) else contextlib.nullcontext():
        index = torch.cuda.current_device()
        compiled[1, 1, 1]  # Indexing loads the binary.
    _loaded[variant, device] = launcher(compiled, constants, index)
    return _loaded[variant, device]


def launcher(compiled: CompiledKernel, constants: tuple[object, ...], index: int) -> Launch:
    """Calls a loaded kernel's own launcher as Inductor does, with no launch hooks. Every Triton backend has it."""
    run, current_device, stream = compiled.run.__call__, torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(grid: tuple[int, int, int], *arguments: object) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(grid, *arguments)
        # Naming ``compiled`` here keeps it alive, and Triton unloads a kernel that is not.
        run(*grid, stream(index), compiled.function, compiled.packed_metadata, None, None, None, *arguments, *constants)

    return launch

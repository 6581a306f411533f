"""Builds and loads the variants of the kernel in ``csrc``. One library holds one variant."""

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from mx_kernels.backends import Settings, stream_getter
from mx_kernels.backends.hopper import layout
from mx_kernels.build import jit, nvcc

_SOURCES = Path(__file__).with_name("csrc")


def format_class(weights: str) -> str:
    """The ``Format`` that reads these weights."""
    return layout.kernel_format(weights).title().replace("_", "")


class Variant(NamedTuple):
    """The template arguments of ``Gemm``."""

    format: str
    scheduler: str
    output: str
    tokens: int
    blocks: int = 1

    def build(self) -> jit.Build:
        defines = {f"MX_{name.upper()}": value for name, value in self._asdict().items()}
        defines["MX_LAYOUT"] = layout.declarations()
        name = re.sub("[<>-]+", "-", f"cutlass-{self.format}-{self.output}-{self.tokens}x{self.blocks}").lower()
        return nvcc.build(name, _SOURCES / "library.cu", sorted(_SOURCES.glob("*.cuh")), defines)


class Kernel(NamedTuple):
    bind: Callable[..., Callable[..., None]]
    """Takes a number of addresses, and by name the arguments that follow those, which it packs once. The result takes
    the addresses, and launches on the current stream."""
    capacities: tuple[int, ...]
    """How many clusters of each size from 1 to 8 the device runs at once."""


def _check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(f"the CUTLASS GEMM could not start: {message.decode()}")


@functools.cache
def _load(path: Path, device: torch.device) -> Kernel:
    library, capacities = ctypes.CDLL(str(path)), (ctypes.c_int * 8)()
    gemm, stream = library.mx_gemm, stream_getter(device)
    library.mx_load.restype = gemm.restype = ctypes.c_char_p
    gemm.argtypes = (ctypes.c_char_p, ctypes.c_void_p)
    with torch.cuda.device(device):
        _check(library.mx_load(capacities))

    def bind(count: int, **fields: float) -> Callable[..., None]:
        head = struct.Struct(f"{count}P")
        start, rest = head.pack, layout.pack_arguments(**fields)[head.size :]

        def launch(*addresses: int) -> None:
            if message := gemm(start(*addresses) + rest, stream()):
                _check(message)

        return launch

    return Kernel(bind, tuple(capacities))


def load(variants: Iterable[Variant], options: Settings, device: torch.device) -> list[Kernel]:
    return [_load(path, device) for path in jit.ensure([each.build() for each in variants], options.cache_dir)]

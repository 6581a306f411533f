"""Builds, loads and launches the high-M Hopper GEMM of ``csrc``."""

import ctypes
import functools
from pathlib import Path

import torch

from mx_kernels.backends import DTYPE_CODES, Operands, Problem, Settings
from mx_kernels.backends.hopper.cutlass import tiles
from mx_kernels.backends.hopper.cutlass.tiles import Tile
from mx_kernels.build import jit, nvcc
from mx_kernels.spec.formats import round_up

_SOURCES = Path(__file__).with_name("csrc")


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "x_scales", "weight", "row_scales", "bias", "out")),
        *((name, ctypes.c_int) for name in ("bias_dtype", "out_dtype", "m", "n", "k", "out_stride")),
        *((name, ctypes.c_int) for name in ("pair", "split", "clusters")),
    )


def build(name: str, source: Path, weights: str, tokens: int) -> jit.Build:
    """One variant of a kernel, which may include the headers beside its source and those of ``csrc``."""
    headers = [file for folder in dict.fromkeys([_SOURCES, source.parent]) for file in sorted(folder.glob("*.cuh"))]
    defines = {"MX_FP4": int(weights == "mxfp4"), "MX_TOKENS": tokens}
    return nvcc.build(f"{name}-{weights}-{tokens}", source, headers, defines)


def builds(problem: Problem) -> list[jit.Build]:
    return [build("cutlass", _SOURCES / "sm90_gemm.cu", problem.weights, tokens) for tokens in tiles.TOKENS]


def _check(message: bytes | None) -> None:
    if message:
        raise RuntimeError(f"the CUTLASS GEMM could not start: {message.decode()}")


@functools.cache
def _load(path: Path, device: torch.device) -> tuple[ctypes.CDLL, tuple[int, ...]]:
    """A library, and how many clusters of each size from 1 to 8 the device runs at once."""
    library, capacities = ctypes.CDLL(str(path)), (ctypes.c_int * 8)()
    library.mx_load.restype = library.mx_gemm.restype = ctypes.c_char_p
    library.mx_gemm.argtypes = (ctypes.POINTER(_Arguments), ctypes.c_void_p)
    with torch.cuda.device(device):
        _check(library.mx_load(capacities))
    return library, tuple(capacities)


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device = problem, device
        loaded = [_load(path, device) for path in jit.ensure(builds(problem), options.cache_dir)]
        self.kernels = {tokens: library.mx_gemm for tokens, (library, _) in zip(tiles.TOKENS, loaded, strict=True)}
        self.capacities = loaded[-1][1]  # the same for every variant, since each fills a multiprocessor

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.capacities)

    def invariant(self) -> Tile:
        return Tile(128, 1, 1)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.capacities)

    def run(self, tile: Tile, call: Operands) -> None:
        bias, (m, n) = call.bias, call.out.shape
        out = call.out if n % 8 == 0 else call.out.new_empty(m, round_up(n, 8))  # the copy engine's row alignment
        arguments = _Arguments(
            call.payload.data_ptr(),
            call.scales.data_ptr(),
            call.weight.data_ptr(),
            call.weight_scales.data_ptr(),
            None if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0 if bias is None else DTYPE_CODES[bias.dtype],
            DTYPE_CODES[out.dtype],
            m,
            n,
            self.problem.k,
            out.shape[1],
            tile.pair,
            tile.split,
            tile.clusters(self.problem, m, self.capacities),
        )
        _check(self.kernels[tile.tokens](arguments, torch.cuda.current_stream(self.device).cuda_stream))
        if out is not call.out:
            call.out.copy_(out[:, :n])

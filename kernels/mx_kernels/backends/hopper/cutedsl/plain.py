"""The low-M Hopper GEMM of ``device/plain.py``, for 16-bit weights as PyTorch holds them."""

import ctypes
import functools
from collections.abc import Callable

import torch

from mx_kernels.backends import DTYPE_CODES, Problem, stream_getter
from mx_kernels.backends.hopper.cutedsl import library, tiles
from mx_kernels.backends.hopper.cutedsl.policies import Policy
from mx_kernels.backends.hopper.cutedsl.tiles import Tile
from mx_kernels.build import jit
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import FOLDED

TOKENS = tiles.TOKENS[:2]
_LARGE_BYTES = 60e6
_SMALL, _LARGE = Policy(blocks_per_sm=3, kib=72, prefetch=8), Policy(blocks_per_sm=2, kib=72, prefetch=8)
"""All blocks run at once, and a small weight has more of them, so that most of it is fetched before its tokens come."""


def builds(dtype: torch.dtype) -> list[jit.Build]:
    return [library.build(str(each), "plain", dtype, tokens=each, gated=False, quantizes=False) for each in TOKENS]


class Gemm:
    """One shape of weight on one device. It streams as an FP8 weight of the same bytes does."""

    def __init__(self, n: int, k: int, dtype: torch.dtype, cache_dir: str | None, device: torch.device) -> None:
        self.problem = Problem("sm_90", "mxfp8", "mxfp8", n, k * dtype.itemsize, FOLDED, dtype)
        self.sms, self.stream = torch.cuda.get_device_properties(device).multi_processor_count, stream_getter(device)
        self.kernels = dict(zip(TOKENS, map(library.load, jit.ensure(builds(dtype), cache_dir)), strict=True))

    def default(self, m: int) -> Tile:
        policy = _LARGE if self.problem.n * self.problem.k > _LARGE_BYTES else _SMALL
        return tiles.make(self.problem, m, self.sms, next(each for each in TOKENS if m <= each), policy)

    def bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Callable[[int, int, int, int], None]:
        """Takes the addresses of x, the weight, the bias or 0, and the result."""
        problem, kernel, stream, pointer = self.problem, self.kernels[tile.tokens], self.stream, ctypes.c_void_p
        grid = tile.split, tile.stages, tile.row_blocks, tile.prefetch, tile.shared_bytes(problem, m)
        code = DTYPE_CODES[bias_dtype] if bias_dtype else 0
        sizes = m, problem.n, problem.k, 0, 0, *grid, *library.gate_arguments(SILU)
        return lambda x, weight, bias, out: kernel(x, 0, weight, 0, bias, code, out, *sizes, pointer(stream()))


load = functools.cache(Gemm)

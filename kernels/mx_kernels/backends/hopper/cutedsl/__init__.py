"""Builds, loads and launches the low-M Hopper GEMM of ``kernel.py``."""

import ctypes
import functools
import importlib.metadata
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from mx_kernels.backends import DTYPE_CODES, Direct, Operands, Problem, Settings, stream_getter
from mx_kernels.backends.hopper.cutedsl import tiles
from mx_kernels.backends.hopper.cutedsl.tiles import Tile
from mx_kernels.build import jit

_SOURCE = Path(__file__).with_name("kernel.py")


def _build(problem: Problem, tokens: int) -> jit.Build:
    half = problem.out_dtype == torch.float16
    variant = json.dumps({"fp4": problem.weights == "mxfp4", "tokens": tokens, "half": half})
    versions = map(importlib.metadata.version, ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return jit.Build(
        name=f"cutedsl-{problem.weights}-{tokens}-{'fp16' if half else 'bf16'}",
        suffix=".o",
        command=(sys.executable, "-P", str(_SOURCE), variant),
        sources=(_SOURCE,),
        key=(variant, *versions),
        environment=(("CUTE_DSL_ARCH", "sm_90a"),),
    )


def builds(problem: Problem) -> list[jit.Build]:
    return [_build(problem, tokens) for tokens in tiles.TOKENS]


@functools.cache
def _load(path: Path) -> Callable[..., None]:
    import cutlass.cute

    return cutlass.cute.runtime.load_module(str(path), enable_tvm_ffi=True)["launch"]


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.sms = torch.cuda.get_device_properties(device).multi_processor_count
        self.kernels = dict(zip(tiles.TOKENS, map(_load, jit.ensure(builds(problem), options.cache_dir)), strict=True))
        self.constants, self.stream = functools.cache(self._constants), stream_getter(device)

    def _constants(self, tile: Tile) -> tuple[int, ...]:
        return self.problem.k, tile.split, tile.stages, tile.row_blocks, tile.prefetch, tile.shared_bytes(self.problem)

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.sms)

    def invariant(self) -> Tile:
        return self.default(32)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.sms)

    def bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Direct:
        kernel, stream, pointer = self.kernels[tile.tokens], self.stream, ctypes.c_void_p
        code, sizes = DTYPE_CODES[bias_dtype] if bias_dtype else 0, (m, self.problem.n, *self.constants(tile))

        def launch(x: int, x_scales: int, weight: int, weight_scales: int, bias: int, out: int) -> None:
            kernel(x, x_scales, weight, weight_scales, bias, code, out, *sizes, pointer(stream()))

        return launch

    def run(self, tile: Tile, call: Operands) -> None:
        call.run(functools.partial(self.bind, tile))

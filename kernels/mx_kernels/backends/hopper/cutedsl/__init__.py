"""The low-M Hopper GEMM of ``device/dense.py``, as the backend of dense layers."""

import ctypes
import functools

import torch

from mx_kernels.backends import DTYPE_CODES, Direct, Fused, Operands, Problem, Settings, stream_getter
from mx_kernels.backends.hopper.cutedsl import library, policies, tiles
from mx_kernels.backends.hopper.cutedsl.tiles import Tile
from mx_kernels.backends.hopper.layout import TILE_N, shifts_offset
from mx_kernels.build import jit
from mx_kernels.spec import formats
from mx_kernels.spec.experts import SILU

_GATED_ROWS = 16384


def fuses(problem: Fused) -> range:
    if problem.gating and (problem.n % (2 * TILE_N) or problem.gating.activation not in formats.ACTIVATIONS):
        return range(0)
    if problem.rounding:  # Every row tile repeats that work, which soon costs more than the launch that it saves.
        return range(1, 1 + min(4, tiles.most_quantized(problem.k, 1 << 15)))
    # A gate halves the number of tiles. That costs FP8 all that it saves, and a large weight with few rows more.
    narrow = problem.n < _GATED_ROWS and problem.n * problem.k > policies.MEDIUM
    return range(0) if narrow or not problem.weights.endswith("fp4") else range(1, 1 + tiles.widths(problem)[-1])


def builds(problem: Problem) -> list[jit.Build]:
    gated, quantizes = tiles.fusions(problem)
    kind, dtype = "quantizing-" * quantizes + "gated-" * gated, problem.out_dtype
    return [
        library.build(f"{kind}{tokens}", problem.weights, dtype, tokens=tokens, gated=gated, quantizes=quantizes)
        for tokens in tiles.widths(problem)
    ]


class Gemm:
    """One problem on one device."""

    def __init__(self, problem: Problem, options: Settings, device: torch.device) -> None:
        self.problem, self.device, self.stream = problem, device, stream_getter(device)
        self.sms = torch.cuda.get_device_properties(device).multi_processor_count
        kernels = map(library.load, jit.ensure(builds(problem), options.cache_dir))
        self.kernels = dict(zip(tiles.widths(problem), kernels, strict=True))
        gating, rounding = (problem.gating, problem.rounding) if isinstance(problem, Fused) else (None, None)
        self.gate, self.width = library.gate_arguments(gating or SILU), problem.n // 2 if gating else problem.n
        self.carry = formats.scale_carry(formats.MXFP8, rounding) if rounding else 0
        self.most = tiles.most_quantized(problem.k) if rounding else None
        self.bind = functools.lru_cache(maxsize=1024)(self._bind)

    def default(self, m: int) -> Tile:
        return tiles.default(self.problem, m, self.sms)

    def invariant(self) -> Tile:
        return self.default(32)

    def candidates(self, m: int) -> list[Tile]:
        return tiles.candidates(self.problem, m, self.sms)

    def _bind(self, tile: Tile, m: int, bias_dtype: torch.dtype | None) -> Direct:
        problem, kernel, stream, pointer = self.problem, self.kernels[tile.tokens], self.stream, ctypes.c_void_p
        if self.most is not None and m > self.most:
            raise ValueError(f"M={m} is more than the {self.most} tokens of K={problem.k} that a GEMM can quantize")
        code, group_bits = DTYPE_CODES[bias_dtype] if bias_dtype else 0, (m - 1).bit_length() if self.most else 0
        grid = tile.split, tile.stages, tile.row_blocks, tile.prefetch, tile.shared_bytes(problem, m)
        sizes = m, self.width, problem.k, group_bits, self.carry, *grid, *self.gate
        shifts_at = shifts_offset(problem.n) if self.most else None

        def launch(x: int, x_scales: int, weight: int, weight_scales: int, bias: int, out: int) -> None:
            x_scales = x_scales if shifts_at is None else weight_scales + shifts_at
            kernel(x, x_scales, weight, weight_scales, bias, code, out, *sizes, pointer(stream()))

        return launch

    def run(self, tile: Tile, call: Operands) -> None:
        call.run(functools.partial(self.bind, tile))

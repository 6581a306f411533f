"""A stand-in for the Hopper backends that is launched as they are, by address, and takes on neighbouring steps."""

import ctypes
import functools
import math
import sys
from types import SimpleNamespace

import torch

from mx_kernels.backends import Operands, cpu
from mx_kernels.backends.hopper.layout import scales_size, tiled_shape
from mx_kernels.spec import formats
from mx_kernels.spec.formats import FOLDED

GATES = {"cutedsl": range(1, 17), "cutlass": range(65, sys.maxsize)}
ROUNDS = {"cutedsl": range(1, 3), "cutlass": range(0)}


def _at(address, dtype, *shape):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Gemm:
    def __init__(self, name, seen, problem, options, device):
        self.problem, self.device, self.seen = problem, device, seen
        self.gating, self.rounding = getattr(problem, "gating", None), getattr(problem, "rounding", None)
        self.label = name + " gated" * bool(self.gating) + " rounding" * bool(self.rounding)
        self.launch = cpu.prepare(problem, options, device, name)
        seen.built.append(self.label)

    def default(self, m=None):
        return None

    invariant = default

    def bind(self, tile, m, bias_dtype):
        problem, (n, k) = self.problem, (self.problem.n, self.problem.k)
        format = formats.weight_format(problem.weights)

        def launch(x, x_scales, weight, weight_scales, bias, out):
            assert x % 16 == weight % 16 == weight_scales % 16 == 0 and bool(bias) == bool(bias_dtype)
            x = _at(x, problem.out_dtype if self.rounding else formats.MXFP8.dtype, m, k)
            x_scales = _at(x_scales, torch.float32, *formats.scale_shape(FOLDED, (m,), k))
            weight = _at(weight, format.dtype, *tiled_shape(format, n, k))
            bias = _at(bias, bias_dtype, n) if bias else None
            out = _at(out, problem.out_dtype, m, n // 2 if self.gating else n)
            self.launch(
                Operands(
                    x, x_scales, FOLDED, weight, _at(weight_scales, torch.float32, scales_size(n, k)), FOLDED, bias, out
                )
            )
            self.seen.launched.append(self.label)

        return launch

    def run(self, tile, call):
        call.run(functools.partial(self.bind, tile))


def backend(module, seen):
    """``seen`` has the lists ``built`` and ``launched``, which receive such labels as "cutlass gated"."""
    name = module.rpartition(".")[2]
    if name not in GATES:
        return cpu
    return SimpleNamespace(
        Gemm=functools.partial(Gemm, name, seen),
        fuses=lambda problem: GATES[name] if problem.gating else ROUNDS[name],
    )

"""A private operator for a linear layer with a 16-bit weight: our low-M GEMM for few tokens, and cuBLAS for more."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.backends import allocator
from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.ops import dense
from mx_kernels.plan import calls
from mx_kernels.spec import checks

MOST_TOKENS = plain.TOKENS[-1]
LEAST_BYTES = 500_000
"""Of a weight for which the GEMM is faster than cuBLAS's, between a layer's other kernels."""


def takes(weight: Tensor) -> bool:
    """A tensor map needs rows that start on 16 bytes."""
    is_matrix = weight.dim() == 2 and weight.is_contiguous() and weight.shape[1] % 8 == 0
    return is_matrix and weight.dtype in (torch.bfloat16, torch.float16)


def _project_fake(x: Tensor, weight: Tensor, bias: Tensor | None, cache_dir: str | None) -> Tensor:
    """``F.linear`` on Hopper. The kernel just before must not write the weight."""
    if not takes(weight):
        raise ValueError(f"weight is {weight.dtype} {list(weight.shape)}; expected 16-bit rows, a multiple of 8 long")
    checks.alike("x", x, "weight", weight.new_empty(*x.shape[:-1], weight.shape[1]))
    if bias is not None:
        checks.vector("bias", bias, len(weight), "weight", weight)
    return x.new_empty(*x.shape[:-1], len(weight))


def _by_pytorch(x: Tensor, weight: Tensor, bias: Tensor | None, cache_dir: str | None) -> Tensor:
    return F.linear(x, weight, bias).contiguous()


def _projector(x: Tensor, weight: Tensor, bias: Tensor | None, cache_dir: str | None) -> Callable[..., Tensor]:
    """Loads the kernels at any M, so that graph capture finds them."""
    allocate, m = allocator(_project_fake(x, weight, bias, cache_dir)), math.prod(x.shape[:-1])
    if not x.is_cuda:
        return _by_pytorch
    gemm = plain.load(*weight.shape, x.dtype, cache_dir, x.device)
    if not 0 < m <= MOST_TOKENS or not all(each is None or each.is_contiguous() for each in (x, bias)):
        return _by_pytorch
    launch = gemm.bind(gemm.default(m), m, None if bias is None else bias.dtype)

    def call(x: Tensor, weight: Tensor, bias: Tensor | None, cache_dir: str | None) -> Tensor:
        if ((rows := x.data_ptr()) | (held := weight.data_ptr())) & 15:
            return _by_pytorch(x, weight, bias, cache_dir)
        out = allocate()
        launch(rows, held, 0 if bias is None else bias.data_ptr(), out.data_ptr())
        return out

    return call


def _bind(x: Tensor, weight: Tensor, bias: Tensor | None, cache_dir: str | None) -> Callable[..., Tensor]:
    signature = "project", dense.described(x), dense.described(weight), dense.described(bias), cache_dir
    return calls.find(signature) or calls.remember(signature, _projector(x, weight, bias, cache_dir))


project = dense.bound_operator(_bind, _project_fake)

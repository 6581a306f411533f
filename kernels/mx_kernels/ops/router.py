"""Private operators for the residual add and RMSNorm in 16 bits: alone, or with the logits of the router after them."""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.ops import dense
from mx_kernels.plan.options import Options
from mx_kernels.spec import checks, reference

_KERNELS = "mx_kernels.backends.triton.router"
MOST_COLUMNS = 4096
"""The kernel holds a whole row for each of several experts in its registers."""


def is_wanted(options: Options) -> bool:
    """The order of the logits' sums depends on the size of the batch."""
    return not options.batch_invariant and not {"norm", "router"} & {*options.disable}


def takes(dtype: torch.dtype, k: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and k <= MOST_COLUMNS and k % 8 == 0


def _add_rms_norm_fake(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of ``x + residual``, and that sum. The next kernel may start while this one runs."""
    if x.dim() != 2 or not takes(x.dtype, x.shape[1]):
        raise ValueError(f"x is {x.dtype} {list(x.shape)}; expected 16-bit rows, a multiple of 8 up to {MOST_COLUMNS}")
    checks.alike("residual", residual, "x", x)
    checks.alike("gain", gain, "x", x.new_empty(x.shape[1]))
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _specified_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = reference.rms_norm(x, gain, eps, residual)
    return normed.contiguous(), total


def _bind_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> Callable[..., tuple[Tensor, Tensor]]:
    _add_rms_norm_fake(x, residual, gain, eps)
    return importlib.import_module(_KERNELS).normalizer(x) if x.is_cuda and x.numel() else _specified_norm


def _norm_and_route_fake(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of ``x + residual``, that sum, and the linear layer of the norm."""
    normed, total = _add_rms_norm_fake(x, residual, gain, eps)
    checks.alike("weight", weight, "x", x.new_empty(len(weight), x.shape[1]))
    if bias is not None:
        checks.alike("bias", bias, "x", x.new_empty(len(weight)))
    return normed, total, x.new_empty(x.shape[0], len(weight))


def specified(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = _specified_norm(x, residual, gain, eps)
    return normed, total, F.linear(normed, weight, bias)


def _bind(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    _norm_and_route_fake(x, residual, gain, weight, bias, eps)
    if not (x.is_cuda and x.numel()):
        return specified
    return importlib.import_module(_KERNELS).router(x, len(weight))


add_rms_norm = dense.bound_operator(_bind_norm, _add_rms_norm_fake)
norm_and_route = dense.bound_operator(_bind, _norm_and_route_fake)

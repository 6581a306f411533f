"""A private operator for what comes before a layer of experts: the residual add, RMSNorm and the router's logits."""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mx_kernels.ops import dense
from mx_kernels.plan.options import Options
from mx_kernels.spec import checks, reference

MOST_COLUMNS = 4096
"""The kernel holds a whole row for each of several experts in its registers."""


def is_wanted(options: Options) -> bool:
    """The order of the logits' sums depends on the size of the batch."""
    return not options.batch_invariant and not {"norm", "router"} & {*options.disable}


def takes(dtype: torch.dtype, k: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and k <= MOST_COLUMNS and k % 8 == 0


def _norm_and_route_fake(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The norm of ``x + residual``, that sum, and the linear layer of the norm."""
    if x.dim() != 2 or not takes(x.dtype, k := x.shape[1]):
        raise ValueError(f"x is {x.dtype} {list(x.shape)}; expected 16-bit rows, a multiple of 8 up to {MOST_COLUMNS}")
    checks.alike("residual", residual, "x", x)
    for name, each, shape in (("gain", gain, (k,)), ("weight", weight, (len(bias), k)), ("bias", bias, (len(bias),))):
        checks.alike(name, each, "x", x.new_empty(shape))
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(x.shape[0], len(bias))


def specified(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = reference.rms_norm(x, gain, eps, residual)
    return normed.contiguous(), total, F.linear(normed, weight, bias)


def _bind(
    x: Tensor, residual: Tensor, gain: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    _norm_and_route_fake(x, residual, gain, weight, bias, eps)
    if not (x.is_cuda and x.numel()):
        return specified
    return importlib.import_module("mx_kernels.backends.triton.router").router(x, len(bias))


norm_and_route = dense.bound_operator(_bind, _norm_and_route_fake)

"""GEMM backends. Each is imported on first use, none imports another, and each has the functions of ``Backend``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

DTYPE_CODES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
"""How the Hopper kernels are told a dtype at run time; 0 is an absent tensor."""


class Settings(Protocol):
    """The settings that a backend may read."""

    @property
    def cache_dir(self) -> str | None: ...
    @property
    def batch_invariant(self) -> bool: ...


@dataclass(frozen=True)
class Problem:
    """Everything about a GEMM but its M."""

    arch: str
    weights: str
    activations: str
    n: int
    k: int
    weight_layout: str
    out_dtype: torch.dtype = torch.bfloat16


@dataclass(slots=True)
class Operands:
    """One call on the current device, with M of 1 or more and the activation's leading axes merged.

    All tensors are contiguous, and the payload and the weight's tensors are ``aligned``.
    """

    payload: torch.Tensor
    scales: torch.Tensor
    layout: str
    weight: torch.Tensor
    weight_scales: torch.Tensor
    weight_layout: str
    bias: torch.Tensor | None
    out: torch.Tensor


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor that starts on a 16-byte boundary."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else tensor.contiguous().clone()


Launcher = Callable[[Operands], None]


class Backend(Protocol):
    def prepare(self, problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
        """Builds all that any M needs, so that the launcher, which fills ``out``, never compiles or synchronises.

        ``name`` is the backend's name in dispatch, for a module that serves several.
        """

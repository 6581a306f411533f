"""GEMM backends. Each is imported on first use, and is a ``Backend`` or has a ``Tunable`` class named ``Gemm``."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch._prims_common import make_contiguous_strides_for

from mx_kernels.spec.experts import Gating

DTYPE_CODES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
"""How the Hopper kernels are told a dtype at run time; 0 is an absent tensor."""


class Settings(Protocol):
    """The settings that a backend may read."""

    @property
    def cache_dir(self) -> str | None: ...
    @property
    def batch_invariant(self) -> bool: ...
    @property
    def disable(self) -> tuple[str, ...]: ...
    @property
    def low_m_max(self) -> int | None:
        """A plan sets it to the end of its low bucket, or to 0 where one backend takes every M."""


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


@dataclass(frozen=True, kw_only=True)
class Fused(Problem):
    """A GEMM that takes on the step after it or the one before. A backend that can has ``fuses(problem)``.

    That returns the range of M in which the fused kernel is the faster, which may be empty, and needs no GPU.
    """

    gating: Gating | None = None
    """The weight's first N / 2 rows are the gate and the rest are up, and ``out`` is their ``[M, N / 2]`` product."""
    rounding: str | None = None
    """The payload is still in ``out_dtype``, its scales are not read, and the kernel rounds it to MXFP8 like this."""


@dataclass(slots=True)
class Operands:
    """One call on the current device, with M of 1 or more and the activation's leading axes merged.

    All tensors are contiguous, and the payload and the weight's tensors are ``aligned``. If the weight is folded, the
    activation has been folded for it.
    """

    payload: torch.Tensor
    scales: torch.Tensor
    layout: str
    weight: torch.Tensor
    weight_scales: torch.Tensor
    weight_layout: str
    bias: torch.Tensor | None
    out: torch.Tensor

    def run(self, bind: Callable[[int, torch.dtype | None], "Direct"]) -> None:
        """Launches what ``bind`` gives for this M and the bias's dtype."""
        bias = self.bias
        tensors = self.payload, self.scales, self.weight, self.weight_scales, bias, self.out
        launch = bind(len(self.out), None if bias is None else bias.dtype)
        launch(*(0 if each is None else each.data_ptr() for each in tensors))


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor that starts on a 16-byte boundary."""
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else tensor.contiguous().clone()


def settle(device: torch.device) -> None:
    """Follows a kernel that has written weights, where one of ours may be next.

    Our kernels start early, and read weights before they wait. That is safe from all that precedes the last ordinary
    launch, so this makes one.
    """
    torch.ones(1, device=device)


def aligned_weight(tensor: torch.Tensor) -> torch.Tensor:
    """``aligned``, for a tensor that a kernel reads before it waits."""
    if (usable := aligned(tensor)) is not tensor:
        settle(tensor.device)
    return usable


def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes uninitialised contiguous tensors like this one, as Inductor does: on the current GPU, with no dispatch."""
    shape, empty = tuple(like.shape), getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}")
    return functools.partial(empty, shape, make_contiguous_strides_for(shape), like.dtype)


def stream_getter(device: torch.device) -> Callable[[], int]:
    """Gives the address of a GPU's current stream, without making a ``torch.cuda.Stream``."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return functools.partial(torch._C._cuda_getCurrentRawStream, index)


_Result = TypeVar("_Result")


def on_device(device: torch.device, function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Runs ``function`` with a tensor's device current, and switches only when another is."""
    if device.type != "cuda":
        return function
    index, current = device.index, torch._C._cuda_getDevice

    def guarded(*arguments: object) -> _Result:
        if current() == index:
            return function(*arguments)
        with torch.cuda.device(index):
            return function(*arguments)

    return guarded


Launcher = Callable[[Any], None]
"""Runs one call: ``Operands`` for a dense layer."""
Direct = Callable[[int, int, int, int, int, int], None]
"""Runs one call of a dense layer, given the addresses of its ``Operands`` in their order. No bias is address 0."""


class Backend(Protocol):
    def prepare(self, problem: Problem, options: Settings, device: torch.device, name: str) -> Launcher:
        """Builds all that any M needs, so that the launcher, which fills ``out``, never compiles or synchronises.

        ``name`` is the backend's name in dispatch, for a module that serves several.
        """


class Tunable(Protocol):
    """``Gemm(problem, options, device)``, which loads all its kernels. Its tiles are frozen dataclasses of integers.

    A dense one also has ``bind(tile, m, bias_dtype)``, which gives a ``Direct`` for an ``out`` whose width is a
    multiple of 8. Compiled code calls only that, so it should do nothing that ``bind`` could have done.
    """

    problem: Problem
    device: torch.device

    def default(self, m: int) -> Any: ...
    def invariant(self) -> Any: ...
    def candidates(self, m: int) -> Sequence[Any]: ...
    def run(self, tile: Any, call: Any) -> None: ...

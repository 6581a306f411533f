"""Which backends an architecture has, and which problems each takes. Nothing here looks at the machine."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mx_kernels.backends import Problem
from mx_kernels.backends.experts import Layer
from mx_kernels.spec.formats import EXPERT_FORMATS, FOLDED, GEMM_FORMATS


@dataclass(frozen=True)
class Candidate:
    name: str
    module: str
    """The module of ``mx_kernels.backends`` that runs it."""
    refuses: Callable[[Problem], str | None] = lambda problem: None
    """Why it cannot take a problem, or None."""
    layout: str | None = None
    """The layout in which it reads both operands; None if it reads any, and prefers row_major."""
    formats: tuple[str, ...] = tuple(GEMM_FORMATS)
    """The weight formats for which it has a kernel."""
    kernels: str | None = None
    """The module that ``plan`` loads, if that is one inside ``module``."""


def _half_output(problem: Problem) -> str | None:
    return f"it writes bf16 or fp16, not {problem.out_dtype}" if problem.out_dtype.itemsize != 2 else None


def _cutlass(problem: Problem) -> str | None:
    """Its total is fp16, whose rounding errors grow with the square root of K."""
    return _half_output(problem) or (f"its sums are too coarse past K={1 << 17}" if problem.k > 1 << 17 else None)


def _flashinfer(name: str, formats: tuple[str, ...], n_step: int) -> Candidate:
    def refuses(problem: Problem) -> str | None:
        if problem.activations != problem.weights:
            return f"FlashInfer has no kernel for {problem.weights} weights with {problem.activations} activations"
        if problem.weights == "mxfp8" and min(problem.n, problem.k) < 128:
            return "FlashInfer's MXFP8 GEMMs need N >= 128 and K >= 128"
        if problem.n % n_step:
            return f"it needs N to be a multiple of {n_step}"
        return _half_output(problem)

    return Candidate(name, "flashinfer", refuses, "swizzle_128x4", formats)


def _aiter(problem: Problem) -> str | None:
    return None if problem.activations == "mxfp4" else "AITER's GEMM takes mxfp4 activations"


_TRITON = Candidate("triton", "triton")
_SM100 = (
    _flashinfer("cutedsl", ("mxfp8", "mxfp4"), 8),
    _flashinfer("cutlass", ("mxfp8",), 32),
    _TRITON,
)
_SM120 = (
    _flashinfer("cutlass", ("mxfp8",), 32),
    _flashinfer("cudnn", ("mxfp4",), 32),
    _TRITON,
)
_CANDIDATES = {
    "cpu": (Candidate("reference", "cpu"),),
    "sm_90": (
        Candidate("cutedsl", "hopper.cutedsl", _half_output, FOLDED),
        Candidate("cutlass", "hopper.cutlass", _cutlass, FOLDED),
        _TRITON,
    ),
    "gfx950": (Candidate("aiter", "aiter", _aiter, "row_major", ("mxfp4",)), _TRITON),
}
_FAMILIES = {"sm_10": _SM100, "sm_11": _SM120, "sm_12": _SM120}
"""Blackwell by the major compute capability, whose members run the same instructions."""
_GROUPED_TRITON = Candidate("triton", "triton", formats=EXPERT_FORMATS, kernels="triton.grouped")
_GROUPED_CUTLASS = Candidate(
    "cutlass", "hopper.cutlass", _half_output, FOLDED, EXPERT_FORMATS, "hopper.cutlass.grouped"
)
_GROUPED = {"sm_90": (_GROUPED_TRITON, _GROUPED_CUTLASS)}
FEW_TOKENS = Candidate(
    "cutedsl",
    "hopper.cutedsl",
    _half_output,
    FOLDED,
    EXPERT_FORMATS,
    "hopper.cutedsl.grouped",
)
"""Takes a layer of experts up to ``few_tokens``. It cannot take more, and so cannot be forced."""
_FEW_TOKENS_MAX, _FEW_TOKENS_ELEMENTS = 4, 200_000_000
"""The launches that it saves stop counting once a batch reads more weights than this."""


def canonical_arch(arch: str) -> str:
    """Accepts spellings such as "SM90" and "sm_90a"."""
    name = re.sub(r"^sm_?(\d+)[af]?$", r"sm_\1", str(arch).strip().lower())
    if not re.fullmatch(r"cpu|sm_\d{2,3}|gfx[0-9a-f]{3,4}", name):
        raise ValueError(f"arch={arch!r} is not an architecture such as sm_90, sm_100, gfx950 or cpu")
    return name


def candidates(arch: str, weights: str | None = None) -> tuple[Candidate, ...]:
    """An architecture's backends, best first at low M. Experts have their own."""
    if weights in EXPERT_FORMATS:
        return _GROUPED.get(arch, (_GROUPED_TRITON,))
    return _CANDIDATES.get(arch) or _FAMILIES.get(arch[:-1], (_TRITON,))


def refusal(candidate: Candidate, problem: Problem) -> str | None:
    if problem.weights not in candidate.formats:
        return f"it has no kernel for {problem.weights} weights"
    if reason := candidate.refuses(problem):
        return reason
    if candidate.layout not in (None, problem.weight_layout):
        return f"it reads weights in layout {candidate.layout}, and this one was prepared in {problem.weight_layout}"
    return None


def few_tokens(problem: Problem) -> int:
    """The most tokens that ``FEW_TOKENS`` takes. It reads an expert once for each pair, so few may share one."""
    if not isinstance(problem, Layer) or problem.arch != "sm_90" or refusal(FEW_TOKENS, problem):
        return 0
    if problem.adapted or problem.activations != "mxfp8" or problem.top_k > 8:  # a cluster holds a token's slots
        return 0
    unshared = max(1, (problem.mapped or problem.experts) // (4 * problem.top_k))
    elements = problem.top_k * problem.hidden * (problem.n + problem.intermediate)
    return min(_FEW_TOKENS_MAX, unshared, _FEW_TOKENS_ELEMENTS // elements)

"""Where the low-M bucket ends."""

import functools
from typing import Any

from mx_kernels.backends import Launcher, Problem
from mx_kernels.options import Options

DEFAULT_LOW_M_MAX = 32


def low_m_max(problem: Problem, options: Options) -> int:
    return DEFAULT_LOW_M_MAX if options.low_m_max is None else options.low_m_max


def fingerprint(options: Options) -> str:
    """What a compile cache must key on, beside the options themselves: the contents of the table in force."""
    return str(DEFAULT_LOW_M_MAX)


def launcher(gemm: Any, options: Options, name: str) -> Launcher:
    tile = functools.lru_cache(4096)((lambda m: gemm.invariant()) if options.batch_invariant else gemm.default)
    return lambda call: gemm.run(tile(call.out.shape[0]), call)

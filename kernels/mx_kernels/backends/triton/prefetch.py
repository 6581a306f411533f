"""Fetches weights into Hopper's L2 cache beside a decode step's attention, unless that needs the memory itself."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mx_kernels.backends.triton import launch

RUN = 8192
"""The bytes that one instruction fetches."""
MOST_SEQUENCES = 8


@triton.jit
def mx_prefetch(
    first: tl.tensor,
    first_runs: tl.tensor,
    first_period: tl.tensor,
    second: tl.tensor,
    second_runs: tl.tensor,
    second_period: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    most_context: tl.tensor,
    RUN: tl.constexpr,
    MOST_SEQUENCES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    each = tl.arange(0, MOST_SEQUENCES)
    context = tl.sum(tl.minimum(tl.load(lengths + each, each < sequences, 0), window))
    count = tl.where(context <= most_context, first_runs + second_runs, 0)
    for run in range(tl.program_id(0), count, tl.num_programs(0)):
        address = tl.where(run < first_runs, first + run * first_period, second + (run - first_runs) * second_period)
        tl.inline_asm_elementwise(
            "{ .reg .pred one; elect.sync _|one, -1; @one cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [address, tl.full([], RUN, tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )


VARIANT = launch.Variant(
    mx_prefetch, (*("i64", "i32", "i64") * 2, "*i32", "i32", "i32", "i32"), (RUN, MOST_SEQUENCES), warps=1
)


class Runs(NamedTuple):
    address: int
    number: int
    period: int


def spread(weight: Tensor, size: int) -> Runs:
    """At most ``size`` bytes, from all over a weight, so that its GEMM draws on L2 and on memory at once."""
    number = max(0, min(size, weight.nbytes)) // RUN
    return Runs(weight.data_ptr(), number, weight.nbytes // max(1, number) // 128 * 128)


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self.launch = launch.load(VARIANT, device)

    def __call__(self, blocks: int, first: Runs, second: Runs, lengths: Tensor, window: int, most_context: int) -> None:
        """It fetches nothing if the int32 ``lengths``, each cut to ``window``, add up to more than ``most_context``.

        Each block fetches 130 GB/s. Too many lengthen the queues in which the kernels beside them wait.
        """
        self.launch((blocks, 1, 1), *first, *second, lengths.data_ptr(), len(lengths), window, most_context)

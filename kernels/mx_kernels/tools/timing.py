"""Times GPU work as a server runs it: replayed from a CUDA graph, with no Python in the way."""

import functools
import random
import statistics
from collections.abc import Callable, Sequence

import torch

from mx_kernels.spec.formats import ceil_div

COLD_BYTES = 200_000_000
"""Weights are rotated through at least this much memory, several times any L2, so that each is read from DRAM."""
_latest: dict[int, torch.cuda.CUDAGraph] = {}
"""Keeps one memory pool alive for all of a device's graphs. A pool each would exhaust the GPU during a sweep."""


def cold_copies(size: int) -> int:
    """How many copies to rotate, of weights that take this many bytes."""
    return min(64, ceil_div(COLD_BYTES, size))


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """Runs the first call to build its kernels, then captures them all. These graphs overwrite each other's results."""
    graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream(device)):
        calls[0]()
        graph.capture_begin(_latest[device].pool() if device in _latest else None)
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    _latest[device] = graph
    return graph


def replay_times(graphs: Sequence[torch.cuda.CUDAGraph], repeats: int = 7) -> list[float]:
    """The median microseconds of each graph. Rivals take shuffled turns, so that they meet the same clocks and heat."""
    shuffler, count = random.Random(0), len(graphs)
    turns = [index for _ in range(repeats + 1) for index in shuffler.sample(range(count), count)]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    marks[0].record()
    for index, mark in zip(turns, marks[1:], strict=True):
        graphs[index].replay()
        mark.record()
    torch.cuda.synchronize()
    times: list[list[float]] = [[] for _ in graphs]
    for turn in range(count, len(turns)):  # the first round warms up
        times[turns[turn]].append(1e3 * marks[turn].elapsed_time(marks[turn + 1]))
    return [statistics.median(each) for each in times]

"""Times GPU work as a server runs it: replayed from a CUDA graph, with no Python in the way."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

COLD_BYTES = 200_000_000
"""Weights are rotated through at least this much memory, several times any L2, so that each is read from DRAM."""


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """Runs the first call to build its kernels, then captures them all."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream(torch.cuda.current_device())):
        calls[0]()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def replay_times(graphs: Sequence[torch.cuda.CUDAGraph], repeats: int = 7) -> list[float]:
    """The median microseconds of each graph. Rivals take turns, so that they meet the same clocks and heat."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)] for _ in range(repeats + 1)]
    for marks in events:
        marks[0].record()
        for graph, mark in zip(graphs, marks[1:], strict=True):
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    return [
        1e3 * statistics.median(marks[index].elapsed_time(marks[index + 1]) for marks in events[1:])
        for index in range(len(graphs))
    ]


def microseconds(calls: Sequence[Callable[[], object]], repeats: int = 7) -> float:
    """The mean time of one of ``calls``."""
    return replay_times([capture(calls)], repeats)[0] / len(calls)

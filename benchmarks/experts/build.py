"""Builds the contenders' kernels before any timing, in several processes that share the GPU."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks.experts import peers
from benchmarks.experts.bench import Layer, reason
from benchmarks.experts.contender import Contender
from benchmarks.experts.layers import Checkpoint, random_tokens

CONTEXT = multiprocessing.get_context("spawn")
DRAWN_ROWS = 256
"""A build needs only a weight's shape and range, so it draws this many rows, in little memory, and repeats them."""


class Room:
    """GPU memory that processes wait for. One that asks for more than there is gets it all."""

    def __init__(self, size: int) -> None:
        self.size, self.free, self.changed = size, CONTEXT.RawValue("q", size), CONTEXT.Condition()

    @contextlib.contextmanager
    def take(self, size: int) -> Iterator[None]:
        size = min(size, self.size)
        with self.changed:
            self.changed.wait_for(lambda: self.free.value >= size, timeout=120)  # its holder may have been killed
            self.free.value -= size
        try:
            yield
        finally:
            with self.changed:
                self.free.value += size
                self.changed.notify_all()


def share_the_cores() -> None:
    """Otherwise each process starts a compiler on every core."""
    torch.set_num_threads(1)
    os.environ.setdefault("HUMMING_MAX_PARALLEL_BUILD_WORKERS", "2")


def warm(layer: Layer, contender: Contender, token_counts: Sequence[int], room: Room, device: torch.device) -> None:
    """Runs it once at each size, unless it has built its kernels without that."""
    torch.cuda.empty_cache()
    if contender.built:
        return
    shape = layer.shape
    activations = 2 * max(token_counts) * shape.top_k * (shape.hidden + shape.width + shape.intermediate)
    with room.take(layer.bytes + activations):
        run = contender.load()
        for tokens in sorted(token_counts, reverse=True):
            run(*contender.inputs(*random_tokens(tokens, shape, device)))
        del run
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def lanes(layers: Sequence[Layer], only: Sequence[str]) -> list[list[tuple[Layer, str]]]:
    """Layers that share a contender's kernels go to one process, which builds them once. Those lanes start first.

    Marlin ships no machine code for Hopper, so the driver compiles all of a format's kernels at the first call.
    """
    found: dict[object, list[tuple[Layer, str]]] = {}
    for name in only:
        for layer in (each for each in layers if name in peers.contenders(each.recipe)):
            shared = {"Marlin": layer.recipe.format, "triton_kernels": layer.shape.biases, "FlashInfer W4A8": None}
            found.setdefault((name, shared.get(name, layer)), []).append((layer, name))
    return sorted((sorted(lane, key=lambda task: task[0].bytes) for lane in found.values()), key=len, reverse=True)


def _work(tasks: Any, token_counts: Sequence[int], room: Room) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    share_the_cores()
    for lane in iter(tasks.get, None):
        for layer, name in lane:
            began, outcome, builder = time.monotonic(), "built", peers.contenders(layer.recipe)[name]
            try:
                warm(
                    layer,
                    builder(Checkpoint.random(layer.shape, layer.recipe, device, 2, DRAWN_ROWS), token_counts),
                    token_counts,
                    room,
                    device,
                )
            except Exception as failure:
                outcome = reason(failure, device)
            torch.cuda.empty_cache()
            print(f"{time.monotonic() - began:4.0f} s  {layer}: {name}: {outcome}", flush=True)


def build(layers: Sequence[Layer], only: Sequence[str], token_counts: Sequence[int], jobs: int, room: Room) -> None:
    """Fills the caches on disk. A failure is only printed, since timing meets it again."""
    work, tasks = lanes(layers, only), CONTEXT.Queue()
    workers = [CONTEXT.Process(target=_work, args=(tasks, token_counts, room)) for _ in work[:jobs]]
    for task in (*work, *(None for _ in workers)):
        tasks.put(task)
    tasks.cancel_join_thread()
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

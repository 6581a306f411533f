"""Fills every contender's kernel cache on disk, in several processes that share the GPU."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks import moe_peers
from benchmarks.moe_bench import Layer, reason
from benchmarks.moe_layers import random_tokens

_CONTEXT = multiprocessing.get_context("spawn")


class _Room:
    """GPU memory that processes wait for. One that asks for more than there is gets it all."""

    def __init__(self, size: int) -> None:
        self.size, self.free, self.changed = size, _CONTEXT.RawValue("q", size), _CONTEXT.Condition()

    @contextlib.contextmanager
    def take(self, size: int) -> Iterator[None]:
        size = min(size, self.size)
        with self.changed:
            self.changed.wait_for(lambda: self.free.value >= size, timeout=300)  # its holder may have been killed
            self.free.value -= size
        try:
            yield
        finally:
            with self.changed:
                self.free.value += size
                self.changed.notify_all()


def _build(layer: Layer, name: str, token_counts: Sequence[int], room: _Room, device: torch.device) -> None:
    shape = layer.shape
    load, inputs = moe_peers.contenders(layer.recipe)[name](layer.checkpoint(device), token_counts)
    torch.cuda.empty_cache()
    activations = 2 * max(token_counts) * shape.top_k * (shape.hidden + shape.width + shape.intermediate)
    with room.take(layer.bytes + activations):
        run = load()
        for tokens in sorted(token_counts, reverse=True):
            run(*inputs(*random_tokens(tokens, shape, device)))
        del run
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _work(tasks: Any, token_counts: Sequence[int], room: _Room) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    torch.set_num_threads(1)
    os.environ.setdefault("HUMMING_MAX_PARALLEL_BUILD_WORKERS", "4")  # or each job starts a compiler on every core
    for layer, name in iter(tasks.get, None):
        began, outcome = time.monotonic(), "built"
        try:
            _build(layer, name, token_counts, room, device)
        except Exception as failure:
            outcome = reason(failure, device)
        torch.cuda.empty_cache()
        print(f"{time.monotonic() - began:4.0f} s  {layer}: {name}: {outcome}", flush=True)


def build(layers: Sequence[Layer], only: Sequence[str], token_counts: Sequence[int], jobs: int, memory: int) -> None:
    """A failure is only printed, since timing meets it again. Triton compiles on one core, so it starts first."""
    work = [(layer, name) for layer in layers for name in moe_peers.contenders(layer.recipe, only)]
    work.sort(key=lambda task: (task[1] != "triton_kernels", task[1] not in moe_peers.OURS))
    tasks, room = _CONTEXT.Queue(), _Room(memory)
    workers = [_CONTEXT.Process(target=_work, args=(tasks, token_counts, room)) for _ in work[:jobs]]
    for task in (*work, *(None for _ in workers)):
        tasks.put(task)
    tasks.cancel_join_thread()
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

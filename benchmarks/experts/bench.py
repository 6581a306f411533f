"""Checks and times the contenders of one layer of experts."""

import contextlib
import functools
import itertools
import math
import os
import statistics
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks.experts import peers
from benchmarks.experts.contender import Contender, Run
from benchmarks.experts.layers import Checkpoint, Recipe, Shape, random_tokens
from mx_kernels.spec.formats import ceil_div
from mx_kernels.tools import timing

DISTINCT_EXPERTS = 5
"""Only so many are drawn and repacked. Their copies are read from memory just as different experts would be."""
ROUTINGS = {"uniform": 0.0, "skewed": 0.5}
"""Under the skew, the busiest of 32 experts gets about 3 times the mean, and the busiest of 128 about 6 times."""
BYTES_PER_MICROSECOND, FLOP_PER_MICROSECOND = 3.1e6, 1.45e9
"""What an H100 sustains, in reads and in FP8 arithmetic."""
GRAPH_MICROSECONDS = 1500
"""A graph that takes this long needs no more calls: its launch is lost in it, and it reads many times L2."""
CHECKED_TOKENS = 4
MAX_ERROR = 0.08
"""Against the recipe's reference or the exact result, since peers round in their own ways. FP8 costs about 0.045."""

Name = TypeVar("Name")
Batch = tuple[Tensor, Tensor, Tensor]
Calls = list[Callable[[], Tensor]]


class ContextLost(Exception):
    """After a kernel's fault, nothing more can run in this process."""


@dataclass(frozen=True)
class Layer:
    model: str
    tp: int
    shape: Shape
    recipe: Recipe

    @property
    def bytes(self) -> int:
        return int(self.shape.experts * self.shape.elements * self.recipe.element_bytes)

    def checkpoint(self, device: torch.device) -> Checkpoint:
        torch.manual_seed(0)
        return Checkpoint.random(self.shape, self.recipe, device, DISTINCT_EXPERTS)

    def limits(self, batches: list[Batch]) -> dict[str, float]:
        """The least microseconds that a call could take."""
        active, elements = statistics.fmean(len(ids.unique()) for _, ids, _ in batches), self.shape.elements
        return {
            "memory": active * elements * self.recipe.element_bytes / BYTES_PER_MICROSECOND,
            "arithmetic": 2 * batches[0][1].numel() * elements / FLOP_PER_MICROSECOND,
        }

    def __str__(self) -> str:
        return f"{self.model} at TP {self.tp}, I = {self.shape.intermediate}: {self.recipe}"


def reason(failure: Exception, device: torch.device) -> str:
    """Raises ``ContextLost`` if the GPU did not survive."""
    text = f"{type(failure).__name__}: {' '.join(str(failure).split()):.300}"
    try:
        torch.rand(1, device=device).item()  # a failed capture can leave the generator unusable too
    except RuntimeError:
        raise ContextLost(text) from failure
    return text


def _room(device: torch.device) -> float:
    """Bytes for weights. The rest is left for activations."""
    return 0.7 * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else torch.inf


def _calls(runs: list[Run], batches: Sequence[tuple[Any, ...]]) -> Calls:
    return [functools.partial(run, *batch) for batch, run in zip(batches, itertools.cycle(runs))]


class Bench:
    """One that fails gets NaN and a reason, and the others go on. Weights are not laid out until they are timed.

    ``state`` is told who is running in each process, by its id. Under ``(layer, name)`` it names those that ended one.
    """

    def __init__(
        self,
        layer: Layer,
        device: torch.device,
        only: Sequence[str] | None,
        token_counts: Sequence[int],
        state: MutableMapping[Any, Any],
    ) -> None:
        self.layer, self.device, self.state, self.checkpoint = layer, device, state, layer.checkpoint(device)
        self.copies = min(8, ceil_div(timing.COLD_BYTES, layer.bytes))
        builders = peers.contenders(layer.recipe, only)
        self.names = list(builders)
        self.skipped = {name: state[layer, name] for name in builders if (layer, name) in state}
        self.contenders: dict[str, Contender] = {}
        for name in (each for each in builders if each not in self.skipped):
            with self.attempt([name], self.skipped):
                self.contenders[name] = builders[name](self.checkpoint, token_counts)
        self.loaded: dict[str, list[Run]] = {}

    @functools.cached_property
    def at_once(self) -> int:
        return max(1, int(min(len(self.names), _room(self.device) / (self.copies * self.layer.bytes))))

    @contextlib.contextmanager
    def attempt(self, names: list[str], skipped: dict[str, str]) -> Iterator[None]:
        self.state[os.getpid()] = [(self.layer, name) for name in names]
        try:
            yield
            torch.ones(1, device=self.device).item()
        except Exception as failure:
            skipped |= dict.fromkeys(names, reason(failure, self.device))
        self.state[os.getpid()] = None

    def batches(self, tokens: int, routing: str = "uniform") -> list[Batch]:
        """Each is routed anew, so that successive calls read other experts."""
        draw = functools.partial(random_tokens, tokens, self.layer.shape, self.device, skew=ROUTINGS[routing])
        first = draw()
        enough = math.ceil(GRAPH_MICROSECONDS / max(self.layer.limits([first]).values()))
        return [first, *(draw() for _ in range(max(self.copies, min(enough, 16 if tokens <= 32 else 3)) - 1))]

    def checker(self, batch: Batch) -> Callable[[Tensor], None]:
        """Raises if a result for this batch is wrong. It may have padding."""
        sample = slice(None, None, ceil_div(len(batch[0]), CHECKED_TOKENS))
        x, ids, weights = (each[sample] for each in batch)
        given = x, ids % len(self.checkpoint.down), weights
        both = torch.stack([self.checkpoint.expected(*given, rounded=True).double(), self.checkpoint.exact(*given)])

        def check(out: Tensor) -> None:
            error = ((out[sample, : x.shape[1]] - both).norm(dim=-1) / both.norm(dim=-1)).mean(1).min().item()
            if not error < MAX_ERROR:
                raise ValueError(f"wrong result: relative error {error:.2g}")

        return check

    @staticmethod
    def time(graphs: dict[Name, Any], calls: int) -> dict[Name, float]:
        return {name: time / calls for name, time in zip(graphs, timing.replay_times([*graphs.values()]), strict=True)}

    def time_all(self, runs: dict[Name, list[Run]], batches: list[Batch]) -> dict[Name, float]:
        """For tuning, where no failure is allowed."""
        check = self.checker(batches[0])
        for run, *_ in runs.values():
            check(run(*batches[0]))
        return self.time({name: timing.capture(_calls(each, batches)) for name, each in runs.items()}, len(batches))

    def _time_together(
        self, names: list[str], batches: list[Batch], check: Callable[[Tensor], None], skipped: dict[str, str]
    ) -> dict[str, float]:
        graphs, calls, times = {}, {}, {}
        for name in names:
            with self.attempt([name], skipped):
                load, inputs, _ = self.contenders[name]
                if name not in self.loaded:
                    self.loaded[name] = [load() for _ in range(self.copies)]
                calls[name] = _calls(self.loaded[name], [inputs(*each) for each in batches])
                for call in calls[name][1 : self.copies]:
                    call()
                check(calls[name][0]())
                graphs[name] = timing.capture(calls[name])
                graphs[name].replay()
        with self.attempt(timed := [name for name in graphs if name not in skipped], skipped):
            times = self.time({name: graphs[name] for name in timed}, len(batches)) if timed else {}
        return times

    def measure(self, batches: list[Batch]) -> dict[str, Any]:
        """A cell of the results. Contenders take turns with as many others as fit in memory."""
        layer, skipped, check = self.layer, dict(self.skipped), self.checker(batches[0])
        names = [name for name in self.contenders if name not in skipped]
        times: dict[str, float] = {}
        for start in range(0, len(names), self.at_once):
            times |= self._time_together(names[start : start + self.at_once], batches, check, skipped)
            if len(names) > self.at_once:
                self.loaded.clear()
                torch.cuda.empty_cache()  # a capture cannot take memory back from the allocator's cache
        ours = next((times[name] for name in peers.OURS if name in times), None)
        peer = min(times.keys() - peers.OURS.keys(), key=times.__getitem__, default=None)
        limits = layer.limits(batches)
        return {
            "model": layer.model,
            "tp": layer.tp,
            "intermediate": layer.shape.intermediate,
            "recipe": str(layer.recipe),
            "tokens": len(batches[0][0]),
            "microseconds": {name: round(times[name], 2) if name in times else None for name in self.names},
            "skipped": skipped,
            "limit": round(max(limits.values()), 2),
            "limited_by": max(limits, key=limits.__getitem__),
            "best_peer": peer,
            "ratio": round(times[peer] / ours, 3) if peer and ours else None,
        }

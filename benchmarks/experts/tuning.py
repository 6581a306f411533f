"""Measures every tile of both grouped GEMMs on one layer, for a tuning table."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.experts.contender import Run
from benchmarks.experts.layers import Checkpoint
from mx_kernels.backends.hopper.cutlass import grouped as cutlass
from mx_kernels.backends.triton import grouped as triton
from mx_kernels.ops import moe as ops
from mx_kernels.plan import options, tuning
from mx_kernels.tools import tuner

Choice = tuple[str, Any]
"""A backend and one of its tiles, or None for whichever its rule picks."""


class Sweep:
    def __init__(self, checkpoint: Checkpoint, copies: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.copies = [checkpoint.prepare(strict=True) for _ in range(copies)]
        self.layer = ops.layer_of(x, self.copies[0], ids, weights, gating=checkpoint.shape.gating)
        backends = {"cutlass": cutlass.Gemm, "triton": triton.Gemm}
        self.gemms = {name: each(self.layer, options.resolve(), x.device) for name, each in backends.items()}
        self.losses: dict[int, dict[Choice, float]] = defaultdict(lambda: defaultdict(float))
        """By bucket of tokens per expert, each choice's times over the best, summed over batch sizes."""

    def _runner(self, name: str, tile: Any, copy: int) -> Run:
        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            out = torch.empty_like(x)
            self.gemms[name].run(tile, ops.call_of(out, x, self.copies[copy], ids, weights, None))
            return out

        return run

    def measure(self, tokens: int, time: Callable[[dict[Choice, list[Run]]], dict[Choice, float]]) -> str:
        m = self.layer.tokens_per_expert(tokens)
        choices = [(name, tile) for name, each in self.gemms.items() for tile in each.candidates(m)]
        times = time({choice: [self._runner(*choice, copy) for copy in range(len(self.copies))] for choice in choices})
        rules = {(name, None): times[name, each.default(m)] for name, each in self.gemms.items()}
        for choice, each in (times | rules).items():
            self.losses[tuning.bucket(m)][choice] += each / min(times.values())
        return "  ".join(f"{name}/{tile.tokens} {each:.1f}" for (name, tile), each in times.items())

    def _fastest(self, m: int, name: str) -> tuner.Timing:
        tiles = [None, *self.gemms[name].candidates(m)]
        return tuner.fastest(tiles, [self.losses[m][name, tile] for tile in tiles])

    def save(self, table: tuning.Table, path: Path) -> None:
        problem = self.layer
        results = {m: {name: self._fastest(m, name) for name in self.gemms} for m in self.losses}
        tuner.record(path, table, (problem.weights, problem.n, problem.k), results)

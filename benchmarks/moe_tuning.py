"""Measures every tile of both grouped GEMMs on one layer, for a tuning table."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.moe_layers import Checkpoint
from benchmarks.moe_peers import Run
from mx_kernels import options, tuning
from mx_kernels.moe import ops, reference
from mx_kernels.moe.layer import Routing
from mx_kernels.moe.pipeline import Pipeline
from mx_kernels.tuner import MARGIN

Choice = tuple[str, Any]
"""A backend and one of its tiles."""


class Sweep:
    def __init__(self, checkpoint: Checkpoint, copies: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self.copies = [checkpoint.prepare(strict=True) for _ in range(copies)]
        self.layer = ops.layer_of(x, Routing(ids, weights, None), self.copies[0], False, reference.SILU)
        self.pipelines = {
            name: Pipeline(self.layer, options.resolve(gemm_backend=name), x.device) for name in ("cutlass", "triton")
        }
        self.losses: dict[int, dict[Choice, float]] = defaultdict(lambda: defaultdict(float))
        """By bucket of tokens per expert, each choice's times over the best, summed over batch sizes."""

    def _runner(self, name: str, tile: Any, copy: int) -> Run:
        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            out, pipeline = torch.empty_like(x), self.pipelines[name]
            pipeline.run(pipeline.gemms[name], tile, x, Routing(ids, weights, None), self.copies[copy], out)
            return out

        return run

    def measure(self, tokens: int, time: Callable[[dict[Choice, list[Run]]], dict[Choice, float]]) -> str:
        m = tuning.bucket(self.pipelines["triton"].tokens_per_expert(tokens))
        choices = [(name, tile) for name, each in self.pipelines.items() for tile in each.gemms[name].candidates(m)]
        times = time({choice: [self._runner(*choice, copy) for copy in range(len(self.copies))] for choice in choices})
        for choice, each in times.items():
            self.losses[m][choice] += each / min(times.values())
        return "  ".join(f"{name}/{tile.tokens} {each:.1f}" for (name, tile), each in times.items())

    def entry(self) -> tuning.Entry:
        def best(m: int, name: str) -> Choice:
            losses, rule = self.losses[m], (name, self.pipelines[name].gemms[name].default(m))
            return min(
                (each for each in losses if each[0] == name), key=lambda each: losses[each] * MARGIN ** (each != rule)
            )

        def chosen(cut: int) -> dict[int, Choice]:
            return {m: best(m, "triton" if m <= cut else "cutlass") for m in self.losses}

        cut = min([0, *self.losses], key=lambda cut: sum(self.losses[m][each] for m, each in chosen(cut).items()))
        entry = tuning.Entry(cut)
        for m, (name, tile) in chosen(cut).items():
            if tile != self.pipelines[name].gemms[name].default(m):
                entry.tiles.setdefault(name, {})[m] = dataclasses.asdict(tile)
        return entry

    def save(self, table: tuning.Table, path: Path) -> None:
        problem = self.layer.problem
        table.entries[problem.weights, problem.n, problem.k] = self.entry()
        tuning.write(path, table)

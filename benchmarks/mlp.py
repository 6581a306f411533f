"""Times MLP blocks against Marlin, Humming and quack, under CUDA-graph replay with cold weights.

Run it from the repository's root: python -m benchmarks.mlp
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks import blocks, mlp_report
from benchmarks.blocks import Case
from fusion_passes.cli import arguments, models, projections
from mx_kernels.spec import formats
from mx_kernels.tools import timing

MODELS = {"llama-8b": (4096, 14336), "llama-70b": (8192, 28672), "llama-70b-tp8": (8192, 3584)}
MS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
MAX_ERROR = 0.08
"""Against unquantized activations. Quantizing them to FP8 twice costs about 0.045."""


def wrong(out: Tensor, exact: Tensor) -> str | None:
    error = ((out.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
    return None if error < MAX_ERROR else f"wrong result: relative error {error:.2g}"


class Bench:
    """The contenders of one case. One that fails is left out of the cells concerned, with the reason."""

    def __init__(self, case: Case, names: Sequence[str], ms: Sequence[int], cold: bool = True) -> None:
        torch.manual_seed(0)
        torch._dynamo.reset()
        self.case, device = case, torch.device("cuda")
        weights, gain = (
            blocks.random_weights(case, device),
            torch.ones(case.hidden, device=device, dtype=torch.bfloat16),
        )
        self.inputs = torch.randn(2, max(ms), case.width, device=device, dtype=torch.bfloat16)
        self.compute_exact = functools.partial(blocks.exact, case, weights, gain, *self.inputs)
        size = sum(payload.numel() for payload, _ in weights.values())
        copies = min(64, formats.ceil_div(timing.COLD_BYTES, size)) if cold else 1
        self.runs: dict[str, list[blocks.Run]] = {}
        self.skipped: dict[str, str] = {}
        for name in names:
            try:
                self.runs[name] = blocks.build(name, weights, gain, copies)
            except Exception as failure:
                self.skipped[name] = f"{failure!r:.200}"

    @functools.cached_property
    def exact(self) -> Tensor:
        return self.compute_exact()

    def operands(self, m: int) -> list[Tensor]:
        """M is symbolic, as in a server."""
        operands = [each[:m].clone() for each in self.inputs]
        for each in operands:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return operands

    def check(self, m: int) -> dict[str, str]:
        """Why each contender that cannot be timed at this M cannot."""
        skipped, operands = dict(self.skipped), self.operands(m)
        for name, runs in self.runs.items():
            try:
                reason = wrong(runs[-1](*operands)[0], self.exact[:m])
            except Exception as failure:
                reason = f"{failure!r:.200}"
            if reason:
                skipped[name] = reason
        return skipped

    def measure(self, m: int, repeats: int) -> dict[str, Any]:
        skipped, operands = self.check(m), self.operands(m)
        calls = {
            name: [functools.partial(run, *operands) for run in runs]
            * formats.ceil_div(12 if m <= 256 else 3, len(runs))
            for name, runs in self.runs.items()
            if name not in skipped
        }
        times = timing.replay_times([timing.capture(each) for each in calls.values()], repeats)
        return {
            "model": self.case.model,
            "weights": self.case.weights,
            "part": self.case.part,
            "m": m,
            "microseconds": {name: round(time / len(calls[name]), 2) for name, time in zip(calls, times, strict=True)},
            "skipped": skipped,
        }


def configure() -> None:
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def compile_ahead(case: Case, name: str, ms: Sequence[int]) -> None:
    """Fills the contender's compile caches on disk."""
    configure()
    bench = Bench(case, [name], ms, cold=False)
    for m, run in itertools.product(ms, bench.runs.get(name, ())):
        with contextlib.suppress(Exception):  # `check` meets it again, and reports it
            run(*bench.operands(m))
    del bench
    torch.cuda.empty_cache()


def mlp_sizes(model: str, tp: int) -> tuple[int, int]:
    shapes = projections.of_config(models.load_config(model), tp)
    if "down" not in shapes:
        raise ValueError(f"{model} has experts and no intermediate_size, so there is no dense MLP to time")
    return shapes["down"]


def cases(args: argparse.Namespace) -> list[Case]:
    sizes = {model: MODELS.get(model) or mlp_sizes(model, args.tp) for model in args.model}
    return [Case(model, *sizes[model], *rest) for model in sizes for rest in itertools.product(args.weights, args.part)]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list(MODELS), help=f"{', '.join(MODELS)} or a Hugging Face model")
    parser.add_argument("--tp", type=arguments.positive, default=1, help="tensor-parallel size of a Hugging Face model")
    parser.add_argument("--weights", nargs="+", choices=list(formats.FORMATS), default=list(formats.FORMATS))
    parser.add_argument("--part", nargs="+", choices=list(blocks.PARTS), default=["block"])
    parser.add_argument("--m", nargs="+", type=arguments.positive, default=MS)
    parser.add_argument("--only", nargs="+", choices=blocks.CONTENDERS, default=blocks.CONTENDERS)
    parser.add_argument("--repeats", type=arguments.positive, default=7, help="turns of which a time is the median")
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile before any timing; 0 for none")
    parser.add_argument("--output", type=Path, default=Path("results/mlp.json"), help="the plot goes beside it")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    work, ms = cases(args), sorted(set(args.m), reverse=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    if args.jobs:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            jobs = [pool.submit(compile_ahead, case, name, ms) for name in reversed(args.only) for case in work]
            for job in tqdm(jobs, "compiling"):
                job.result()
    configure()
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cells": []}
    with tqdm(desc="timing", total=len(work) * len(ms)) as progress:
        for case in work:
            bench = Bench(case, args.only, ms)
            for m in ms:
                results["cells"].append(bench.measure(m, args.repeats))
                args.output.write_text(json.dumps(results, indent=1))
                progress.update()
            del bench
            torch.cuda.empty_cache()
    print(mlp_report.text(results))
    mlp_report.plot(results, args.output.with_suffix(".svg"))


if __name__ == "__main__":
    main()

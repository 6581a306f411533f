"""Times MLP blocks against the kernels that vLLM runs, under CUDA-graph replay with cold weights.

Run it from the repository's root: python -m benchmarks.mlp
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from tqdm import tqdm

from benchmarks import arguments, mlp_report, peers
from benchmarks.dense import blocks
from benchmarks.dense.blocks import Case
from benchmarks.experts.build import CONTEXT, DRAWN_ROWS, share_the_cores
from fusion_passes.catalog import configs, projections
from mx_kernels.spec import formats
from mx_kernels.tools import timing

MODELS = {
    "llama-8b": (4096, 14336),
    "llama-70b": (8192, 28672),
    "llama-70b-tp8": (8192, 3584),
    "qwen2.5-7b": (3584, 18944),
    "phi-4": (5120, 17920),
    "qwen3-32b": (5120, 25600),
}
"""Hidden and intermediate sizes. The shipped tuning table has only Llama's."""
MS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
MAX_ERROR = 0.08
"""Against unquantized activations. Quantizing them to FP8 twice costs about 0.045."""


def wrong(out: Tensor, exact: Tensor) -> str | None:
    error = ((out.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
    return None if error < MAX_ERROR else f"wrong result: relative error {error:.2g}"


def least_calls(m: int) -> int:
    """In one timed graph. Short calls need more, to outweigh the replay's own cost."""
    return 12 if m <= 256 else 3


class Bench:
    """The contenders of one case. One that fails is left out of the cells concerned, with the reason."""

    def __init__(self, case: Case, names: Sequence[str], ms: Sequence[int], cold: bool = True) -> None:
        torch.manual_seed(0)
        torch._dynamo.reset()
        self.case, device = case, torch.device("cuda")
        weights, gain = (
            blocks.random_weights(case, device, None if cold else DRAWN_ROWS),
            torch.ones(case.hidden, device=device, dtype=torch.bfloat16),
        )
        self.inputs = torch.randn(2, max(ms), case.width, device=device, dtype=torch.bfloat16)
        self.compute_exact = functools.partial(blocks.exact, case, weights, gain, *self.inputs)
        size = sum(payload.numel() for payload, *_ in weights.values())
        copies = timing.cold_copies(size) if cold else 1
        self.runs: dict[str, list[blocks.Run]] = {}
        self.skipped: dict[str, str] = {}
        for name in case.contenders(names):
            try:
                self.runs[name] = blocks.build(case, name, weights, gain, copies)
            except Exception as failure:
                self.skipped[name] = f"{failure!r:.200}"

    @functools.cached_property
    def exact(self) -> list[Tensor]:
        return self.compute_exact()

    def operands(self, m: int) -> list[Tensor]:
        """M is symbolic, as in a server."""
        operands = [each[:m].clone() for each in self.inputs]
        for each in operands:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return operands

    def warm(self, ms: Sequence[int]) -> None:
        """Builds every kernel. ``check`` meets a failure again, and reports it."""
        for m, runs in itertools.product(ms, self.runs.values()):
            with contextlib.suppress(Exception):
                runs[-1](*self.operands(m))
        torch.cuda.empty_cache()

    def check(self, m: int) -> dict[str, str]:
        """Why each contender that cannot be timed at this M cannot."""
        skipped, operands = dict(self.skipped), self.operands(m)
        for name, runs in self.runs.items():
            try:
                out = runs[-1](*operands)[0]
                reasons = [wrong(out, each[:m]) for each in self.exact]
                reason = reasons[0] if all(reasons) else None
            except Exception as failure:
                reason = f"{failure!r:.200}"
            if reason:
                skipped[name] = reason
        return skipped

    def measure(self, m: int, repeats: int) -> dict[str, Any]:
        skipped, operands = self.check(m), self.operands(m)
        calls = {
            name: [functools.partial(run, *operands) for run in runs] * formats.ceil_div(least_calls(m), len(runs))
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


def configure(ms: Sequence[int]) -> None:
    share_the_cores()
    torch.set_grad_enabled(False)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    torch._inductor.config.compile_threads = 1
    with contextlib.suppress(ImportError, AttributeError):  # Humming is then skipped, or builds all its kernels
        peers.build_few_humming_kernels(ms)


def compile_ahead(tasks: Sequence[tuple[Case, str]], ms: Sequence[int]) -> None:
    """Fills these contenders' compile caches on disk. Marlin and Humming build all their kernels at the first call."""
    for case, name in tasks:
        sizes = [min(ms)] if name.startswith(("Marlin", "Humming")) else ms
        Bench(case, [name], sizes, cold=False).warm(sizes)
        torch.cuda.empty_cache()


def build(work: Sequence[Case], names: Sequence[str], ms: Sequence[int], jobs: int) -> None:
    """Marlin's and quack's kernels serve every shape of a format, so one process builds those, and they start first."""
    lanes: dict[object, list[tuple[Case, str]]] = {}
    for case, name in ((each, name) for each in work for name in each.contenders(names)):
        lanes.setdefault((name, case.weights if name in ("Marlin", "quack") else case), []).append((case, name))
    with ProcessPoolExecutor(jobs, CONTEXT, configure, (ms,)) as pool:
        for job in tqdm(
            [pool.submit(compile_ahead, each, ms) for each in sorted(lanes.values(), key=len, reverse=True)]
        ):
            job.result()


def _time_case(case: Case, args: argparse.Namespace, turn: Connection) -> None:
    configure(args.m)
    bench = Bench(case, args.only, args.m)
    bench.warm(args.m)
    turn.send("ready")
    turn.recv()
    for m in args.m:
        turn.send(bench.measure(m, args.repeats))
    os._exit(0)  # the next process is waiting, and Python takes seconds to wind torch down


def time_in_turn(work: Sequence[Case], args: argparse.Namespace, target: Any = _time_case) -> Iterator[dict[str, Any]]:
    """Each case has a process, so that a fault loses no other. They set up at once, and sleep until their turn."""
    started = []
    for case in work:
        ours, theirs = CONTEXT.Pipe()
        (process := CONTEXT.Process(target=target, args=(case, args, theirs))).start()
        theirs.close()
        started.append((case, process, ours))
    for *_, turn in started:
        turn.poll(None)
    for case, process, turn in started:
        try:
            turn.send(turn.recv())
            yield from (turn.recv() for _ in args.m)
        except (EOFError, OSError):
            print(f"{case} FAILED, and has only the cells that came before that", flush=True)
        process.join()


def mlp_sizes(model: str, tp: int) -> tuple[int, int]:
    shapes = projections.of_config(configs.load_config(model), tp)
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
    parser.add_argument("--weights", nargs="+", choices=blocks.FORMATS, default=blocks.FORMATS)
    parser.add_argument("--part", nargs="+", choices=list(blocks.PARTS), default=["block"])
    parser.add_argument("--m", nargs="+", type=arguments.positive, default=MS)
    parser.add_argument("--only", nargs="+", choices=blocks.CONTENDERS, default=blocks.CONTENDERS)
    parser.add_argument("--repeats", type=arguments.positive, default=7, help="turns of which a time is the median")
    parser.add_argument("--jobs", type=int, default=4, help="cases that are set up at once, then timed in turn")
    parser.add_argument("--build-only", action="store_true", help="fill the kernel caches, and time nothing")
    parser.add_argument("--output", type=Path, default=Path("results/mlp.json"), help="the plot goes beside it")
    args = parser.parse_args(argv)
    args.m, args.jobs = sorted(set(args.m), reverse=True), max(1, args.jobs)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    work = cases(args)
    if args.build_only:
        return build(work, args.only, args.m, args.jobs)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cells": []}
    groups = (time_in_turn(work[start : start + args.jobs], args) for start in range(0, len(work), args.jobs))
    for cell in tqdm(itertools.chain.from_iterable(groups), "timing", total := len(work) * len(args.m)):
        results["cells"].append(cell)
        args.output.write_text(json.dumps(results, indent=1))
    if results["cells"]:
        print(mlp_report.text(results))
        mlp_report.plot(results, args.output.with_suffix(".svg"))
    if missing := total - len(results["cells"]):
        sys.exit(f"{missing} cells were not timed")


if __name__ == "__main__":
    main()

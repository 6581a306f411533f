"""Times this checkout's kernels in turn with another's, on the same values: python -m benchmarks.against FOLDER

It fails if a cell is slower by more than the margin, or if the two disagree on a result.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import arguments, mlp
from benchmarks.experts import models as moe_models
from benchmarks.experts.layers import Recipe
from benchmarks.mlp_report import Cell, markdown
from mx_kernels.tools.timing import cold_copies

HERE = Path(__file__).resolve().parents[1]
MLPS = "llama-8b", "llama-70b", "llama-70b-tp8"
EXPERTS = "gpt-oss-20b/1", "Qwen3-30B-A3B/1", "DeepSeek-V3/8", "Llama-4-Maverick-17B-128E-Instruct-FP8/8"
TOKENS = 1, 2, 8, 32, 128, 512, 2048, 8192
FORMATS = "mxfp8", "mxfp4", "nvfp4", "fp8"


class Case(NamedTuple):
    """An MLP block, or a layer of experts with a plain gate and no biases."""

    model: str
    format: str
    hidden: int
    intermediate: int
    experts: int = 0
    top_k: int = 0

    @property
    def copies(self) -> int:
        size = 3 * self.hidden * self.intermediate * (self.experts or 1) * Recipe(self.format).element_bytes
        return cold_copies(int(size))


class Worker:
    """A process that imports one checkout."""

    def __init__(self, checkout: Path, device: str) -> None:
        self.checkout = checkout.resolve()
        self.pipe, theirs = multiprocessing.Pipe()
        path = f"{self.checkout}:{self.checkout / 'kernels'}:{os.environ.get('PYTHONPATH', '')}".removesuffix(":")
        command = sys.executable, "-P", Path(__file__).with_name("against_worker.py"), str(theirs.fileno()), device
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, pass_fds=[theirs.fileno()])
        theirs.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            raise SystemExit(f"the kernels of {self.checkout} failed, with the error above") from None


def ask(workers: Sequence[Worker], method: str, *given: object) -> list[Any]:
    """They work at once."""
    for worker in workers:
        worker.pipe.send((method, given))
    return [worker.answer() for worker in workers]


@contextlib.contextmanager
def sides(other: Path, device: str = "cuda") -> Iterator[list[Worker]]:
    """This checkout's worker, and the other's."""
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(each, device))) for each in (HERE, other)]
        for worker, files in zip(workers, ask(workers, "source"), strict=True):
            if not all(Path(each).is_relative_to(worker.checkout) for each in files):
                raise SystemExit(f"{worker.checkout} is not a checkout of this project: it gave {' and '.join(files)}")
        yield workers


def disagreement(workers: Sequence[Worker], m: int) -> str | None:
    """Also makes this M ready to time."""
    return mlp.wrong(*map(torch.from_numpy, ask(workers, "prepare", m, mlp.least_calls(m))))


def times(workers: Sequence[Worker], repeats: int) -> list[float]:
    """The medians, over turns in the order ABBA, so that both sides meet the same clocks and heat."""
    found: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for turn in range(repeats + 1):
        for worker in workers[:: 1 if turn % 2 else -1]:
            found[worker] += ask([worker], "microseconds")
    return [round(statistics.median(each[1:]), 2) for each in found.values()]


def cells(workers: Sequence[Worker], case: Case, args: argparse.Namespace) -> Iterator[Cell]:
    ask(workers, "load", *case[1:], case.copies, args.dead_columns)
    for m in sorted(args.tokens if case.experts else args.m, reverse=True):
        wrong, (ours, theirs) = disagreement(workers, m), times(workers, args.repeats)
        yield {"model": case.model, "format": case.format, "m": m, "ours": ours, "theirs": theirs, "wrong": wrong}


def report(found: Sequence[Cell], margin: float) -> tuple[str, list[str]]:
    """The table, and a line for each cell that fails."""
    ms, rows, failures = sorted({cell["m"] for cell in found}), {}, []
    for cell in found:
        name, ratio = f"{cell['model']}, {cell['format']}", cell["ours"] / cell["theirs"]
        rows.setdefault(name, dict.fromkeys(ms, ""))[cell["m"]] = f"{ratio:.3f}"
        if reason := cell["wrong"] or (ratio > 1 + margin / 100 and f"{ratio - 1:.1%} slower"):
            failures.append(f"{name}, M = {cell['m']}: {reason}")
    return markdown(["Our time / theirs; M =", *ms], ([name, *row.values()] for name, row in rows.items())), failures


def _shard(text: str) -> tuple[str, int, int, int, int]:
    model, _, tp = text.partition("/")
    if model not in moe_models.MODELS:
        raise argparse.ArgumentTypeError(f"{model!r} is not one of {', '.join(moe_models.MODELS)}")
    try:
        shape = moe_models.shards(model, arguments.positive(tp or "1"))[0]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text, shape.hidden, shape.intermediate, shape.experts, shape.top_k


def cases(args: argparse.Namespace) -> list[Case]:
    """Only experts have FP8."""
    shapes = [*((name, *mlp.MODELS[name]) for name in args.mlp), *args.experts]
    every = (Case(name, format, *sizes) for (name, *sizes), format in itertools.product(shapes, args.formats))
    return [case for case in every if case.experts or case.format != "fp8"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, metavar="FOLDER", help="another checkout, such as `git worktree add` makes")
    parser.add_argument("--mlp", nargs="*", choices=list(mlp.MODELS), default=MLPS)
    parser.add_argument("--experts", nargs="*", type=_shard, default=[*map(_shard, EXPERTS)], metavar="MODEL/TP")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--m", nargs="+", type=arguments.positive, default=mlp.MS, help="an MLP's tokens")
    parser.add_argument("--tokens", nargs="+", type=arguments.positive, default=TOKENS, help="the experts' tokens")
    parser.add_argument("--repeats", type=arguments.positive, default=15, help="turns of which a time is the median")
    parser.add_argument("--margin", type=float, default=2, help="the percentage by which a cell may be slower")
    parser.add_argument("--dead-columns", type=float, default=0, metavar="PERCENT", help="of each weight, set to zero")
    parser.add_argument("--output", type=Path, default=Path("results/against.json"))
    args = parser.parse_args(argv)
    if not (args.other / "kernels" / "mx_kernels").is_dir():
        parser.error(f"{args.other} is not a checkout of this project: it has no kernels/mx_kernels")
    if not 0 <= args.dead_columns < 100:
        parser.error(f"--dead-columns {args.dead_columns} is not a percentage from 0 to under 100")
    if not cases(args):
        parser.error("nothing is left to time: name an MLP with an MX format, or a layer of experts")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args, found = parse(argv), []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with sides(args.other) as workers:
        for case in cases(args):
            found += cells(workers, case, args)
            args.output.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "cells": found}, indent=1))
    table, failures = report(found, args.margin)
    print(f"{torch.cuda.get_device_name()}\n\n{table}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

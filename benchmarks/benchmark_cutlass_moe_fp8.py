"""Times a mixture-of-experts layer on the CUTLASS and Triton grouped GEMMs, beside vLLM's kernels.

Times are microseconds under CUDA-graph replay, with cold weights and each kernel's own sorting and quantization.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

if not __package__:
    sys.path[:1] = [str(Path(__file__).resolve().parents[1] / each) for each in (".", "kernels")]

from benchmarks import moe_peers, moe_tuning
from benchmarks.moe_layers import Checkpoint, Recipe, Shape, random_tokens
from benchmarks.moe_peers import Run
from fusion_passes.cli import arguments
from mx_kernels.build import machine
from mx_kernels.plan import tuning
from mx_kernels.spec import formats
from mx_kernels.tools import timing

MODELS = {
    "Llama-4-Maverick-17B-128E-Instruct-FP8": Shape(experts=128, top_k=1, hidden=5120, intermediate=8192),
    "Mixtral-8x7B-Instruct-v0.1": Shape(experts=8, top_k=2, hidden=4096, intermediate=14336),
    "Qwen3-30B-A3B": Shape(experts=128, top_k=8, hidden=2048, intermediate=768),
    "DeepSeek-V3": Shape(experts=256, top_k=8, hidden=7168, intermediate=2048),
}
BATCH_SIZES = (2, 8, 32, 128, 512, 1024, 4096, 16384)
CHECKED_TOKENS = 4
MAX_ERROR = 0.08
"""Against the recipe's reference. A peer that keeps activations in 16 bits differs from it by about 0.045."""

Name = TypeVar("Name")
Batch = tuple[Tensor, Tensor, Tensor]


def _reason(failure: Exception) -> str:
    return f"{type(failure).__name__}: {' '.join(str(failure).split()):.200}"


class Bench:
    """The contenders of one layer and recipe. One that fails gets NaN and a reason, and the others go on."""

    def __init__(self, shape: Shape, recipe: Recipe, device: torch.device, only: Sequence[str] | None = None) -> None:
        torch.manual_seed(0)
        self.checkpoint, self.device = Checkpoint.random(shape, recipe, device), device
        size = self.checkpoint.gate_up.numel() + self.checkpoint.down.numel()
        self.copies = min(8, formats.ceil_div(timing.COLD_BYTES, size))
        builders = {name: each for name, each in moe_peers.contenders(recipe).items() if not only or name in only}
        self.names = list(builders)
        self.runs: dict[str, list[Run]] = {}
        self.skipped: dict[str, str] = {}
        checkpoints = [self.checkpoint, *(self.checkpoint.clone() for _ in range(1, self.copies))]
        for name, build in builders.items():
            try:
                self.runs[name] = [build(each) for each in checkpoints]
            except Exception as failure:
                self.skipped[name] = _reason(failure)

    def batches(self, tokens: int) -> list[Batch]:
        """Each is routed anew, so that successive calls read other experts."""
        count = max(self.copies, 16 if tokens <= 32 else 3)
        return [random_tokens(tokens, self.checkpoint.shape, self.device) for _ in range(count)]

    def check(self, runs: dict[Name, list[Run]], batch: Batch) -> dict[Name, str]:
        """Why each contender that cannot be timed on this batch cannot."""
        sample = slice(None, None, formats.ceil_div(len(batch[0]), CHECKED_TOKENS))
        expected, reasons = self.checkpoint.expected(*(each[sample] for each in batch)).float(), {}
        for name, (run, *_) in runs.items():
            try:
                error = ((run(*batch)[sample] - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
                if not error < MAX_ERROR:
                    reasons[name] = f"wrong result: relative error {error:.2g}"
            except Exception as failure:
                reasons[name] = _reason(failure)
        return reasons

    @staticmethod
    def time(runs: dict[Name, list[Run]], batches: list[Batch]) -> dict[Name, float]:
        calls = [
            [functools.partial(run, *batch) for batch, run in zip(batches, itertools.cycle(each))]
            for each in runs.values()
        ]
        times = timing.replay_times([timing.capture(each) for each in calls])
        return {name: time / len(batches) for name, time in zip(runs, times, strict=True)}

    def time_all(self, runs: dict[Name, list[Run]], batches: list[Batch]) -> dict[Name, float]:
        if reasons := self.check(runs, batches[0]):
            raise RuntimeError(f"cannot tune: {reasons}")
        return self.time(runs, batches)

    def measure(self, batches: list[Batch]) -> tuple[dict[str, float], dict[str, str]]:
        skipped = self.skipped | self.check(self.runs, batches[0])
        times = self.time({name: each for name, each in self.runs.items() if name not in skipped}, batches)
        return {name: times.get(name, math.nan) for name in self.names}, skipped


def _model(text: str) -> str:
    """With or without its organisation, in any case, and as short as tells it apart."""
    wanted = text.strip().rpartition("/")[2].lower()
    found = [name for name in MODELS if wanted in name.lower()]
    if len(found) != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(MODELS)}")
    return found[0]


def _switch(text: str) -> bool:
    if (word := text.strip().lower()) not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return word in ("true", "1")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = functools.partial(parser.add_argument, nargs="+")
    add("--model", "--models", type=_model, default=list(MODELS)[:1], help=", ".join(MODELS))
    add("--tp-sizes", type=arguments.positive, default=[8])
    add("--batch-size", "--batch-sizes", type=arguments.positive, default=BATCH_SIZES)
    add("--formats", type=arguments.name, choices=["fp8", *formats.FORMATS], default=["fp8"])
    add("--per-act-token-opts", type=_switch, help="FP8: a scale a token, or one fixed scale (default: false)")
    add("--per-out-ch-opts", type=_switch, help="FP8: a scale a weight row, or one an expert (default: false)")
    add("--only", choices=[*moe_peers.OURS, *moe_peers.FP8_PEERS, *moe_peers.MX_PEERS])
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    parser.add_argument(
        "--tune", type=Path, metavar="TABLE", help="also time every tile, and write or extend this table"
    )
    args = parser.parse_args(argv)
    if "fp8" not in args.formats and (args.per_act_token_opts or args.per_out_ch_opts):
        parser.error("--per-act-token-opts and --per-out-ch-opts apply to fp8, which --formats leaves out")
    for model, tp in itertools.product(args.model, args.tp_sizes):
        if (size := MODELS[model].intermediate) % (tp * formats.BLOCK):
            parser.error(f"--tp-sizes {tp} does not split {model}'s {size} columns into multiples of {formats.BLOCK}")
    for path in filter(None, (args.output, args.tune)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    return args


def recipes(args: argparse.Namespace) -> list[Recipe]:
    switches = list(itertools.product(args.per_act_token_opts or [False], args.per_out_ch_opts or [False]))
    return [Recipe(format, *each) for format in args.formats for each in (switches if format == "fp8" else [()])]


def run(args: argparse.Namespace, device: torch.device) -> None:
    table = args.tune and tuning.to_extend(args.tune, machine.device_arch(device), torch.cuda.get_device_name(device))
    cells: list[dict[str, Any]] = []
    for model, tp, recipe in itertools.product(args.model, args.tp_sizes, recipes(args)):
        shape = dataclasses.replace(MODELS[model], intermediate=MODELS[model].intermediate // tp)
        print(f"\n{model} at TP {tp}: {recipe}", flush=True)
        bench, notes = Bench(shape, recipe, device, args.only), {}
        sweep = table and moe_tuning.Sweep(bench.checkpoint, bench.copies, *random_tokens(1, shape, device))
        print(f"{'tokens':>8}" + "".join(f"{name:>14}" for name in bench.names))
        for tokens in args.batch_size:
            batches = bench.batches(tokens)
            times, skipped = bench.measure(batches)
            tiles = "   | " + sweep.measure(tokens, functools.partial(bench.time_all, batches=batches)) if sweep else ""
            print(
                f"{tokens:8}" + "".join(f"{each:14.1f}".replace("nan", "NaN") for each in times.values()) + tiles,
                flush=True,
            )
            notes |= dict.fromkeys(skipped.items())
            timed = {name: None if name in skipped else round(each, 2) for name, each in times.items()}
            cells.append(
                {
                    "model": model,
                    "tp": tp,
                    "recipe": str(recipe),
                    "tokens": tokens,
                    "microseconds": timed,
                    "skipped": skipped,
                }
            )
            if args.output:
                args.output.write_text(
                    json.dumps({"gpu": torch.cuda.get_device_name(device), "cells": cells}, indent=1)
                )
        for name, reason in notes:
            print(f"NaN for {name}: {reason}")
        if sweep:
            sweep.save(table, args.tune)
        del bench, sweep, batches
        torch.cuda.empty_cache()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, microseconds")
    run(args, torch.device("cuda", torch.cuda.current_device()))


if __name__ == "__main__":
    main()

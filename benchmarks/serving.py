"""Serving speed in vLLM, stock against ours: python -m benchmarks.serving --help

Every run is a fresh engine in its own process. Several may start at once, but the others are idle while one is timed.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import engines
from benchmarks.engines import MEASURES, SIDES, Job
from benchmarks.random_models import MODELS
from benchmarks.servers import tail

LETTERS = {"A": "stock", "B": "ours"}
STEP_GIB = 2.5
"""What an engine's graphs and activations take, beside its KV cache."""


class Run:
    """One engine, as the parent process sees it."""

    def __init__(self, number: int, job: Job, arguments: argparse.Namespace) -> None:
        self.job, self.began = job, time.monotonic()
        self.label = f"{number}-{job.name}-{job.side}{'-eager' * job.eager}"
        self.result: dict[str, Any] = {"model": job.name, "side": job.side, "eager": job.eager}
        self.log = arguments.output / f"{self.label}.log"
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=engines.serve, args=(job, arguments, theirs, self.log))
        self.process.start()
        theirs.close()

    def tell(self, word: str) -> None:
        with contextlib.suppress(OSError):  # `until` finds that it has gone
            self.pipe.send(word)

    def until(self, key: str, deadline: float) -> None:
        """Collects figures until the engine reports ``key``. A failure is recorded, and ends only this run."""
        try:
            while not self.result.keys() & {key, "error"}:
                if not self.pipe.poll(max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"timed out before it was {key}")
                self.result |= (news := self.pipe.recv())
                for name, each in news.items():
                    shown = "\n    ".join(["", *each]) if isinstance(each, list) else each
                    print(f"[{time.monotonic() - self.began:4.0f} s] {self.label} {name}: {shown}", flush=True)
        except (EOFError, OSError) as error:
            self.result["error"] = str(error) or "the engine exited"
            print(f"{self.label} FAILED: {self.result['error']}\n{tail(self.log)}", flush=True)
            self.stop()

    def stop(self) -> None:
        import psutil

        if self.process.is_alive():
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
            self.process.kill()
        self.process.join()


def plan(arguments: argparse.Namespace, scratch: Path) -> list[Job]:
    """A side is run on each model that it applies to. Plain FP8 is run once, for both of Llama's formats."""
    sides = [(word.removesuffix("-eager"), word.endswith("-eager")) for word in arguments.sides]
    if model := arguments.model:
        return [Job(Path(model).name, model, *each, None, arguments.kv_cache_gib) for each in sides if each[0] != "fp8"]
    jobs = []
    for shapes, (side, eager) in itertools.product(arguments.shapes, sides):
        llama = [] if "humming" in side else ["bf16"] if side == "fp8" else arguments.formats
        for name in llama if shapes == "llama-8b" else [] if side == "fp8" else [shapes]:
            share = 0.1 if eager else 1 if "output" in arguments.measures else 0.4
            kv_gib = arguments.kv_cache_gib or MODELS[name].kv_gib * share * max(1, arguments.length / 1024)
            jobs.append(Job(name, str(scratch / name), side, eager, MODELS[name], kv_gib))
    return sorted(jobs, key=lambda job: list(MODELS).index(job.name))


def waves(jobs: list[Job], together: int, gpu_gib: float) -> Iterator[list[Job]]:
    """Engines that can all be loaded while any one of them has its KV cache."""
    wave: list[Job] = []
    for job in jobs:
        resident = sum(each.random.resident_gib for each in (*wave, job) if each.random)
        needed = resident + max(each.kv_gib or 0 for each in (*wave, job)) + STEP_GIB
        if wave and (len(wave) == together or needed > gpu_gib):
            yield wave
            wave = []
        wave.append(job)
    yield wave


def time_in_turn(runs: list[Run], timeout: float) -> Iterator[Run]:
    """Yields each run as it ends. As many as have room for their KV caches warm up at once."""
    for run in runs:
        run.until("compiled", run.began + timeout)
    yield from [run for run in runs if "error" in run.result]
    waiting = [run for run in runs if "error" not in run.result]
    while waiting:
        group = [waiting.pop(0)]
        group[0].tell("free")
        group[0].until("free", time.monotonic() + timeout)
        free = group[0].result.pop("free", 0) / 2**30
        while waiting and sum((run.job.kv_gib or math.inf) + STEP_GIB for run in (*group, waiting[0])) < free:
            group.append(waiting.pop(0))
        for run in group:
            run.tell("warm")
        for run in group:
            run.until("warm", time.monotonic() + timeout)
        for run in group:
            run.tell("measure")
            run.until("done", time.monotonic() + timeout)
            run.stop()
            yield run


def table(results: list[dict[str, Any]]) -> str:
    """Means over each side's runs. A ratio is above 1 where ours is better than the best on the same checkpoint."""
    cells: dict[tuple[str, str], dict[str, list[float]]] = {}
    for result in results:
        for name, figure in result.items():
            if isinstance(figure, float):
                cells.setdefault((result["model"], name), {}).setdefault(result["side"], []).append(figure)
    sides = [side for side in SIDES if any(result["side"] == side for result in results)]
    header = ["Model", "Measure", *(side.capitalize() for side in sides), "Ratio", *["To FP8"] * ("fp8" in sides)]
    rows = [header, ["---"] * len(header)]
    for (model, name), found in cells.items():
        if model == "bf16" and cells.keys() & {("mxfp8", name), ("mxfp4", name)}:
            continue
        found = found | (cells.get(("bf16", name), {}) if model in ("mxfp8", "mxfp4") else {})
        means, power = {side: statistics.mean(each) for side, each in found.items()}, 1 if "tok/s" in name else -1
        ratios = {side: (means["ours"] / mean) ** power for side, mean in means.items() if "ours" in means}
        least = min((each for side, each in ratios.items() if side not in ("ours", "fp8")), default=None)
        shown = [f"{means[side]:,.{0 if power > 0 else 2}f}" if side in means else "" for side in sides]
        shown += [f"{each:.2f}x" if each else "" for each in (least, *[ratios.get("fp8")] * ("fp8" in sides))]
        rows.append([model, name, *shown])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", help="an MX checkpoint, in place of --shapes")
    add("--shapes", nargs="+", choices=["llama-8b", "gpt-oss-20b"], default=["llama-8b"], help="with random weights")
    add("--formats", nargs="+", choices=["mxfp8", "mxfp4"], default=["mxfp8", "mxfp4"], help="of llama-8b")
    add("--order", default="ABBA", help="the runs of each model: A is stock and B is ours")
    add(
        "--sides",
        nargs="+",
        choices=[*SIDES, *(f"{side}-eager" for side in SIDES)],
        help="the runs of each model, in place of --order. Humming's are for experts, fp8 is for llama-8b, and an "
        "eager one times only decode",
    )
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, help="weight memory is always given")
    add("--together", type=int, default=1, help="how many engines start at once; for --shapes, as memory allows")
    add("--kv-cache-gib", type=float, help="for --shapes what the measures need, and otherwise vLLM's choice")
    add("--length", type=int, default=1024, help="tokens in each prompt, and in each long reply")
    add("--repeats", type=int, default=2, help="prefill and decode take the best of this many")
    add("--engine", default="{}", help="more arguments for vllm.LLM, as JSON")
    add("--few-humming-kernels", action="store_true", help="for --shapes, Humming builds only the timed steps' kernels")
    add("--profile", nargs="*", choices=list(SIDES), help="also list the busiest GPU kernels, of these sides or of all")
    add("--timeout", type=float, default=900, help="seconds for engines to compile, or one to measure")
    add("--output", type=Path, default=Path("serving-results"), help="a folder for JSON and logs")
    arguments = parser.parse_args(argv)
    if not arguments.order or set(arguments.order) - LETTERS.keys():
        parser.error(f"--order {arguments.order!r} is not a string of A and B")
    if min(arguments.together, arguments.length, arguments.repeats) < 1:
        parser.error("--together, --length and --repeats must be 1 or more")
    if arguments.model and arguments.together > 1 and not arguments.kv_cache_gib:
        parser.error("--together needs --kv-cache-gib, since engines that share a GPU cannot size their own caches")
    arguments.sides = arguments.sides or [LETTERS[letter] for letter in arguments.order]
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = plan(arguments, Path(scratch))
        if unused := {word.removesuffix("-eager") for word in arguments.sides} - {job.side for job in jobs}:
            sys.exit(f"--sides {' '.join(sorted(unused))} applies to none of the models")
        if not torch.cuda.is_available():
            sys.exit("this benchmark needs a GPU")
        arguments.output.mkdir(parents=True, exist_ok=True)
        for name in {job.name for job in jobs if job.random}:
            MODELS[name].write(Path(scratch, name))
        for wave in waves(jobs, arguments.together, torch.cuda.get_device_properties(0).total_memory / 2**30):
            runs = [Run(number, job, arguments) for number, job in enumerate(wave, len(results))]
            try:
                for run in time_in_turn(runs, arguments.timeout):
                    results.append(run.result)
                    (arguments.output / "serving.json").write_text(json.dumps(results, indent=1))
            finally:
                for run in runs:
                    run.stop()
    print(table(results))
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())

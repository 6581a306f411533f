"""Serving speed in vLLM, stock against ours: python -m benchmarks.serving --help

Every run is a fresh engine. Several may start at once, but the others are idle while one is timed. After a lone "+"
comes another group of runs, with its own --shapes, --formats, --sides or --order, and --measures.
The weights are random. For a model of your own, use `mx-fusion compare`.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import serving_report
from benchmarks.serving import engines
from benchmarks.serving.engines import MEASURES, SIDES, Job
from benchmarks.serving.models import LLAMA_FORMATS, MODELS
from fusion_passes.compare.launch import kill_session
from fusion_passes.compare.server import QUIET, tail

LETTERS = {"A": "stock", "B": "ours"}
OF_A_GROUP = ("shapes", "formats", "order", "sides", "measures")
STEP_GIB = 2.5
"""What an engine's graphs and activations take, beside its KV cache."""
KV_SHARES = {"output": 1, "sweep": 0.5, "prefill": 0.4, "first-token": 0.4, "decode": 0.2}
"""Of a model's ``kv_gib``, what each measure needs."""


class Run:
    """One engine, as the parent process sees it."""

    def __init__(self, number: int, job: Job) -> None:
        self.job, self.began = job, time.monotonic()
        self.label = f"{number}-{job.name}-{job.side}{'-eager' * job.eager}"
        self.result: dict[str, Any] = {"model": job.name, "side": job.side, "eager": job.eager}
        self.log = job.arguments.output / f"{self.label}.log"
        context = multiprocessing.get_context("spawn" if job.arguments.in_process else "fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=engines.serve, args=(job, theirs, self.log))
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
        if "error" in self.result and not self.pipe.closed:
            print(f"{self.label} FAILED: {self.result['error']}\n{tail(self.log, 40)}", flush=True)
            self.stop()

    def stop(self) -> None:
        """Returns once its memory is free."""
        if self.pipe.closed:
            return
        self.process.kill()
        kill_session(self.process.pid)
        self.process.join()
        self.pipe.close()


def plan(arguments: argparse.Namespace, scratch: Path) -> list[Job]:
    """A side is run on each model that it applies to. Plain FP8 is run once, for all of Llama's formats."""
    sides = [(word.removesuffix("-eager"), word.endswith("-eager")) for word in arguments.sides]
    jobs = []
    for shapes, (side, eager) in itertools.product(arguments.shapes, sides):
        llama = [] if "humming" in side else ["bf16"] if side == "fp8" else arguments.formats
        for name in llama if shapes == "llama-8b" else [] if side == "fp8" else [shapes]:
            share = max(KV_SHARES[each] for each in (["decode"] if eager else arguments.measures))
            kv_gib = arguments.kv_cache_gib or MODELS[name].kv_gib * share * max(1, arguments.length / 1024)
            jobs.append(Job(name, str(scratch / name), side, eager, MODELS[name], kv_gib, arguments))
    return sorted(jobs, key=lambda job: list(MODELS).index(job.name))


def _resident(jobs: list[Job]) -> float:
    return sum(job.random.resident_gib for job in jobs)


def waves(jobs: list[Job], together: int, gpu_gib: float) -> list[list[Job]]:
    """Engines that can all be loaded at once. Each finds room for its KV cache when those before it have ended."""
    found: list[list[Job]] = []
    for job in jobs:
        for wave in (each for each in found if len(each) < together):
            more = sorted([*wave, job], key=lambda each: each.kv_gib)
            if all(_resident(more[at:]) + each.kv_gib + STEP_GIB <= gpu_gib for at, each in enumerate(more)):
                wave[:] = more
                break
        else:
            found.append([job])
    return found


def _next_group(waiting: list[Run], free_gib: float) -> list[Run]:
    """Takes from ``waiting`` the first, and as many more as have room for their KV caches, and has them warm up."""
    needs = itertools.accumulate(run.job.kv_gib + STEP_GIB for run in waiting)
    group = [waiting.pop(0) for _ in range(max(1, sum(each < free_gib for each in needs)))]
    for run in group:
        run.tell("warm")
    return group


def time_in_turn(runs: list[Run], timeout: float, spare_gib: float) -> Iterator[Run]:
    """Yields each run as it ends. Those with room from the start warm up without waiting for the others to compile."""
    waiting = list(runs)
    group = _next_group(waiting, spare_gib)
    for run in waiting:
        run.until("compiled", run.began + timeout)
    yield from [run for run in waiting if "error" in run.result]
    waiting = [run for run in waiting if "error" not in run.result]
    while True:
        for run in group:
            run.until("warm", time.monotonic() + timeout)
        for run in group:
            run.tell("measure")
            run.until("done", time.monotonic() + timeout)
            run.stop()
            yield run
        if not waiting:
            return
        waiting[0].tell("free")
        waiting[0].until("free", time.monotonic() + timeout)
        group = _next_group(waiting, waiting[0].result.pop("free", 0) / 2**30)


def parse(argv: list[str] | None, first: argparse.Namespace | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--shapes", nargs="+", choices=["llama-8b", "gpt-oss-20b"], default=["llama-8b"], help="with random weights")
    add("--formats", nargs="+", choices=LLAMA_FORMATS, default=["mxfp8", "mxfp4"], help="of llama-8b")
    add("--order", default="ABBA", help="the runs of each model: A is stock and B is ours")
    add(
        "--sides",
        nargs="+",
        choices=[*SIDES, *(f"{side}-eager" for side in SIDES)],
        help="the runs of each model, in place of --order. Humming's are for experts, fp8 is for llama-8b, "
        "ours-quantize sets MX_FUSION_QUANTIZE=attention,head, ours-no-X sets MX_FUSION_DISABLE=X, "
        "and an eager one times only decode",
    )
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, help="weight memory is always given")
    add("--together", type=int, default=1, help="how many engines start at once, as memory allows")
    add("--kv-cache-gib", type=float, help="each engine's; unless given, what its measures need")
    add("--length", type=int, default=1024, help="tokens in each prompt, and in each long reply")
    add("--repeats", type=int, default=2, help="prefill and decode take the best of this many")
    add("--engine", default="{}", help="more arguments for vllm.LLM, as JSON")
    add("--few-humming-kernels", action="store_true", help="Humming builds only the timed steps' kernels")
    add("--profile", nargs="*", choices=list(SIDES), help="also list the busiest GPU kernels, of these sides or of all")
    add(
        "--in-process", action="store_true", help="each engine's front end shares its core's process, and nothing forks"
    )
    add("--timeout", type=float, default=900, help="seconds for engines to compile, or one to measure")
    add("--output", type=Path, default=Path("serving-results"), help="a folder for JSON, the plot and logs")
    shared = {name: each for name, each in vars(first).items() if name not in OF_A_GROUP} if first else {}
    arguments = parser.parse_args(argv, argparse.Namespace(**shared))
    if changed := [name for name, each in shared.items() if getattr(arguments, name) != each]:
        parser.error(f"--{changed[0].replace('_', '-')} is for all the groups, so it comes before the first +")
    if not arguments.order or set(arguments.order) - LETTERS.keys():
        parser.error(f"--order {arguments.order!r} is not a string of A and B")
    if min(arguments.together, arguments.length, arguments.repeats) < 1:
        parser.error("--together, --length and --repeats must be 1 or more")
    arguments.sides = arguments.sides or [LETTERS[letter] for letter in arguments.order]
    return arguments


def plan_groups(argv: list[str], scratch: Path) -> list[Job]:
    jobs: list[Job] = []
    for words in [list(words) for plus, words in itertools.groupby(argv, "+".__eq__) if not plus] or [[]]:
        arguments = parse(words, jobs[0].arguments if jobs else None)
        jobs += (group := plan(arguments, scratch))
        if unused := {word.removesuffix("-eager") for word in arguments.sides} - {job.side for job in group}:
            sys.exit(f"--sides {' '.join(sorted(unused))} applies to none of the models")
    return jobs


def _gpu_gib() -> float:
    """Imports vLLM once for all the engines, which are forks. So it must not start CUDA."""
    os.environ.update(QUIET)
    from vllm import LLM  # noqa: F401
    from vllm.platforms import current_platform

    if not current_platform.is_cuda_alike():
        sys.exit("this benchmark needs a GPU")
    return current_platform.get_device_total_memory() / 2**30


def main(argv: list[str] | None = None) -> int:
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = plan_groups(sys.argv[1:] if argv is None else argv, Path(scratch))
        arguments, gpu_gib = jobs[0].arguments, _gpu_gib()
        arguments.output.mkdir(parents=True, exist_ok=True)
        for name in {job.name for job in jobs}:
            MODELS[name].write(Path(scratch, name))
        for wave in waves(jobs, arguments.together, gpu_gib):
            runs = [Run(number, job) for number, job in enumerate(wave, len(results))]
            try:
                for run in time_in_turn(runs, arguments.timeout, gpu_gib - _resident(wave)):
                    results.append(run.result)
                    (arguments.output / "serving.json").write_text(json.dumps(results, indent=1))
            finally:
                for run in runs:
                    run.stop()
    print(serving_report.table(results))
    serving_report.plot(results, arguments.output / "serving.svg")
    return int(any("error" in result for result in results))

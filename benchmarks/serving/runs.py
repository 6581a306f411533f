"""The serving benchmark's engines as their parent sees them, and the order in which they are timed."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.serving import engines
from fusion_passes import compare
from fusion_passes.compare.launch import kill_session
from fusion_passes.compare.server import tail

PACKAGES = ("fusion_passes", "kernels/mx_kernels")
STEP_GIB = 2.5
"""What an engine's graphs and activations take, beside its KV cache."""


def link_checkout(checkout: Path, folder: Path) -> None:
    """Puts a checkout's packages in ``folder``, but with our ``compare``, so that its engines draw the same weights."""
    passes, kernels = (checkout.resolve() / each for each in PACKAGES)
    (folder / kernels.name).symlink_to(kernels)
    (folder / passes.name).mkdir()
    for name, target in ({each.name: each for each in passes.iterdir()} | {"compare": compare.__path__[0]}).items():
        (folder / passes.name / name).symlink_to(target)


class Run:
    """One engine. It has a result for its start, and one more for each turn."""

    def __init__(self, number: int, job: engines.Job, packages: str | None = None) -> None:
        """``packages`` is a folder to import from first, which takes a process that has imported nothing yet."""
        self.label = f"{number}-{job.folder.name}-{job.side}{'-eager' * job.eager}"
        self.job = dataclasses.replace(job, log=job.arguments.output.resolve() / f"{self.label}.log")
        self.began = time.monotonic()
        self.results: list[dict[str, Any]] = [{"model": job.name, "side": job.side, "eager": job.eager}]
        context: Any = multiprocessing.get_context("spawn" if packages or job.arguments.in_process else "fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=engines.serve, args=(self.job, theirs))
        with mock.patch.object(sys, "path", [packages, *sys.path] if packages else sys.path):
            self.process.start()
        theirs.close()

    @property
    def result(self) -> dict[str, Any]:
        return self.results[-1]

    def tell(self, word: str) -> None:
        with contextlib.suppress(OSError):  # `until` finds that it has gone
            self.pipe.send(word)

    def until(self, key: str, deadline: float) -> None:
        """Collects figures until the engine reports ``key``. A failure is recorded, and ends only this run."""
        try:
            while not self.result.keys() & {key, "error"}:
                if not self.pipe.poll(max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"timed out before it was {key}")
                self.result.update(news := self.pipe.recv())
                for name, each in news.items():
                    shown = "\n    ".join(["", *each]) if isinstance(each, list) else each
                    shown = f"{each:.6g}" if isinstance(each, float) else shown
                    print(f"[{time.monotonic() - self.began:4.0f} s] {self.label} {name}: {shown}", flush=True)
        except (EOFError, OSError) as error:
            self.result["error"] = str(error) or "the engine exited"
        if "error" in self.result and not self.pipe.closed:
            print(f"{self.label} FAILED: {self.result['error']}\n{tail(self.job.log, 40)}", flush=True)
            self.stop()

    def take_turn(self, turn: str, timeout: float) -> None:
        if "error" not in self.result:
            self.results.append({name: self.result[name] for name in ("model", "side", "eager")})
            self.tell(turn)
            self.until("done", time.monotonic() + timeout)

    def stop(self) -> None:
        """Returns once its memory is free."""
        if self.pipe.closed:
            return
        self.process.kill()
        kill_session(self.process.pid)
        self.process.join()
        self.pipe.close()


def _next_group(waiting: list[Run], free_gib: float) -> list[Run]:
    """Takes from ``waiting`` the first, and as many more as have room for their KV caches, and has them warm up.

    A model's runs are parted only if they would not fit by themselves.
    """
    needs = itertools.accumulate(run.job.kv_gib + STEP_GIB for run in waiting)
    count, names = max(1, sum(each < free_gib for each in needs)), [run.job.name for run in waiting]
    if count < len(names):
        count = names.index(names[count]) or count
    group, waiting[:] = waiting[:count], waiting[count:]
    for run in group:
        run.tell("warm")
    return group


def _take_turns(runs: list[Run], timeout: float) -> Iterator[None]:
    """Each round goes the other way, so that a drift of the clock or of the heat favours no side."""
    for number, turns in enumerate(itertools.zip_longest(*(run.job.turns for run in runs))):
        for run, turn in list(zip(runs, turns, strict=True))[:: -1 if number % 2 else 1]:
            if turn:
                run.take_turn(turn, timeout)
                yield
    for run in runs:
        run.stop()


def time_in_turn(runs: list[Run], timeout: float, spare_gib: float) -> Iterator[None]:
    """Yields when there are new results. Those with room from the start warm up while the others compile."""
    waiting, deadline = [run for run in runs if run.job.measures], runs[0].began + timeout
    group = _next_group(waiting, spare_gib)
    for run in (each for each in runs if not each.job.measures):
        run.until("done", deadline)
        run.stop()
        yield
    for run in waiting:
        run.until("compiled", deadline)
    waiting = [run for run in waiting if "error" not in run.result]
    while True:
        for run in group:
            run.until("warm", deadline)
            yield
        for _, rivals in itertools.groupby(group, lambda run: run.job.name):
            yield from _take_turns(list(rivals), timeout)
        if not waiting:
            return
        deadline = time.monotonic() + timeout
        waiting[0].tell("free")
        waiting[0].until("free", deadline)
        group = _next_group(waiting, waiting[0].result.pop("free", 0) / 2**30)

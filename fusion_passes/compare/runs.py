"""Starts one server after another in the order stock, ours, ours, stock, and measures each."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fusion_passes.compare import accuracy, launch, scores, speed, text
from fusion_passes.compare.bench import Bench
from fusion_passes.compare.server import Server, plugin_lines

ORDER = ("stock", "ours", "ours", "stock")
"""A steady drift in the machine's speed costs both sides the same."""


@dataclass(frozen=True)
class Settings:
    model: str
    flags: Sequence[str]
    stock_flags: Sequence[str]
    stock_only: bool
    """Whether the servers that stand for ours are stock's too."""
    text: str | None
    """None with random weights, whose accuracy means nothing."""
    random_tokens: Sequence[int]
    """With random weights, the ids from which prompts are drawn."""
    passages: int
    loads: Sequence[int]
    rounds: int
    cycles: int
    timeout: float


@dataclass
class Run:
    """What one server gave."""

    side: str
    log: str
    start_seconds: float
    plugin: list[str]
    rounds: dict[int, list[dict[str, float]]] = field(default_factory=dict)
    """By load."""


class Comparison:
    """The first server of each side is scored. The last, which is stock's, is the reference for both."""

    def __init__(self, settings: Settings, bench: Bench, output: Path, progress: Callable[[str], None]) -> None:
        """``progress`` is told of each step as it begins, and again while a server starts."""
        self.settings, self.bench, self.output, self.progress = settings, bench, output, progress
        self.order = ORDER * settings.cycles
        self.runs: list[Run] = []
        self.accuracy: dict[str, dict[str, accuracy.Distance]] = {}
        """By phase, and then by side."""
        self._passages: list[list[int]] = []
        self._scores: dict[str, tuple[scores.Scores, scores.Scores]] = {}

    def __iter__(self) -> Iterator[Run]:
        """Yields each run once its server has gone."""
        for number, side in enumerate(self.order, 1):
            self.runs.append(self._run(number, side))
            yield self.runs[-1]

    def _run(self, number: int, side: str) -> Run:
        def step(what: str) -> None:
            self.progress(f"server {number} of {len(self.order)}, {side}: {what}")

        settings, log = self.settings, self.output / f"{number}-{side}.log"
        ours = side == "ours" and not settings.stock_only
        flags = [*settings.flags, *(() if ours else settings.stock_flags)]
        is_random, tokens = settings.text is None, self.bench.input_length + self.bench.output_length
        with Server(settings.model, log, ours, flags, None, is_random, settings.timeout, tokens) as server:
            server.wait(lambda: step("starting"))
            run = Run(side, log.name, time.monotonic() - server.began, plugin_lines(log))
            self._check(server, ours, run.plugin)
            if tokens > server.max_model_len:
                raise ValueError(launch.too_long(tokens, server.max_model_len))
            if number == 1:
                self._prepare(server)
            # A server that gives no log-probabilities, or none that are finite, fails before it is timed.
            if is_random:
                scores.replies(server, [settings.random_tokens[:16]], 4)
            else:
                scores.prefill(server, [self._passages[0][:16]])
            for load in settings.loads:
                step(f"warming up at load {load}")
                self.bench.measure(server, load, 0)
                for round in range(1, settings.rounds + 1):
                    step(f"load {load}, round {round} of {settings.rounds}")
                    run.rounds.setdefault(load, []).append(self.bench.measure(server, load, round))
            if settings.text is not None and (side not in self._scores or number == len(self.order)):
                step("scoring the text")
                self._score(server, side)
        return run

    def _check(self, server: Server, ours: bool, plugin: list[str]) -> None:
        if ours and not plugin:
            raise server.failure("never loaded the plugin; if you set VLLM_PLUGINS, list mx_fusion in it")
        idle = [line for line in plugin if "nothing is fused" in line]
        if ours and idle and not any(re.search(r"dense \w+ layers run on", line) for line in plugin):
            raise RuntimeError(
                f"there is nothing to compare, since the plugin is {idle[0]}\n{server.log} has its report"
            )
        if plugin and not ours:
            raise server.failure(f"should be stock, but the plugin ran in it: {plugin[0]}")

    def _prepare(self, server: Server) -> None:
        if self.settings.text is not None:
            self._passages = text.passages(server, self.settings.text, self.settings.passages)
        self.bench.use_tokens(
            [each for passage in self._passages for each in passage[1:]] or self.settings.random_tokens
        )

    def _score(self, server: Server, side: str) -> None:
        prefill = scores.prefill(server, self._passages)
        if side not in self._scores:
            self._scores[side] = prefill, scores.decode(server, self._passages)
            return
        # The sides' replies differ, so each is held against the reference's prefill of the same tokens.
        judged = {name: scores.rescore(server, self._passages, each[1]) for name, each in self._scores.items()}
        for name, (prefilled, decoded) in self._scores.items():
            self.accuracy.setdefault("prefill", {})[name] = accuracy.distance(prefill, prefilled)
            pair = judged["stock"], judged[name]
            self.accuracy.setdefault("decode", {})[name] = accuracy.distance(judged[name], decoded, pair)

    def speed(self, margin: float) -> list[speed.Cell]:
        def samples(side: str, load: int, metric: str) -> speed.Samples:
            return [[each[metric] for each in run.rounds[load]] for run in self.runs if run.side == side]

        return [
            speed.compare(load, metric, samples("stock", load, metric), samples("ours", load, metric), margin)
            for load in self.settings.loads
            for metric in speed.METRICS
        ]

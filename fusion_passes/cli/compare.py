"""Serve a model in vLLM with the toggle and without, and compare their speed and accuracy."""

import argparse
import contextlib
import importlib.util
import json
import math
import re
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fusion_passes.cli import arguments
from fusion_passes.compare import credentials, plot, random_config, report, runs, text
from fusion_passes.compare.bench import Bench
from mx_kernels.plan import options

RESULTS = "compare.json"
_FEWEST_PASSAGES = 8
_SHOWN_LINES = 4


def _limit(word: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not a number of 0 or more")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options] [-- flags of vllm serve]"
    parser.set_defaults(flags=[])

    def add(name: str, help: str, **more: Any) -> None:
        parser.add_argument(name, help=help + " (default: %(default)s)" * bool(more.get("default")), **more)

    def count(name: str, default: int, help: str) -> None:
        add(name, help, type=arguments.positive, default=default, metavar="N")

    add("model", "a Hugging Face name or a folder; with --random-weights, also a config file")
    add("--random-weights", "estimate the speed from the config alone, with no accuracy", action="store_true")
    add("--layers", "with --random-weights, keep only the first N layers", type=arguments.positive, metavar="N")
    add("--text", "a text file to score, in place of Python's language reference", type=Path, metavar="FILE")
    count("--passages", 32, f"how many passages of up to {text.LONGEST} tokens to score")
    add("--loads", "requests at once", type=arguments.positive, nargs="+", default=[1, 8, 64], metavar="N")
    count("--input-len", 1024, "tokens in a timed prompt")
    count("--output-len", 256, "tokens in a timed reply")
    count("--rounds", 3, "timed rounds at each load on each server")
    count("--cycles", 1, "how many times to start stock, ours, ours, stock")
    add("--max-kl", "the largest mean KL from stock that passes", type=_limit, default=0.05, metavar="KL")
    add("--margin", "speed is level unless its interval is beyond this", type=_limit, default=2, metavar="PERCENT")
    add("--stock-flags", "for stock alone: --stock-flags='--moe-backend humming'", type=shlex.split, metavar="FLAGS")
    add("--stock-only", "compare stock with itself, to see this machine's noise", action="store_true")
    count("--timeout", 1800, "seconds for a server to start, or to serve a round")
    add("--output", "for the JSON, the plot and the logs (default: a new one here)", type=Path, metavar="FOLDER")


def _check_arguments(args: argparse.Namespace) -> None:
    if args.layers and not args.random_weights:
        raise arguments.UsageError(
            "--layers needs --random-weights: a trained model means nothing without its other layers"
        )
    if args.text and args.random_weights:
        raise arguments.UsageError("--text has no use with --random-weights, which measures no accuracy")
    if args.passages < _FEWEST_PASSAGES:
        raise arguments.UsageError(f"--passages must be {_FEWEST_PASSAGES} or more, or the intervals would mislead")
    if args.output_len < 2:
        raise arguments.UsageError("--output-len must be 2 or more, to give a time between tokens")
    if (args.model.startswith((".", "/", "~")) or args.model.endswith(".json")) and not (
        Path(args.model).expanduser().exists()
    ):
        raise FileNotFoundError(f"{args.model} does not exist")
    if args.model.endswith(".json") and not args.random_weights:
        raise ValueError(f"{args.model} is a config with no weights; give its folder, or add --random-weights")
    options.resolve()  # A bad MX_FUSION_ variable would otherwise stop only the second server.


def machine() -> dict[str, str]:
    """What the figures depend on. It starts no CUDA context, which would take memory from the servers."""
    for package, extra in {"vllm": "vllm", "matplotlib": "compare", "scipy": "compare"}.items():
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"{package} is not installed; install mx-fusion-passes with its {extra} extra")
    if not torch.cuda.device_count():
        raise RuntimeError("a comparison serves the model on a GPU, and none was found")
    if "mx_fusion" not in metadata.entry_points(group="vllm.general_plugins").names:
        raise RuntimeError("vLLM cannot find the plugin; install mx-fusion-passes with pip, in vLLM's environment")
    from vllm.platforms import current_platform

    versions = {name: metadata.version(name) for name in ("vllm", "torch", "mx-fusion-passes")}
    return {"gpu": current_platform.get_device_name(), **versions}


class _Progress:
    """A line for each step, and another every minute while it lasts."""

    def __init__(self) -> None:
        self.began, self.step, self.shown = time.monotonic(), "", 0.0

    def __call__(self, step: str) -> None:
        now = time.monotonic() - self.began
        if step != self.step or now > self.shown + 60:
            self.step, self.shown = step, now
            print(f"[{now // 60:2.0f}:{int(now % 60):02}] {step}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """A hang-up that ``nohup`` has us ignore stays ignored."""
    with contextlib.ExitStack() as stack:
        for each in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(each) != signal.SIG_IGN:
                stack.callback(signal.signal, each, signal.signal(each, signal.default_int_handler))
        yield


@contextlib.contextmanager
def _claim(output: Path) -> Iterator[None]:
    """Keeps any other comparison out of the folder. One that has measured nothing leaves it free again."""
    output.mkdir(parents=True, exist_ok=True)
    try:
        (results := output / RESULTS).touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(f"{output} holds an earlier comparison or a running one; name another --output") from None
    try:
        yield
    finally:
        if not results.stat().st_size:
            results.unlink()


def _settings(args: argparse.Namespace, content: str | None, scratch: Path) -> runs.Settings:
    model, tokens = str(Path(args.model).expanduser()) if args.model.startswith("~") else args.model, range(0)
    if args.random_weights:
        size = random_config.count(random_config.write(model, args.layers, scratch / "model"), "vocab_size")
        model, tokens = str(scratch / "model"), range(size // 4, size // 2)  # Special tokens lie at either end.
    return runs.Settings(
        model=model,
        flags=args.flags,
        stock_flags=args.stock_flags or (),
        stock_only=args.stock_only,
        text=content,
        random_tokens=list(tokens[:8192]),
        passages=args.passages,
        loads=sorted(set(args.loads)),
        rounds=args.rounds,
        cycles=args.cycles,
        timeout=args.timeout,
    )


def _heading(args: argparse.Namespace, found: dict[str, str], plugin: Sequence[str]) -> list[str]:
    kind = ", random weights" * args.random_weights + f", first {args.layers} layers" * bool(args.layers)
    lines = [
        f"{args.model}{kind} on {found['gpu']}, vLLM {found['vllm']}",
        f"{args.input_len} tokens in and {args.output_len} out; {2 * args.cycles} fresh servers a side",
    ]
    lines += [f"Stock also has: {shlex.join(credentials.hide_in_flags(args.stock_flags))}"] if args.stock_flags else []
    lines += ["With --stock-only, 'ours' is stock too"] if args.stock_only else []
    plugin = [line for line in plugin if not line.startswith("report for ")]
    more = [f"and {len(plugin) - _SHOWN_LINES} more lines in {RESULTS}"] if len(plugin) > _SHOWN_LINES else []
    # Lines that count layers or sites say what the figures are about, so they come first.
    ordered = sorted(plugin, key=lambda line: not re.match(r"\d|fused|switched on", line))
    return lines + [f"Ours: {line}" for line in (*ordered[:_SHOWN_LINES], *more)]


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    content = None if args.random_weights else text.read(args.text, args.passages) if args.text else text.bundled()
    found, output = machine(), args.output or Path(time.strftime("mx-compare-%Y%m%d-%H%M%S"))
    stated = {name: each for name, each in vars(args).items() if name not in ("run", "command", "traceback", "version")}
    stated |= {name: credentials.hide_in_flags(stated[name] or ()) for name in ("flags", "stock_flags")}
    record: dict[str, Any] = {"machine": found, "arguments": stated, "settings": options.resolve()}

    def save(**more: Any) -> None:
        record.update(more)
        (output / RESULTS).write_text(json.dumps(report.plain(record), indent=1, default=str) + "\n")

    with tempfile.TemporaryDirectory() as scratch, _terminate_as_interrupt():
        settings, progress = _settings(args, content, Path(scratch)), _Progress()
        (prompts := Path(scratch, "prompts")).mkdir()
        bench = Bench(prompts, output / "bench.log", args.input_len, args.output_len)
        comparison = runs.Comparison(settings, bench, output, progress)
        with _claim(output):
            progress(f"logs and results go to {output}")
            for _ in comparison:
                save(runs=comparison.runs)
    verdict = report.Verdict(comparison.speed(args.margin / 100), comparison.accuracy, args.max_kl)
    save(speed=verdict.speed, accuracy=verdict.accuracy, passed=not verdict.failures, verdict=verdict.summary())
    heading = _heading(args, found, comparison.runs[1].plugin)
    print(verdict.text(heading), flush=True)
    plot.write(output / "compare.svg", heading[0], verdict.speed, comparison.runs)
    return int(bool(verdict.failures))

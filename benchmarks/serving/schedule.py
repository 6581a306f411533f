"""Serving speed in vLLM, stock against ours: python -m benchmarks.serving --help

Every run is a fresh engine. Several may start at once, and those of one model are then timed in turns, each while the
others are idle. After a lone "+" comes another group of runs, with its own --shapes, --formats, --layers, --sides or
--order, and --measures.
The weights are random. For a model of your own, use `mx-fusion compare`.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import serving_report
from benchmarks.serving.engines import BEFORE, MEASURES, SIDES, Job
from benchmarks.serving.models import LLAMA_FORMATS, MODELS, SHAPES
from benchmarks.serving.runs import PACKAGES, STEP_GIB, Run, link_checkout, time_in_turn
from fusion_passes.compare.server import QUIET

LETTERS = {"A": "stock", "B": "ours"}
OF_A_GROUP = ("shapes", "formats", "layers", "order", "sides", "measures")


def _kv_share(measures: list[str], length: int) -> float:
    """Of a model's ``kv_gib``, what the measures need."""
    shares = {"output": length / 1024, "prefill": 0.4 * length / 1024, "decode": 0.2 * length / 1024, "sweep": 0.5}
    return max([0.2, *(shares.get(each, 0) for each in measures)]) if measures else 0


def plan(arguments: argparse.Namespace) -> list[Job]:
    """A side is run on each model that it applies to. Plain FP8 is run once, for all of Llama's formats."""
    sides = [(word.removesuffix("-eager"), word.endswith("-eager")) for word in arguments.sides]
    names = {*arguments.shapes, *((*arguments.formats, "bf16") if "llama-8b" in arguments.shapes else ())}
    jobs = []
    for name, (side, eager) in itertools.product(MODELS, sides):
        if name in names and name in SIDES[side].models:
            model = MODELS[name]
            if arguments.layers is not None:
                name, model = f"{name}, {arguments.layers} layers", model.cut(arguments.layers)
            share = _kv_share(["decode"] if eager else arguments.measures, arguments.length)
            folder = arguments.output.resolve() / "configs" / name.replace(", ", "-").replace(" ", "-")
            jobs.append(
                Job(name, folder, side, eager, model, arguments.kv_cache_gib or model.kv_gib * share, arguments)
            )
    return jobs


def _resident(jobs: list[Job]) -> float:
    return sum(job.random.resident_gib for job in jobs)


def waves(jobs: list[Job], together: int, gpu_gib: float) -> list[list[Job]]:
    """Engines that can all be loaded at once. Each finds room for its KV cache when those before it have ended."""
    found: list[list[Job]] = []
    for job in jobs:
        for wave in (each for each in found if len(each) < together):
            more = sorted([*wave, job], key=lambda each: (each.kv_gib, each.name))
            if all(_resident(more[at:]) + each.kv_gib + STEP_GIB <= gpu_gib for at, each in enumerate(more)):
                wave[:] = more
                break
        else:
            found.append([job])
    return found


def parse(argv: list[str] | None, first: argparse.Namespace | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        default=["llama-8b"],
        help="Qwen3 is FP8 in blocks, Qwen3.5 NVFP4, and Kimi MXFP4 with 32 experts; -lora adapts the experts",
    )
    add("--formats", nargs="+", choices=LLAMA_FORMATS, default=["mxfp8", "mxfp4"], help="of llama-8b")
    add("--layers", type=int, help="keeps this many, and the same share of the vocabulary")
    add("--order", default="ABBA", help="the runs of each model: A is stock and B is ours")
    add(
        "--sides",
        nargs="+",
        choices=[*SIDES, *(f"{side}-eager" for side in SIDES)],
        help="the runs of each model, in place of --order. Those named for a --moe-backend are for experts, fp8 is "
        "for llama-8b, ours-before runs --before, ours-quantize sets MX_FUSION_QUANTIZE=attention,head, "
        "ours-no-X sets MX_FUSION_DISABLE=X, stock-graphs has CUDA graphs for prompts of up to 2,048 tokens, "
        "and an eager one times only decode",
    )
    add("--before", type=Path, help="another checkout, of the last release or later")
    add("--measures", nargs="*", choices=MEASURES, default=MEASURES, help="with none, only the weights' memory")
    add("--rounds", type=int, default=1, help="how many turns each engine has to be timed")
    add("--together", type=int, default=1, help="how many engines start at once, as memory allows")
    add("--kv-cache-gib", type=float, help="each engine's; unless given, what its measures need")
    add("--length", type=int, default=1024, help="tokens in each prompt, and in each long reply")
    add("--repeats", type=int, default=2, help="in a turn, prefill and decode take the best of this many")
    add("--engine", default="{}", help="more arguments for vllm.LLM, as JSON")
    add("--few-humming-kernels", action="store_true", help="Humming builds only the timed steps' kernels")
    add(
        "--profile",
        nargs="*",
        choices=list(SIDES),
        help="for these sides or for all, also list the busiest GPU kernels, and a first token's busiest functions",
    )
    add(
        "--in-process", action="store_true", help="each engine's front end shares its core's process, and nothing forks"
    )
    add("--timeout", type=float, default=900, help="seconds for engines to start, or for a turn")
    add("--output", type=Path, default=Path("serving-results"), help="a folder for JSON, the plot, logs and configs")
    shared = {name: each for name, each in vars(first).items() if name not in OF_A_GROUP} if first else {}
    arguments = parser.parse_args(argv, argparse.Namespace(**shared))
    if changed := [name for name, each in shared.items() if getattr(arguments, name) != each]:
        parser.error(f"--{changed[0].replace('_', '-')} is for all the groups, so it comes before the first +")
    if not arguments.order or set(arguments.order) - LETTERS.keys():
        parser.error(f"--order {arguments.order!r} is not a string of A and B")
    if min(arguments.together, arguments.length, arguments.repeats, arguments.rounds) < 1:
        parser.error("--together, --length, --repeats and --rounds must be 1 or more")
    arguments.sides = arguments.sides or [LETTERS[letter] for letter in arguments.order]
    is_checkout = arguments.before and all((arguments.before / each).is_dir() for each in PACKAGES)
    if any(side.startswith(BEFORE) for side in arguments.sides) and not is_checkout:
        parser.error(f"{BEFORE} needs --before, a folder that holds {' and '.join(PACKAGES)}")
    return arguments


def plan_groups(argv: list[str]) -> list[Job]:
    jobs: list[Job] = []
    for words in [list(words) for plus, words in itertools.groupby(argv, "+".__eq__) if not plus] or [[]]:
        arguments = parse(words, jobs[0].arguments if jobs else None)
        try:
            jobs += (group := plan(arguments))
        except ValueError as error:
            sys.exit(str(error))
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
    """The results are saved after each turn, and are shown even if it is interrupted."""
    jobs = plan_groups(sys.argv[1:] if argv is None else argv)
    arguments, gpu_gib = jobs[0].arguments, _gpu_gib()
    for job in jobs:
        job.random.write(job.folder)
    runs: list[Run] = []

    def save() -> list[dict[str, Any]]:
        results = [result for run in runs for result in run.results]
        (arguments.output / "serving.json").write_text(json.dumps(results, indent=1))
        return results

    with tempfile.TemporaryDirectory() as scratch:
        if any(job.side == BEFORE for job in jobs):
            link_checkout(arguments.before, Path(scratch))
        try:
            for number, wave in enumerate(planned := waves(jobs, arguments.together, gpu_gib), 1):
                print(f"wave {number} of {len(planned)}: {len(wave)} engines, on {gpu_gib:.0f} GiB", flush=True)
                for job in wave:
                    runs.append(Run(len(runs), job, scratch if job.side == BEFORE else None))
                for _ in time_in_turn(runs[-len(wave) :], arguments.timeout, gpu_gib - _resident(wave)):
                    save()
        finally:
            results = save()
            print(serving_report.text(results), flush=True)
            for run in runs:
                run.stop()
    serving_report.plot(results, arguments.output / "serving.svg")
    return int(any("error" in result for result in results))

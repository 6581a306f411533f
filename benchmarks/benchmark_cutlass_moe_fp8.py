"""Times a mixture-of-experts layer on our grouped GEMMs, beside the kernels that vLLM runs.

Times are microseconds under CUDA-graph replay, with cold weights and each kernel's own sorting and quantization. The
limit is the time to read the active experts, or to do their arithmetic, on an H100.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch

if not __package__:
    sys.path[:1] = [str(Path(__file__).resolve().parents[1] / each) for each in (".", "kernels")]

from benchmarks import arguments
from benchmarks.experts import build as moe_build
from benchmarks.experts import models as moe_models
from benchmarks.experts import peers as moe_peers
from benchmarks.experts import tuning as moe_tuning
from benchmarks.experts.bench import ROUTINGS, Bench, ContextLost, Layer
from benchmarks.experts.layers import Recipe, random_tokens
from benchmarks.experts.models import FAMILIES, MODELS
from mx_kernels.build import machine
from mx_kernels.plan import tuning
from mx_kernels.spec import formats

BATCH_SIZES = (2, 8, 32, 128, 512, 1024, 4096, 16384)
FAMILY_BATCH_SIZES = (1, 8, 32, 128, 512, 2048, 8192)
IN_BLOCKS = {"fp8-block": Recipe("fp8", block=(128, 128))}

State = MutableMapping[Any, Any]


def _named(text: str, *groups: Sequence[str]) -> str:
    """With or without its organisation, in any case, and as short as tells it apart in the first group that can."""
    wanted = text.strip().rpartition("/")[2].lower()
    for names in groups:
        if len(found := [name for name in names if wanted in name.lower()]) == 1:
            return found[0]
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(groups[-1])}")


def _model(text: str) -> str:
    return _named(text, list(moe_models.FP8_MODELS), list(MODELS))


def _family(text: str) -> str:
    return _named(text, list(FAMILIES))


def _switch(text: str) -> bool:
    if (word := text.strip().lower()) not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return word in ("true", "1")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peers = (
        functools.partial(parser.add_argument, nargs="+"),
        [*moe_peers.FP8_PEERS | moe_peers.BLOCK_PEERS | moe_peers.MX_PEERS],
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--model", "--models", nargs="+", type=_model, help=", ".join(MODELS))
    which.add_argument(
        "--families", nargs="*", type=_family, help="these MX models or all, in their own format, whole and sharded"
    )
    add("--tp-sizes", type=arguments.positive, help="default: 8, or with --families 1 and each model's usual sizes")
    add("--batch-size", "--batch-sizes", type=arguments.positive)
    add(
        "--formats",
        type=arguments.name,
        choices=["fp8", *IN_BLOCKS, *formats.WEIGHT_FORMATS],
        help="default: the model's own",
    )
    add("--per-act-token-opts", type=_switch, help="FP8: a scale a token, or one fixed scale (default: false)")
    add("--per-out-ch-opts", type=_switch, help="FP8: a scale a weight row, or one an expert (default: false)")
    add("--routing", choices=list(ROUTINGS), help="default: uniform, or with --families both")
    add(
        "--only",
        choices=[*moe_peers.OURS, *peers],
        help="'ours' takes the backend that a user's call would; 'FlashInfer W4A8' runs only if it is named",
    )
    parser.add_argument(
        "--jobs", type=arguments.positive, default=1, help="processes that set layers up at once, then time in turn"
    )
    parser.add_argument("--build-gib", type=arguments.positive, default=36, help="GPU memory for those jobs' layers")
    parser.add_argument("--build-only", action="store_true", help="fill the kernel caches, and time nothing")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    parser.add_argument(
        "--tune", type=Path, metavar="TABLE", help="also time every tile, and write or extend this table"
    )
    args = parser.parse_args(argv)
    families = args.families is not None
    args.model = args.model or args.families or (list(FAMILIES) if families else list(MODELS)[:1])
    args.batch_size = list(dict.fromkeys(args.batch_size or (FAMILY_BATCH_SIZES if families else BATCH_SIZES)))
    args.routing = args.routing or (list(ROUTINGS) if families else ["uniform"])
    usual = [name for name in peers if name not in moe_peers.ON_REQUEST]
    args.only = args.only or [*(["ours"] if families else ["CUTLASS", "Triton"]), *usual]
    try:
        chosen = layers(args)
    except ValueError as error:
        parser.error(str(error))
    if (args.per_act_token_opts or args.per_out_ch_opts) and all(
        each.recipe.format != "fp8" or each.recipe.block for each in chosen
    ):
        parser.error("--per-act-token-opts and --per-out-ch-opts apply to fp8, which --formats leaves out")
    if any(each.recipe.block and each.shape.interleaved for each in chosen):
        parser.error("fp8-block does not apply to gpt-oss, whose gate and up have interleaved rows")
    for path in filter(None, (args.output, args.tune)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    return args


def recipes(args: argparse.Namespace, own: str = "fp8") -> list[Recipe]:
    switches = list(itertools.product(args.per_act_token_opts or [False], args.per_out_ch_opts or [False]))
    chosen = args.formats or [own]
    return [
        IN_BLOCKS.get(format) or Recipe(format, *each)
        for format in chosen
        for each in (switches if format == "fp8" else [()])
    ]


def layers(args: argparse.Namespace) -> list[Layer]:
    found = []
    for model in args.model:
        in_fp8 = args.families is None and (model in moe_models.FP8_MODELS or model not in FAMILIES)
        for tp in args.tp_sizes or ([8] if args.families is None else [1, *FAMILIES[model].usual_tp]):
            each = itertools.product(
                moe_models.shards(model, tp), recipes(args, "fp8" if in_fp8 else FAMILIES[model].format)
            )
            found += [Layer(model, tp, shape, recipe) for shape, recipe in each]
    return list(dict.fromkeys(found))


def _column(name: str, text: str) -> str:
    return text.rjust(max(16, len(name) + 2))


def _row(cell: dict[str, Any]) -> str:
    times = "".join(
        _column(name, f"{math.nan if each is None else each:.1f}") for name, each in cell["microseconds"].items()
    )
    ratio = f"{cell['ratio']:8.2f}x" if cell["ratio"] else ""
    return f"{cell['tokens']:8}{times}{cell['limit']:10.1f}{ratio}".replace("nan", "NaN")


def _benches(
    args: argparse.Namespace, device: torch.device, state: State, share: slice
) -> Iterator[tuple[Bench, list[tuple[str, int]]]]:
    """Each layer with cells that ``state`` does not hold yet, and those cells' routings and sizes."""
    done, pending = state.get("done", {}), list(itertools.product(args.routing, args.batch_size))
    for layer in layers(args)[share]:
        if left := pending[done.get(layer, 0) :]:
            yield Bench(layer, device, args.only, args.batch_size, state), left


def _time(args: argparse.Namespace, bench: Bench, left: list[tuple[str, int]], table: Any) -> None:
    layer, state, gpu = bench.layer, bench.state, torch.cuda.get_device_name(bench.device)
    cells, done = list(state.get("cells", ())), dict(state.get("done", {}))
    sweep = table and moe_tuning.Sweep(bench.checkpoint, bench.copies, *random_tokens(1, layer.shape, bench.device))
    notes: dict[tuple[str, str], None] = {}
    for routing, group in itertools.groupby(left, lambda each: each[0]):
        print(f"\n{layer}; {routing} routing")
        print(f"{'tokens':>8}" + "".join(_column(name, name) for name in bench.names) + f"{'limit':>10} peer/ours")
        for _, tokens in group:
            torch.manual_seed(tokens)
            batches = bench.batches(tokens, routing)
            cells.append(cell := bench.measure(batches) | {"routing": routing})
            done[layer] = done.get(layer, 0) + 1
            state.update({"cells": cells, "done": done})
            if args.output:
                args.output.write_text(json.dumps({"gpu": gpu, "cells": cells}, indent=1))
            time_all = functools.partial(bench.time_all, batches=batches)
            print(_row(cell) + ("   | " + sweep.measure(tokens, time_all) if sweep else ""), flush=True)
            notes |= dict.fromkeys(cell["skipped"].items())
    for name, reason in notes:
        print(f"NaN for {name}: {reason}", flush=True)
    if sweep:
        sweep.save(table, args.tune)


def run(
    args: argparse.Namespace,
    device: torch.device,
    state: State | None = None,
    share: slice = slice(None),
    wait: Callable[[list[Bench]], None] | None = None,
) -> None:
    """Keeps in ``state`` what a new process would need to go on. With ``wait``, all set-up comes before that call."""
    work = _benches(args, device, {} if state is None else state, share)
    if wait:
        ready = list(work)
        wait([bench for bench, _ in ready])
        work = (ready.pop(0) for _ in range(len(ready)))
    table = args.tune and tuning.to_extend(args.tune, machine.device_arch(device), torch.cuda.get_device_name(device))
    for bench, left in work:
        _time(args, bench, left, table)
        del bench
        torch.cuda.empty_cache()


def _run_on_the_gpu(args: argparse.Namespace, *rest: Any) -> None:
    run(args, torch.device("cuda", torch.cuda.current_device()), *rest)


def _work(
    target: Any, args: argparse.Namespace, state: State, share: slice, turn: Any = None, room: Any = None
) -> None:
    def wait(benches: list[Bench]) -> None:
        for bench in benches:
            for name, contender in bench.contenders.items():
                with bench.attempt([name], {}):  # timing meets a failure again
                    moe_build.warm(bench.layer, contender, args.batch_size, room, bench.device)
        torch.cuda.empty_cache()
        turn.send("ready")
        turn.recv()

    if turn:
        moe_build.share_the_cores()
    try:
        target(args, state, share, wait if turn else None)
    except ContextLost as failure:
        sys.exit(str(failure))
    os._exit(0)  # the next process is waiting, and Python takes seconds to wind torch down


def supervise(args: argparse.Namespace, target: Any = _run_on_the_gpu) -> None:
    """Processes set up their shares of the layers at once. Then each times its own, while the others sleep.

    A kernel that faults takes its process's CUDA context along. A new process goes on, without it on that layer.
    """
    count, room = len(layers(args)), moe_build.Room(args.build_gib << 30)
    edges = [count * job // min(args.jobs, count) for job in range(min(args.jobs, count) + 1)]
    with multiprocessing.get_context("fork").Manager() as manager:
        state = manager.dict()

        def start(share: slice, *more: Any) -> Any:
            process = moe_build.CONTEXT.Process(target=_work, args=(target, args, state, share, *more))
            process.start()
            return process

        workers = []
        for share in itertools.starmap(slice, itertools.pairwise(edges)):
            ours, theirs = moe_build.CONTEXT.Pipe()
            workers.append((start(share, *((theirs, room) if args.jobs > 1 else ())), share, ours))
            theirs.close()
        try:
            for *_, turn in workers:
                turn.poll(None)  # it is ready, or has gone
            for process, share, turn in workers:
                with contextlib.suppress(OSError):
                    turn.send("go")
                while process.join() or process.exitcode:
                    ended = f"process ended with status {process.exitcode}"
                    if not (suspects := state.pop(process.pid, None)):
                        sys.exit(f"the benchmark's {ended}")
                    state.update(dict.fromkeys(suspects, f"its {ended}"))
                    process = start(share)
        finally:
            for process, *_ in workers:
                process.kill()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    if args.build_only:
        moe_build.build(layers(args), args.only, args.batch_size, args.jobs, moe_build.Room(args.build_gib << 30))
    else:
        print(f"{torch.cuda.get_device_name()}, microseconds", flush=True)
        supervise(args)


if __name__ == "__main__":
    main()

"""Measure where CuTeDSL and CUTLASS cross for a model on this GPU, and write a tuning table."""

import argparse
import os
from pathlib import Path

import torch
from tqdm import tqdm

from fusion_passes.cli import arguments, workload
from mx_kernels.build import machine
from mx_kernels.plan import options, tuning
from mx_kernels.tools import tuner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser, with_experts=False)
    parser.add_argument("--m", type=arguments.positive, nargs="+", default=tuner.DEFAULT_MS, help="token counts")
    parser.add_argument(
        "--output", type=Path, default=Path("mx-tuning.json"), help="a table to write or extend (default: %(default)s)"
    )


def _table(path: Path, device: torch.device) -> tuning.Table:
    """The table to extend. Whatever would stop it being written is found before any time is spent."""
    arch, gpu = machine.device_arch(device), torch.cuda.get_device_name(device)
    if arch != "sm_90":
        raise RuntimeError(f"only the Hopper kernels are tuned, and {gpu} is {arch}")
    for module in ("hopper.cutedsl", "hopper.cutlass"):
        if reason := machine.missing(module):
            raise RuntimeError(reason)
    if not os.access(path.parent, os.W_OK):
        raise OSError(f"{path.parent} is not a writable folder")
    return tuning.to_extend(path, arch, gpu)


def report(title: str, results: tuning.Results, entry: tuning.Entry) -> str:
    lines = [f"{title}: CuTeDSL up to M = {entry.low_m_max}", f"  {'M':12}" + "".join(f"{m:>9} " for m in results)]
    for name in ("cutedsl", "cutlass"):
        cells = (
            f"{times[name].microseconds:9.1f}{' ' if times[name].tile is None else '*'}" for times in results.values()
        )
        lines.append(f"  {name + ', us':12}" + "".join(cells))
    return "\n".join(lines)


def run(args: argparse.Namespace) -> None:
    found = workload.from_arguments(args, "sm_90", settings := options.resolve())
    if not (work := {(weights, *layer.shape): layer.label for weights, layer in found.dense if layer.shape}):
        advice = "; its experts are tuned by benchmarks/benchmark_cutlass_moe_fp8.py --tune" * bool(found.experts)
        raise ValueError(f"by its quantization_config, the model has no dense layer of ours to tune{advice}")
    if not torch.cuda.is_available():
        raise RuntimeError("tuning measures a GPU, and none was found")
    device = torch.device("cuda", torch.cuda.current_device())
    table, ms = _table(args.output, device), sorted({tuning.bucket(m) for m in args.m})
    print(f"{table.gpu}: quantize and GEMM, with cold weights. * marks a tile that beats the built-in rule.")
    with tqdm(total=len(work) * len(ms), disable=None) as progress:
        for shape, name in work.items():
            measurer, results = tuner.Tuner(shape, settings, device), {}
            try:
                for m in ms:
                    results[m] = measurer.measure(m)
                    progress.update()
            finally:  # An interrupt, or running out of memory at a large M, keeps what was measured.
                if results:
                    entry = tuner.record(args.output, table, shape, results)
                    progress.write(report("{} ({}, {} x {})".format(name, *shape), results, entry))
    print(f"Use it with MX_FUSION_TUNING_TABLE={args.output.absolute()}")

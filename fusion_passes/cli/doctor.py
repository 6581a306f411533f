"""Show the GPU, the versions and the usable backends, and check each backend's numbers."""

import argparse
import functools
import platform
from collections.abc import Callable
from importlib import metadata

import torch
from torch.utils._pytree import tree_map_only

import mx_kernels as mx
from fusion_passes.integrations.vllm import compat
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch, options, support
from mx_kernels.spec import formats, reference
from mx_kernels.tools import samples

_PACKAGES = (
    "mx-fusion-passes",
    "torch",
    "triton",
    "nvidia-cutlass-dsl",
    "nvidia-cutlass",
    "apache-tvm-ffi",
    "flashinfer-python",
    "vllm",
    "transformers",
    "torchao",
)
_N, _K, _ROWS = 384, 512, (1, 32, 33, 257)
_BOUND = 5e-3
_ABSENT = "not installed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-check", action="store_true", help="skip the numerical checks, which build kernels")


def _version(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), _ABSENT)


def _data(rows: int, device: torch.device) -> torch.Tensor:
    """Each block has its own magnitude, so that scales read from the wrong place show."""
    generator = torch.Generator().manual_seed(rows)
    sizes = 2.0 ** torch.randint(-3, 4, (rows, _K // formats.BLOCK), generator=generator)
    return (
        (torch.randn(rows, _K, generator=generator) * sizes.repeat_interleave(formats.BLOCK, 1)).bfloat16().to(device)
    )


def _exact(payload: torch.Tensor, scales: torch.Tensor, layout: str = "row_major") -> torch.Tensor:
    return reference.dequantize(payload.cpu(), scales.cpu(), layout, torch.float64)


def _gemm_error(backend: str, weights: str, activations: str, device: torch.device) -> float:
    """The worst row's relative error against the float64 product."""
    sample, errors = samples.quantized(_data(_N, torch.device("cpu")), weights), []
    given = tree_map_only(torch.Tensor, lambda each: each.to(device), sample.arguments)
    forced = backend if backend in options.GEMM_BACKENDS else "auto"
    weight = mx.prepare_weight(**given, gemm_backend=forced, activations=activations)
    values = sample.values(weight.layout)
    held = weight.data, weight.scales, None, "row_major", weight.format, weight.layout
    for rows in _ROWS:
        x = mx.quantize(_data(rows, device), activations)
        expected = _exact(*x) @ values.T
        y = ops.gemm(*x, *held, torch.bfloat16, backend, weight.options)
        errors.append((y.cpu() - expected).norm(dim=1) / expected.norm(dim=1))
    return torch.cat(errors).max().item()


def _quantizer_error(format: str, layout: str, device: torch.device) -> float:
    """The worst share of values in which a fused quantizer differs from the reference."""
    a, b = _data(2 * _ROWS[-1], device).chunk(2)
    errors = []
    calls = {ops.quantize: (a,), ops.act_mul_and_quant: (a, b), ops.add_rms_norm_and_quant: (a, b, b[0], 1e-6)}
    for operator, given in calls.items():
        on_host = (each.cpu() if isinstance(each, torch.Tensor) else each for each in given)
        both = (operator(*x, format, "rceil", layout) for x in (given, on_host))
        got, expected = (_exact(each[0], each[1], layout) for each in both)
        errors.append((got != expected).double().mean().item())
    return max(errors)


def _check(label: str, measure: Callable[[], float], bound: float) -> bool:
    print(f"  {label:44}", end="", flush=True)
    try:
        error = measure()
    except Exception as problem:  # One backend's failure must not hide the others' results.
        print(f"FAILED: {type(problem).__name__}: {problem}")
        return False
    print(f"{'ok' if error <= bound else 'FAILED'}: error {error:.1e}, bound {bound:.0e}")
    return error <= bound


def _self_check(arch: str, device: torch.device, usable: list[support.Candidate]) -> bool:
    passed = []
    for weights in formats.GEMM_FORMATS:
        activations = dispatch.default_activations(arch, weights, options.Options())
        has_quantizers = device.type != "cpu" and weights in formats.FORMATS
        for layout in dict.fromkeys(each.layout or "row_major" for each in usable if has_quantizers):
            measure = functools.partial(_quantizer_error, weights, layout, device)
            passed.append(_check(f"quantizers, {weights} in {layout}", measure, 1e-3))
        for each in usable:
            if support.refusal(each, Problem(arch, weights, activations, _N, _K, each.layout or "row_major")) is None:
                measure = functools.partial(_gemm_error, each.name, weights, activations, device)
                passed.append(_check(f"{each.name} GEMM, {weights} x {activations}", measure, _BOUND))
    return all(passed)


def run(args: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    arch, nvcc = machine.device_arch(device), machine.nvcc()
    print(
        f"GPU: {torch.cuda.get_device_name()} ({arch})" if device.type == "cuda" else "GPU: none, so the reference runs"
    )
    versions = {"python": platform.python_version(), **{package: _version(package) for package in _PACKAGES}}
    if versions["vllm"] != _ABSENT:
        unsupported = f"not supported; the plugin needs {' or '.join(compat.VERSIONS)}"
        versions["vllm"] += f" ({'supported' if compat.is_supported(versions['vllm']) else unsupported})"
    versions["nvcc"] = "{}.{} at {}".format(*machine.nvcc_version(nvcc), nvcc) if nvcc else "not found"
    print("\nVersions:", *(f"  {name:20}{version}" for name, version in versions.items()), sep="\n")
    print(f"\nSettings: {options.resolve().to_json()}")
    for shown in (arch, "sm_90") if arch == "cpu" else (arch,):
        print(f"\nBackends on {shown}:" if shown == arch else f"\nBackends if this machine had an {shown} GPU:")
        for each in support.candidates(shown):
            print(f"  {each.name:20}{machine.missing(each.module) or 'usable'}")
    usable = [each for each in support.candidates(arch) if machine.missing(each.module) is None]
    if args.no_check:
        return int(not usable)
    print("\nSelf-check (the first run builds the kernels):")
    return int(not (_self_check(arch, device, usable) and usable))

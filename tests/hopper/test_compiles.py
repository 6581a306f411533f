"""Both GEMMs compile for sm_90a with no GPU, and the result loads."""

import ctypes
import re
import subprocess
from dataclasses import replace

import pytest
import torch
import triton

from mx_kernels.backends import Fused, Problem
from mx_kernels.backends.hopper import cutedsl as cutedsl_sm90
from mx_kernels.backends.hopper import cutlass as cutlass_sm90
from mx_kernels.backends.hopper.cutedsl import grouped as cutedsl_grouped
from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.build import jit, machine
from mx_kernels.plan import options
from mx_kernels.spec.experts import SILU, Gating
from mx_kernels.spec.formats import FOLDED
from tests.matrix import matrix
from tests.moe.test_compiles import layer_of

pytestmark = pytest.mark.skipif(machine.cutlass_headers() is None, reason="the Hopper compilers install on Linux only")

WEIGHTS = ["mxfp8", "mxfp4", "nvfp4", "fp8_block"]
VARIANTS = [
    ("mxfp8", 0),
    ("mxfp4", -1),
    *(pytest.param(weights, slice(None), marks=pytest.mark.full) for weights in ("mxfp8", "mxfp4")),
]


def built(backend, weights, which, dtype=torch.bfloat16):
    builds = backend.builds(Problem("sm_90", weights, "mxfp8", 4096, 4096, FOLDED, dtype))
    return list(jit.ensure(builds[which] if isinstance(which, slice) else [builds[which]], options.resolve().cache_dir))


def cutlass_builds(weights):
    problem = "sm_90", weights, "mxfp8", 4096, 4096, FOLDED
    builds = [*cutlass_sm90.builds(Problem(*problem)), *cutlass_sm90.builds(Fused(*problem, gating=Gating()))]
    return builds + [
        each for inner in (4096, 256) for each in grouped.builds(layer_of("sm_90", weights, FOLDED, intermediate=inner))
    ]


@pytest.mark.full
@pytest.mark.parametrize("weights", WEIGHTS)
def test_every_cutlass_variant_loads_and_spills_no_registers(weights):
    assert_no_spills(cutlass_builds(weights))


def test_the_cutlass_variants_with_the_fewest_spare_registers_spill_none():
    names = (
        *(
            "mxfp4-tilestore-gated-product-silu-256x1",
            "mxfp4-rowstore-gated-product-silu-256x1",
            "mxfp4-rowstore-plain-64x2",
        ),
        *("mxfp8-tilestore-gated-product-silu-256x1", "mxfp8-rowstore-plain-256x1"),
        *("nvfp4-tilestore-plain-256x1", "nvfp4-rowstore-plain-256x1", "nvfp4-rowstore-plain-64x2"),
        "fp8block-tilestore-gated-product-silu-256x1",
    )
    builds = {each.name: each for weights in WEIGHTS for each in cutlass_builds(weights)}
    assert_no_spills([builds[f"cutlass-{name}"] for name in names])


@pytest.mark.full
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_no_gate_spills_registers(activation):
    gating = Gating(activation, 7.0)
    layers = (layer_of("sm_90", weights, FOLDED, intermediate=4096) for weights in ("mxfp4", "fp8_block"))
    builds = [each for layer in layers for each in grouped.builds(replace(layer, gating=gating))]
    for weights in WEIGHTS:
        builds += cutlass_sm90.builds(Fused("sm_90", weights, "mxfp8", 4096, 4096, FOLDED, gating=gating))
    assert_no_spills(builds)


def assert_no_spills(builds):
    """A spill needs a stack frame."""
    assert builds
    for path in jit.ensure(builds, options.resolve().cache_dir):
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        assert "arch = sm_90a" in usage and re.findall(r"Gemm.*\n.* STACK:(\d+)", usage) == ["0"], (path.name, usage)
        assert ctypes.CDLL(str(path)).mx_gemm


@matrix(dtype=[torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("weights", "which"), VARIANTS)
def test_cutedsl(weights, which, dtype):
    for path in built(cutedsl_sm90, weights, which, dtype):
        assert b"sm_90a" in path.read_bytes() and b"mx_cutedsl_gemm" in path.read_bytes()
        assert callable(cutedsl_sm90.library.load(path))


@pytest.mark.parametrize(
    "weights", ["nvfp4", "fp8_block", *(pytest.param(each, marks=pytest.mark.full) for each in ("mxfp8", "mxfp4"))]
)
def test_cutedsl_with_fusions_and_for_experts(weights):
    problem = Fused("sm_90", weights, "mxfp8", 4096, 4096, FOLDED, gating=SILU, rounding="rceil")
    builds = [*cutedsl_sm90.builds(problem), *cutedsl_grouped.builds(layer_of("sm_90", weights, FOLDED))]
    for path, kernel in zip(jit.ensure(builds, options.resolve().cache_dir), (b"gemm", b"down"), strict=True):
        assert b"mx_cutedsl_" + kernel in path.read_bytes() and callable(cutedsl_sm90.library.load(path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)])
def test_cutedsl_for_16_bit_weights(dtype):
    (path,) = jit.ensure(plain.builds(dtype)[:1], options.resolve().cache_dir)
    assert b"mx_cutedsl_gemm" in path.read_bytes() and callable(cutedsl_sm90.library.load(path))

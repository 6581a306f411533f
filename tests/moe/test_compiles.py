"""The Triton expert kernels compile for each kind of GPU, with none present."""

import dataclasses

import pytest
import torch

from mx_kernels.backends.experts import Layer
from mx_kernels.backends.triton import grouped, launch, moe
from mx_kernels.ops.experts import problem_of
from mx_kernels.plan.options import Options
from mx_kernels.spec.experts import SILU
from mx_kernels.spec.formats import FOLDED
from tests.runtime.test_triton_compiles import compiled  # noqa: F401

CPU = torch.device("cpu")


def layer_of(arch, format, layout, mapped=0, top_k=1, activation="silu", intermediate=96):
    problem = problem_of(
        arch, format, layout, 4096 + 160, intermediate, torch.bfloat16, Options(), static=format == "fp8"
    )
    dtypes = (torch.int64 if mapped else torch.int32, torch.float32, torch.int32)
    sizes = {"experts": 128, "mapped": mapped, "top_k": top_k, "weight_on_input": bool(mapped)}
    return Layer(**vars(problem), **sizes, gating=SILU._replace(activation=activation), routing_dtypes=dtypes)


@pytest.mark.parametrize(
    ("arch", "format", "layout"),
    [
        ("sm_90", "mxfp4", FOLDED),
        ("gfx950", "fp8_block", "row_major"),
        *(
            pytest.param(arch, format, layout, marks=pytest.mark.full)
            for arch in ("sm_80", "sm_90", "sm_100", "sm_120", "gfx950")
            for format, layout in (
                ("fp8", FOLDED),
                ("fp8_block", FOLDED),
                ("mxfp8", "row_major"),
                ("mxfp4", "row_major"),
            )
        ),
    ],
)
def test_triton(arch, compiled, format, layout):  # noqa: F811
    layer = layer_of(arch, format, layout, *(() if format == "fp8" else (512, 3, "situ")))
    grouped.Gemm(layer, Options(), CPU)
    assert len({each.name for each in compiled}) == 7
    for each in compiled:
        ptx = each.asm.get("ptx", "")
        assert ("griddepcontrol.wait" in ptx) == (launch.capability(arch) >= 90)
        if (each.name, arch, layout) == ("mx_grouped_gemm", "sm_90", FOLDED):
            assert "f32.e4m3.e4m3" in ptx


@pytest.mark.parametrize("interleaved", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_activation_with_adapters(interleaved):
    layer = layer_of("sm_90", "mxfp4", FOLDED, intermediate=2880)
    variants = moe.variants(dataclasses.replace(layer, adapted=True, interleaved_adapters=interleaved))
    for few in (False, True):
        ptx = launch.compile_variant(variants["act", few, False], "sm_90").asm["ptx"]
        assert "griddepcontrol.wait" in ptx and "ld.global.b16" not in ptx

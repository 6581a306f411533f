"""The Triton kernels compile for each kind of GPU, with none present."""

import pytest
import torch

from mx_kernels.backends import Problem
from mx_kernels.backends.triton import gemm, launch, producers, rotary, router, top_k
from mx_kernels.plan.options import Options
from mx_kernels.spec.formats import FOLDED, MXFP4, MXFP8
from tests.matrix import matrix
from tests.runtime import kernels

SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 227 * 1024, "sm_120": 99 * 1024, "gfx950": 65536}
ARCHS = ["sm_90", "sm_100", "gfx950", "sm_80", pytest.param("sm_120", marks=pytest.mark.full)]


@pytest.fixture
def compiled(monkeypatch, arch):
    """Receives each kernel that a call builds."""
    built = {}

    def load(variant, device):
        built[variant] = launch.compile_variant(variant, arch)
        assert built[variant].metadata.shared <= SHARED_MEMORY[arch]
        return lambda *arguments: None

    monkeypatch.setattr(launch, "load", load)
    monkeypatch.setattr(producers, "_plan", producers._plan.__wrapped__)
    monkeypatch.setattr(producers, "_fold_plan", producers._fold_plan.__wrapped__)
    return built.values()


@pytest.mark.parametrize("arch", ARCHS)
def test_producers(arch, compiled):
    x = torch.zeros(1, 2 * 160, dtype=torch.bfloat16)
    kernels.quantize(x.float()[:, ::2], MXFP8, "rceil", "swizzle_128x4")
    kernels.act_mul_and_quant(*x.chunk(2, -1), MXFP4, "even", "aiter_shuffle", "gelu")
    kernels.act_mul_and_quant(x[:, 0::2], x[:, 1::2], MXFP8, "even", FOLDED, "silu", 7.0, 1.702, 1.0)
    kernels.add_rms_norm_and_quant(x.half(), x.half(), x[0], 1e-6, MXFP4, "rceil", FOLDED, [torch.zeros(100)] * 2)
    kernels.rms_norm_and_quant(x.repeat(1, 64), x[0].repeat(64), 1e-6, MXFP8, "rceil", "swizzle_8x4")
    kernels.fold(x.to(MXFP8.dtype), torch.zeros(1, 10, dtype=torch.uint8), "row_major", x[0].to(torch.uint8))
    assert len({each.name for each in compiled}) == 4
    for each in compiled:
        assert ("griddepcontrol.wait" in each.asm.get("ptx", "")) == (launch.capability(arch) >= 90)


@pytest.mark.parametrize("arch", ["sm_90"])
@pytest.mark.parametrize(("format", "layout"), [(MXFP8, FOLDED), (MXFP4, "row_major")], ids=["folded", "row_major"])
def test_the_hot_kernel_loads_16_bytes_and_keeps_its_values_in_registers(compiled, format, layout):
    kernels.act_mul_and_quant(*torch.zeros(2, 1, 14336, dtype=torch.bfloat16), format, "rceil", layout)
    for each in compiled:
        loads = [line for line in each.asm["ptx"].splitlines() if "ld.global" in line]
        shifts = [line for line in loads if ".v4.b32" not in line]
        assert loads and len(shifts) == (1 + len(loads) // 3 if layout == FOLDED else 0)
        assert all(".v2.b32" in line for line in shifts[1:])  # after the word that says whether there are any
        assert each.metadata.shared <= 4 * each.metadata.num_warps


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("weights", ["mxfp8", "mxfp4"])
def test_gemm(arch, compiled, weights):
    layout = {"sm_90": FOLDED, "sm_100": "swizzle_128x4"}.get(arch, "row_major")
    gemm.prepare(Problem(arch, weights, weights, 136, 4096, layout), Options(), torch.device("cpu"), "triton")
    assert {each.name for each in compiled} == {"mx_decode", "mx_gemm", "mx_sum_splits"}


@matrix(arch=["sm_90"], layout=["row_major", FOLDED])
def test_nvfp4_gemm(arch, compiled, layout):
    gemm.prepare(Problem(arch, "nvfp4", "mxfp8", 136, 4096, layout), Options(batch_invariant=True), "cpu", "triton")
    assert {each.name for each in compiled} == {"mx_decode", "mx_gemm"}


@matrix(angles=[torch.bfloat16, torch.float32], size=rotary.HEAD_SIZES, normed=[False, True])
def test_the_rotary_kernel_moves_16_bytes_at_a_time_and_reads_only_indices_and_gains_early(angles, size, normed):
    compiled = launch.compile_variant(rotary.variant(torch.bfloat16, angles, size, normed=normed), "sm_90")
    early, late = (
        [line for line in part.splitlines() if "ld.global" in line or "st.global" in line]
        for part in compiled.asm["ptx"].split("griddepcontrol.wait")
    )
    assert [line.split("ld.global.")[1].split()[0] for line in early] == ["b64"] * 2 + ["v4.b32"] * 2 * normed
    assert all(".v4.b32" in line for line in late) and compiled.metadata.shared == 0
    assert "launch_dependents" not in compiled.asm["ptx"]


@pytest.mark.parametrize("size", rotary.HEAD_SIZES)
def test_the_rotary_kernel_stores_eight_fp8_values_at_a_time(size):
    compiled = launch.compile_variant(rotary.variant(torch.bfloat16, torch.bfloat16, size, fp8=True), "sm_90")
    early, late = compiled.asm["ptx"].split("griddepcontrol.wait")
    assert early.count("ld.global") == 2 and "st.global" not in early and compiled.metadata.shared == 0
    assert (late.count("st.global.v4.b32"), late.count("st.global.v2.b32"), late.count("st.global")) == (2, 4, 6)


def test_the_router_reads_its_parameters_early_and_writes_nothing_until_then():
    compiled = launch.compile_variant(router.variants(torch.bfloat16, 2880)[-1], "sm_90")
    early, late = compiled.asm["ptx"].split("griddepcontrol.wait")
    rows = [part.count("ld.global.v4") / 2 for part in (early, late)]  # a thread has 32 bytes of each
    assert rows == [1 + router.GROUP, 2] and "st.global" not in early


@matrix(experts=[32, 512])
def test_experts_are_chosen_within_a_warp_and_only_after_the_wait(experts):
    early, late = launch.compile_variant(top_k.variant(torch.bfloat16, experts), "sm_90").asm["ptx"].split(".wait")
    assert "launch_dependents" in late and "ld.global" not in early and "st.global" not in early
    assert "redux.sync.max" in late and "redux.sync.min" in late and ".shared" not in late

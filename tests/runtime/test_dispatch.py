"""Which backend runs each GEMM."""

import pytest
import torch

import mx_kernels as mx
from mx_kernels.build import machine


def run(weight, *sizes, format="mxfp8", **keywords):
    return [mx.gemm(*mx.quantize(torch.ones(m, weight.k), format), weight, **keywords) for m in sizes]


def prepared(n=128, k=128, format="mxfp8", **options):
    return mx.prepare_weight(*mx.quantize(torch.randn(n, k), format), format, **options)


@pytest.mark.parametrize(
    ("arch", "weights", "m", "n", "k", "options", "expected"),
    [
        ("sm_90", "mxfp8", 32, 4096, 14336, {"low_m_max": 32}, "cutedsl"),
        ("SM90a", "mxfp4", 33, 4096, 14336, {"low_m_max": 32}, "cutlass"),
        ("sm_90", "mxfp8", 1, 136, 1376, {}, "cutedsl"),
        ("sm_90", "mxfp8", 4096, 136, 1376, {}, "cutlass"),
        ("sm_90", "mxfp8", 4096, 128, 1 << 17, {}, "cutlass"),
        ("sm_90", "mxfp8", 4096, 128, (1 << 17) + 32, {}, "cutedsl"),
        ("sm_90", "mxfp8", 1, 4096, 4096, {"low_m_max": 0}, "cutlass"),
        ("sm_90", "mxfp8", 4096, 4096, 4096, {"gemm_backend": "cute-dsl"}, "cutedsl"),
        ("sm_90", "mxfp4", 1, 4096, 4096, {"gemm_backend": "triton"}, "triton"),
        ("sm_100", "mxfp8", 32, 4096, 4096, {}, "cutedsl"),
        ("sm_100", "mxfp8", 33, 4096, 4096, {}, "cutlass"),
        ("sm_100", "mxfp8", 512, 136, 256, {}, "cutedsl"),
        ("sm_100", "mxfp8", 512, 96, 256, {}, "triton"),
        ("sm_100", "mxfp8", 512, 256, 96, {}, "triton"),
        ("sm_100", "mxfp4", 512, 4096, 4096, {}, "cutedsl"),
        ("sm_100", "mxfp4", 1, 4096, 4096, {"activations": "mxfp8"}, "triton"),
        ("sm_107", "mxfp8", 33, 4096, 4096, {}, "cutlass"),
        ("sm_107", "mxfp4", 1, 4096, 4096, {}, "cutedsl"),
        ("sm_122", "mxfp4", 1, 4096, 4096, {}, "cudnn"),
        ("sm_120", "mxfp8", 1, 4096, 4096, {}, "cutlass"),
        ("gfx950", "mxfp4", 1, 4096, 4096, {}, "aiter"),
        ("gfx950", "mxfp8", 1, 4096, 4096, {}, "triton"),
        ("sm_80", "mxfp4", 1, 4096, 4096, {}, "triton"),
        ("cpu", "mxfp4", 1, 4096, 4096, {}, "reference"),
    ],
)
def test_select_backend(arch, weights, m, n, k, options, expected):
    assert mx.select_backend(arch=arch, weights=weights, m=m, n=n, k=k, **options) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "hopper"}, "arch='hopper'"),
        ({"weights": "int4"}, "weights='int4'"),
        ({"m": -1}, "m=-1"),
        ({"n": 0}, "n=0"),
        ({"k": 48}, "k=48"),
        ({"arch": "sm_80", "gemm_backend": "cutlass"}, "gemm_backend='cutlass' cannot run.*no such backend"),
        ({"arch": "sm_100", "weights": "mxfp4", "gemm_backend": "cutlass"}, "no kernel for mxfp4"),
    ],
)
def test_select_backend_refuses(change, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        mx.select_backend(**{"arch": "sm_90", "weights": "mxfp8", "m": 1, "n": 256, "k": 256} | change)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_m_is_read_on_each_call(simulate, arch):
    calls = simulate(arch)
    run(prepared(low_m_max=32), 2048, 1, 32, 33)
    assert calls == [("cutlass", 2048), ("cutedsl", 1), ("cutedsl", 32), ("cutlass", 33)]


def test_batch_invariant_mode_keeps_to_one_backend(simulate):
    calls = simulate("sm_90")
    run(prepared(batch_invariant=True), 1, 32, 33, 512)
    assert len({name for name, _ in calls}) == 1


def test_a_backend_forced_after_loading_applies_to_every_call(simulate, monkeypatch):
    calls, weight = simulate("sm_90"), prepared()
    expected = run(weight, 1, 512)
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "triton")
    torch.testing.assert_close(run(weight, 1, 512), expected)
    assert calls[2:] == [("triton", 1), ("triton", 512)]


def test_a_fallback_is_logged_once_and_is_an_error_when_strict_or_forced(simulate, monkeypatch, caplog):
    calls = simulate("sm_90")
    monkeypatch.setattr(machine, "missing", lambda module: "nvcc was not found" if module == "hopper.cutlass" else None)
    run(prepared(), 512, 512)
    assert calls == [("cutedsl", 512)] * 2
    assert caplog.text.count("nvcc was not found") == 1
    for option in ({"strict": True}, {"gemm_backend": "cutlass"}):
        with pytest.raises(RuntimeError, match="nvcc was not found"):
            run(prepared(**option), 512)


def test_float32_output_takes_the_triton_gemm(simulate):
    calls = simulate("sm_90")
    assert run(prepared(), 4, out_dtype=torch.float32)[0].dtype == torch.float32
    assert calls == [("triton", 4)]

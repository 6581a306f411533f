"""The FlashInfer and AITER backends, on stand-ins that check each call against the vendor's contract."""

import ast
import inspect
import os
import sys
from pathlib import Path

import pytest
import torch

import mx_kernels as mx
from mx_kernels.build import machine
from tests import vendors


@pytest.fixture
def vendor(monkeypatch):
    def start(arch):
        if arch == "gfx950":
            vendors.install_aiter(lambda name, module: monkeypatch.setitem(sys.modules, name, module))
        else:
            pytest.importorskip("flashinfer")
            vendors.install_flashinfer(monkeypatch.setattr)
        monkeypatch.setattr(machine, "device_arch", lambda device: arch)
        monkeypatch.setattr(machine, "missing", lambda module: None)
        vendors.calls.clear()

    return start


def rough(rows, k):
    """Every block has its own magnitude, so that scales read from the wrong place show."""
    return (torch.randn(rows, k) * 2.0 ** torch.randint(-6, 7, (rows, k // 32)).repeat_interleave(32, 1)).bfloat16()


def multiply(format, m, n, k, **options):
    """Checks one GEMM, and returns the vendor's kernels that it called."""
    x, w, bias = mx.quantize(rough(m, k), format), mx.quantize(rough(n, k), format), torch.randn(n).bfloat16()
    vendors.calls.clear()
    y = mx.gemm(*x, mx.prepare_weight(*w, format, **options), bias)
    expected = mx.dequantize(*x, format) @ mx.dequantize(*w, format).T + bias
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < 5e-3
    return list(vendors.calls)


@pytest.mark.parametrize(
    ("arch", "format", "n", "k", "low", "high"),
    [
        ("sm_100", "mxfp8", 256, 1376, "cute-dsl", "cutlass"),
        ("sm_103", "mxfp8", 136, 256, "cute-dsl", "cute-dsl"),
        ("sm_100", "mxfp4", 136, 160, "cute-dsl", "cute-dsl"),
        ("sm_120", "mxfp8", 256, 160, "cutlass", "cutlass"),
        ("sm_121", "mxfp4", 256, 160, "cudnn", "cudnn"),
        ("gfx950", "mxfp4", 72, 160, "gemm_afp4wfp4", "gemm_afp4wfp4"),
    ],
)
def test_each_m_reaches_its_kernel_after_both_are_warm(vendor, arch, format, n, k, low, high):
    vendor(arch)
    assert {name for name, _ in multiply(format, 200, n, k)} == {low, high}
    for m, name in ((1, low), (32, low), (33, high), (129, high)):
        assert multiply(format, m, n, k) == [(name, m)]


@pytest.mark.parametrize(("n", "k"), [(96, 256), (256, 96), (132, 256)])
def test_shapes_that_flashinfer_refuses_go_to_triton(n, k):
    assert {mx.select_backend("sm_100", "mxfp8", m, n, k) for m in (1, 512)} == {"triton"}


def test_an_autotuning_run_at_large_m_tunes_the_low_bucket_too(vendor):
    vendor("sm_100")
    from flashinfer import autotune

    multiply("mxfp8", 1, 128, 256)
    with autotune(True):
        assert multiply("mxfp8", 300, 128, 256) == [("cute-dsl", 32), ("cutlass", 300)]


@pytest.mark.parametrize(
    ("arch", "format", "kernel"), [("sm_100", "mxfp8", "cutlass"), ("gfx950", "mxfp4", "gemm_afp4wfp4 split 1")]
)
def test_batch_invariance_takes_one_kernel_with_no_split(vendor, arch, format, kernel):
    vendor(arch)
    assert {name for m in (1, 64) for name, _ in multiply(format, m, 128, 256, batch_invariant=True)} == {kernel}


@pytest.mark.skipif("AITER_SOURCE" not in os.environ, reason="set AITER_SOURCE to a checkout of ROCm/aiter")
def test_aiter_stand_ins_have_the_real_parameters():
    files = ["quant", "shuffle", "gemm_op_a4w4", "triton/activation", "triton/quant/quant"]
    real = {
        node.name: [each.arg for each in node.args.args]
        for file in (*files, "triton/gemm/basic/gemm_afp4wfp4", "triton/_triton_kernels/gemm/basic/gemm_afp4wfp4")
        for node in ast.parse(Path(os.environ["AITER_SOURCE"], f"aiter/ops/{file}.py").read_text()).body
        if isinstance(node, ast.FunctionDef)
    }
    for functions in vendors.AITER.values():
        for function in functions:
            assert list(inspect.signature(function).parameters) == real[function.__name__]

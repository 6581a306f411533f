"""Simulated Blackwell, where the plugin rewrites vLLM's FlashInfer graphs. The eager model is stock vLLM's."""

from dataclasses import replace

import pytest
import torch

from tests.matrix import matrix
from tests.vllm_plugin.cases import LAYERS, OPS_OFF, OPS_ON, Case
from tests.vllm_plugin.results import BOUNDS, GEMMS, error
from tests.vllm_plugin.simulator import Machine

pytest.importorskip("flashinfer")

ARCH = "sm_100"
STOCK = {"quantize": GEMMS, "cute-dsl": GEMMS}


@matrix(model=["Llama", "Qwen3"], format=["mxfp8", "mxfp4"], ops=["on", "off"])
def test_every_site_fuses_and_each_m_reaches_its_backend(gpu, model, format, ops):
    result = gpu.run(Case(model, format, custom_ops=OPS_ON if ops == "on" else OPS_OFF))
    result.assert_every_site_fused(format)
    for m in result.outputs:
        backend = "cutlass" if format == "mxfp8" and m > 32 else "cute-dsl"
        assert result.count(m) == {"quantize": LAYERS, backend: GEMMS}
        assert result.count(m, eager=True) == STOCK


def test_without_the_toggle_nothing_of_ours_is_in_the_graph(gpu):
    gpu.run(Case(rows=()))
    result = gpu.run(Case(custom_ops=("+rms_norm", "+silu_and_mul")))
    assert result.graphs and not [name for graph in result.graphs for name in graph if name.startswith("mx_")]
    assert all(result.count(m) == STOCK for m in result.outputs)
    assert not result.lines("INFO") + result.lines("WARNING")


def test_the_override_applies_to_eager_calls_too(gpu):
    case = Case("Qwen3", rows=(1, 33), engine={"enforce_eager": True})
    stock, forced = gpu.run(case), gpu.run(replace(case, environment={"MX_FUSION_GEMM_BACKEND": "cutlass"}))
    for m in case.rows:
        assert (stock.count(m), forced.count(m)) == (STOCK, {"cutlass": GEMMS})
        assert torch.equal(forced.outputs[m], stock.outputs[m])


def test_a_shape_that_cutlass_refuses_stays_on_cutedsl(gpu):
    assert gpu.call("snippets:mm_mxfp8_backends", 300, [136, 160]) == ["cute-dsl", "cutlass"]


@pytest.mark.full
def test_an_explicit_linear_backend_is_kept(gpu):
    result = gpu.run(Case("Qwen3", engine={"linear_backend": "flashinfer_cutlass"}))
    result.assert_every_site_fused("mxfp8")
    assert result.count(1) == {"quantize": LAYERS, "cutlass": GEMMS}


def test_a_backend_pinned_for_one_format_is_kept(gpu):
    pinned = {"kernel_config": {"linear_backend_per_quant": {"mxfp8": "flashinfer_cutlass"}}}
    result = gpu.run(Case("Qwen3", rows=(1,), engine=pinned))
    assert result.count(1) == {"quantize": LAYERS, "cutlass": GEMMS}


def test_a_weight_only_checkpoint_gets_no_quantized_activations_unsaid(gpu):
    result = gpu.run(Case("Qwen3", "mxfp4", source="weight-only", rows=()))
    (kernel,) = result.kernels
    warning = f"mx-fusion: the checkpoint is weight-only, but vLLM's {kernel} quantizes its activations"
    assert (warning in result.lines("WARNING")) == kernel.startswith("FlashInfer")
    assert any("weight-only" in line for line in result.lines("WARNING"))


def test_nvfp4_is_left_alone(gpu):
    before, after = gpu.call("snippets:nvfp4_graph")
    assert before == after and "vllm.flashinfer_mm_fp4.default" in after
    forced = {"MX_FUSION_ACTIVATIONS": "mxfp8", "MX_FUSION_GEMM_BACKEND": "triton"}
    result = gpu.run(Case("Qwen3", "nvfp4", rows=(), environment=forced))
    assert result.kernels and not any(name.startswith("MxFusion") for name in result.kernels)
    assert any("NVFP4 is left alone on sm_100" in line for line in result.lines("INFO"))


def test_an_uncompiled_model_fuses_through_the_manual_table(gpu):
    result = gpu.run(case := Case(source="modelopt", rows=(33,), engine={"enforce_eager": True}))
    stock = gpu.run(replace(case, custom_ops=()))
    assert result.summary.startswith("fused 2 activation and 0 norm sites")
    assert (result.count(33), stock.count(33)) == ({**STOCK, "quantize": GEMMS - LAYERS}, STOCK)
    assert error(result.outputs[33], stock.outputs[33]) < BOUNDS["mxfp8"]


def test_the_manual_table_writes_the_layout_that_torchs_gemm_reads(gpu):
    case = Case(source="modelopt", engine={"enforce_eager": True, "linear_backend": "torch"})
    kernels, ours, theirs = gpu.call("snippets:manual_scales", case, gpu.folder)
    assert kernels == {"TorchMxFp8LinearKernel"} and ours.equal(theirs)


def test_our_forced_kernel_gets_no_input_in_vllms_layout(gpu):
    case = Case(source="modelopt", engine={"enforce_eager": True})
    assert len(gpu.call("snippets:inputs_that_vllm_would_quantize", case, gpu.folder)) == GEMMS
    forced = replace(case, environment={"MX_FUSION_GEMM_BACKEND": "triton"})
    assert not gpu.call("snippets:inputs_that_vllm_would_quantize", forced, gpu.folder)


@pytest.mark.full
def test_sm_120_keeps_cutlass_at_every_m(tmp_path):
    with Machine("sm_120", tmp_path) as machine:
        result = machine.run(Case())
    result.assert_every_site_fused("mxfp8")
    assert all(result.count(m) == {"quantize": LAYERS, "cutlass": GEMMS} for m in result.outputs)


def test_fp8_is_left_alone_even_with_our_gemm_forced(gpu):
    forced = {"MX_FUSION_GEMM_BACKEND": "triton"}
    result = gpu.run(Case("Qwen3", "fp8", "compressed-tensors channel", rows=(), environment=forced))
    assert f"{GEMMS} dense FP8 layers keep vLLM's kernel, since FP8 is left alone" in "\n".join(result.lines("INFO"))
    assert result.kernels and "MxFusionFp8LinearKernel" not in result.kernels

"""Simulated gfx950, on a Quark MXFP4 Llama. The eager model is stock vLLM's."""

import pytest

from tests.vllm_plugin.cases import LAYERS, OPS_OFF, TOGGLE, Case
from tests.vllm_plugin.results import BOUNDS, GEMMS, error

ARCH = "gfx950"
ROWS = (1, 31, 32, 33, 64, 65, 256)


@pytest.mark.parametrize(
    "custom_ops", [("+rms_norm", "+silu_and_mul", TOGGLE), pytest.param(OPS_OFF, marks=pytest.mark.full)]
)
def test_the_flag_alone_hands_aiters_fused_scales_to_its_gemm(gpu, custom_ops):
    result = gpu.run(Case("Llama", "mxfp4", "quark", custom_ops, intermediate=384, rows=ROWS))
    result.assert_every_site_fused("mxfp4")
    for m in ROWS:
        assert result.count(m) == {"act_mul_and_mxfp4_quant": LAYERS, "quantize": LAYERS, "gemm_afp4wfp4": GEMMS}
        assert result.count(m, eager=True) == {"quantize": GEMMS, "gemm_afp4wfp4": GEMMS}


def test_one_graph_follows_the_assembly_paths_rule_and_its_layout_at_each_m(gpu):
    result = gpu.run(Case("Qwen3", "mxfp4", "quark", OPS_OFF, assembly=True, rows=ROWS))
    result.assert_every_site_fused("mxfp4")
    for m in ROWS:
        assert result.count(m) == {"quantize": LAYERS, "gemm_afp4wfp4_preshuffle" if m <= 64 else "gemm_a4w4": GEMMS}
        assert error(result.outputs[m], result.eager[m]) == 0


def test_mxfp8_takes_our_kernel(gpu):
    eager, compiled, report = gpu.call("snippets:mxfp8_quantizer", "row_major")
    assert [(site.pattern, site.format) for site in report.fused] == [("silu*mul", "mxfp8")]
    assert error(compiled, eager) < BOUNDS["mxfp8"]

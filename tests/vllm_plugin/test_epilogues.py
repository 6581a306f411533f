"""vLLM's real graphs, on backends whose GEMMs take on the activation and their input's quantization."""

import pytest

from tests.vllm_plugin.cases import LAYERS, OPS_OFF, OPS_ON, Case

ARCH = "sm_90"
FULL = pytest.mark.full
LAYER = {
    1: ["cutedsl", "cutedsl rounding", "cutedsl gated", "cutedsl rounding"],
    20: ["cutedsl"] * 4,
    65: ["cutlass", "cutlass", "cutlass gated", "cutlass"],
}


@pytest.mark.parametrize(
    ("model", "ops"),
    [("Llama", OPS_OFF), pytest.param("Llama", OPS_ON, marks=FULL), pytest.param("Qwen3", OPS_ON, marks=FULL)],
)
def test_each_m_of_one_graph_gets_its_own_kernels(gpu, model, ops):
    # A cut-off of its own keeps these graphs apart from other tests' in the compile caches.
    case = Case(model, custom_ops=ops, rows=tuple(LAYER), environment={"MX_FUSION_LOW_M_MAX": "24"})
    result = gpu.call("epilogues:run", case, gpu.folder)
    result.assert_every_site_fused("mxfp8")
    assert result.calls == {m: launches * LAYERS for m, launches in LAYER.items()}
    assert result.eager_calls[1] == ["cutedsl rounding"] * 4 * LAYERS
    assert result.summary.endswith(
        f"; {2 * LAYERS} GEMMs with the input's quantization for M <= 2"
        f"; {LAYERS} GEMMs with the activation for M <= 16 and M >= 65"
    )

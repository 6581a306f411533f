"""The serving benchmark's cut-down families, as vLLM builds them on a simulated sm_90."""

import pytest

from benchmarks.serving.models import MODELS

ARCH = "sm_90"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layers", "experts"),
    [("qwen3.5-4-layers", 4, ("nvfp4", 256, 2048, 512, 8)), ("kimi-k3-4-layers", 3, ("mxfp4", 32, 3584, 3072, 16))],
)
def test_the_experts_and_the_16_bit_projections_are_ours(gpu, tmp_path, name, layers, experts):
    model = MODELS[name]
    model.write(tmp_path)
    environment = {"MX_FUSION_ACTIVATIONS": model.activations or "auto"}
    _, found, _, has_plain, _ = gpu.call("decisions:decide", tmp_path, {}, environment)
    assert [each[:5] for each in found.values()] == [experts] * layers
    assert has_plain and model.top_k == experts[-1]

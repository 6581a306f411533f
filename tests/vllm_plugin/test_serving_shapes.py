"""The serving benchmark's families, graphs and worker, against vLLM on a simulated sm_90."""

import pytest

from benchmarks.serving import engines, schedule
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


def test_a_side_with_graphs_has_those_that_vllms_setting_would_replay(gpu, tmp_path):
    plain, job = schedule.plan_groups(["--formats", "fp8-channel", "--sides", "stock", "stock-graphs"])
    job.random.write(tmp_path)
    setting = gpu.call("benchmarking:prompt_graphs", tmp_path, {"max_prefill_cudagraph_capture_tokens": 2048})
    named, default = (
        gpu.call("benchmarking:prompt_graphs", tmp_path, engines.settings_of(each)["compilation_config"])
        for each in (job, plain)
    )
    assert named == setting == [128, 640, 1024, 2048]
    assert default == gpu.call("benchmarking:prompt_graphs", tmp_path, {}) == [128, None, None, None]


def test_a_prompts_launches_are_summed_over_its_chunks_and_profiled(gpu):
    earlier = [{"old": 1}, {"one of two": 1, "the other": 1}, {}]
    seconds, functions = gpu.call("benchmarking:launches", earlier, [{"a": 400}, {"a": 200}, {}, {"b": 700}], 2)
    assert seconds == 600
    assert functions[0].endswith("in all")
    assert [line.split()[2] for line in functions if " run_step " in line] == ["2.0"]

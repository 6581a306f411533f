"""The rotary embedding joins the cache's write, on a simulated sm_90."""

import math

import pytest

from tests.vllm_plugin.cases import LAYERS, OPS_ON, Case, tokens
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.results import BOUNDS, median_error
from tests.vllm_plugin.simulator import Machine

ARCH = "sm_90"
FP8 = {"kv_cache_dtype": "fp8"}
E4M3 = 0.027
"""The relative error of rounding to it, which each of two FP8 caches has by itself."""
LINE = "mx-fusion: one kernel rotates and writes the KV cache"


def run(gpu, case):
    """Checks the model and its caches against the eager one, which has vLLM's two kernels."""
    result, writers, compiled, eager = gpu.call("rotation:run", case, gpu.folder)
    in_caches = math.hypot(BOUNDS["mxfp8"], E4M3, E4M3) if case.engine == FP8 else BOUNDS["mxfp8"]
    for ours, theirs, bound in zip(compiled, eager, [BOUNDS["mxfp8"], *[in_caches] * LAYERS], strict=True):
        written = theirs.any(-1)
        assert ours.any(-1).equal(written) and median_error(ours[written], theirs[written]) < bound
    return result, writers


@pytest.mark.parametrize(
    "case",
    [Case(), Case("Qwen3", custom_ops=(*OPS_ON, "+rotary_embedding")), GptOss()],
    ids=["Llama", "normed heads and the custom operator", "gpt-oss"],
)
def test_every_layer_takes_the_kernel(gpu, case):
    result, writers = run(gpu, case)
    assert writers == ["fused"] * LAYERS and result.lines("INFO").count(LINE) == 1
    assert not [name for graph in result.graphs for name in graph if "rotary" in name or "index" in name]
    assert case.model != "Qwen3" or not any("vllm_ir.rms_norm.default" in graph for graph in result.graphs)


@pytest.mark.parametrize(
    "case",
    [
        Case(engine=FP8),
        Case("Qwen3", custom_ops=(*OPS_ON, "+quant_fp8"), engine=FP8),
        pytest.param(GptOss(engine=FP8), marks=pytest.mark.full),
        pytest.param(Case("Qwen3", engine=FP8, generate_code=True), marks=pytest.mark.full),
    ],
    ids=["Llama", "vLLM's quantizer", "gpt-oss", "generated code"],
)
def test_with_an_fp8_cache_it_also_quantizes_the_queries(gpu, case):
    result, writers = run(gpu, case)
    assert writers == ["fused"] * LAYERS and LINE in result.lines("INFO")
    left = [name for graph in result.graphs for name in graph]
    assert not [name for name in left if "rotary" in name or "clamp" in name]


@pytest.mark.full
def test_generated_code_and_a_warm_start_take_it_too(tmp_path):
    for is_warm in (False, True):
        with Machine(ARCH, tmp_path) as machine:
            result, writers = run(machine, Case(generate_code=True))
        assert writers == ["fused"] * LAYERS and LINE in result.lines("INFO") and bool(result.graphs) != is_warm


def test_a_cached_graph_does_not_serve_another_attention_backend(gpu):
    """vLLM chooses the backend as it loads, so the two engines have the same configuration."""
    case = GptOss(rows=(33,), intermediate=192)  # Other tests count compiled graphs, so it shares none with them.
    fused, writers = run(gpu, case)
    plain = gpu.call("moe:run", case, gpu.folder)
    assert writers == ["fused"] * LAYERS and LINE not in plain.lines("INFO") and plain.cache_key != fused.cache_key
    assert median_error(plain.outputs[33], case.expected(tokens(33))) < BOUNDS["mxfp8"]


@pytest.mark.parametrize(
    "case",
    [
        Case(environment={"MX_FUSION_DISABLE": "rotary"}),
        pytest.param(Case(format=None), marks=pytest.mark.full),
        pytest.param(Case(compilation={"splitting_ops": []}), marks=pytest.mark.full),
    ],
    ids=["disabled", "not ours", "one graph"],
)
def test_other_engines_keep_vllms_kernels(gpu, case):
    result, writers = run(gpu, case)
    assert writers == ["write"] * LAYERS and LINE not in result.lines("INFO")


@pytest.mark.parametrize("form", ["spelt out", "table", "fp8"])
def test_each_form_is_found(gpu, form):
    assert gpu.call("rotation:fused_calls", form) == [0]


def test_the_norms_of_heads_are_taken_on(gpu):
    assert gpu.call("rotation:fused_calls", "table, norms") == [2]


@pytest.mark.parametrize(
    "change", ["only queries", "another epsilon", "computed gain", "part variance", "all heads", "qkv is read later"]
)
def test_other_norms_stay_before_the_kernel(gpu, change):
    assert gpu.call("rotation:fused_calls", f"table, norms, {change}") == [0]


@pytest.mark.parametrize(
    "change",
    [
        *("odd head size", "strided", "turned the other way", "keys have other angles", "one angle for all"),
        *("the caller's tensor", "qkv is read later", "keys are read later", "keys are values"),
        *("table, pairs", "table, part of a head", "table, computed positions"),
        *("fp8, another limit", "fp8, a scale for each head", "fp8, queries are read later"),
    ],
)
def test_what_the_kernel_would_get_wrong_is_left(gpu, change):
    assert gpu.call("rotation:fused_calls", change) == []

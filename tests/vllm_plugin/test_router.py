"""Routers join the norms before them, on a simulated sm_90."""

from dataclasses import replace

import pytest

from fusion_passes.integrations.vllm import compat
from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import OPS_ON, TOGGLE
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.moe_cases import MoeCase, transformers_model
from tests.vllm_plugin.results import BOUNDS, median_error

ARCH = "sm_90"
JOINED = "mx_kernels.norm_and_route.default"


def joined(gpu, case):
    """How many routers are joined in each piece of the graph. The first lies before any attention.

    There is one batch, since an eager run changes the dtype of the rotary table that generated code reads.
    """
    result = gpu.call("moe:run", replace(case, rows=(33,)), gpu.folder)
    assert median_error(result.outputs[33], case.expected(cases.tokens(33))) < BOUNDS["mxfp8"]
    return [graph.count(JOINED) for graph in result.graphs]


@pytest.mark.parametrize(
    "case",
    [
        GptOss(custom_ops=(TOGGLE,)),
        pytest.param(GptOss(custom_ops=OPS_ON), marks=pytest.mark.full),
        pytest.param(GptOss(custom_ops=(TOGGLE,), generate_code=True), marks=pytest.mark.full),
    ],
    ids=["the toggle alone", "custom norms", "generated code"],
)
def test_every_layers_router_is_joined(gpu, case):
    assert joined(gpu, case) == [0, 1, 1]


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (MoeCase("Qwen3Moe"), 1),
        pytest.param(MoeCase("Qwen3Moe", generate_code=True), 1, marks=pytest.mark.full),
        pytest.param(MoeCase("Qwen3Moe", environment={"MX_FUSION_DISABLE": "router"}), 0, marks=pytest.mark.full),
        pytest.param(MoeCase(), 0, marks=pytest.mark.full),
    ],
    ids=["Qwen3", "generated code", "turned off", "beside shared experts"],
)
def test_a_router_is_taken_out_of_the_experts_operator(gpu, case, count):
    result = gpu.call("moe:run", replace(case, rows=(33,)), gpu.folder)
    expected = transformers_model(case).model(cases.tokens(33)[None]).last_hidden_state[0].float()
    assert median_error(result.outputs[33], expected) < BOUNDS["mxfp8"]
    assert [graph.count(JOINED) for graph in result.graphs] == [0, count, count]


def test_a_block_that_we_do_not_know_finds_its_router_where_it_left_it(gpu):
    result = gpu.call("moe:run_in_another_block", case := MoeCase("Qwen3Moe", rows=(33,)), gpu.folder)
    expected = transformers_model(case).model(cases.tokens(33)[None]).last_hidden_state[0].float()
    assert median_error(result.outputs[33], expected) < BOUNDS["mxfp8"]


def test_transformers_block_of_the_same_name_keeps_its_router():
    block = transformers_model(MoeCase("Qwen3Moe")).model.layers[-1].mlp
    assert type(block).__name__ == "Qwen3MoeSparseMoeBlock" and compat.held_gate(block) is None


@pytest.mark.parametrize("name", ["router", pytest.param("norm", marks=pytest.mark.full)])
def test_it_can_be_turned_off(gpu, name):
    assert joined(gpu, GptOss(environment={"MX_FUSION_DISABLE": name})) == [0, 0, 0]


@pytest.mark.parametrize("expert_parallel", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_is_joined_after_an_all_reduce(pair, expert_parallel):
    assert joined(pair, GptOss(custom_ops=(TOGGLE,), engine={"enable_expert_parallel": expert_parallel})) == [0, 1, 1]


@pytest.mark.parametrize("disabled", ["", "topk"])
def test_we_choose_each_layers_experts_unless_that_is_turned_off(gpu, disabled):
    case = GptOss(engine={"enforce_eager": True}, environment={"MX_FUSION_DISABLE": disabled}, rows=(33,))
    result, choices = gpu.call("moe:count_choices", case, gpu.folder)
    assert median_error(result.outputs[33], case.expected(cases.tokens(33))) < BOUNDS["mxfp8"]
    assert result.routed and choices == (0 if disabled else len(result.routed))
    (line,) = [each for each in result.lines("INFO") if "the choice of experts" in each]
    assert line.startswith("mx-fusion: off:" if disabled else "mx-fusion: on:")

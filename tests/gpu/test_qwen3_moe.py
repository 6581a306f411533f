"""A small Qwen3 mixture in FP8, compiled and in graphs, with our router, choice of experts and norms of heads.

The engines that the selected tests need all start at once, so run this file without xdist.
"""

import importlib.util

import pytest

from tests.gpu import engines
from tests.gpu.test_engine_features import DECODED, generate
from tests.gpu.test_moe_vllm import scores_of
from tests.vllm_plugin import cases
from tests.vllm_plugin.moe_cases import MoeCase, transformers_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")]

SOURCES = {
    "blocks": "fp8 block",
    "modelopt": "mixed tensor",
    "quark": "quark channel",
    "two-ranks": "compressed-tensors channel",
}


def case_of(name):
    return MoeCase("Qwen3Moe", "fp8", SOURCES[name])


def start(name, folder):
    cases.write(case_of(name), folder)
    if name == "two-ranks":
        return engines.two_ranks(name, folder, generate, {"tensor_parallel_size": 2})
    return [engines.Engine(name, folder, generate)]


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    yield from engines.running(start, engines.selected_names(request), tmp_path_factory)


@pytest.mark.parametrize("name", SOURCES)
def test_it_scores_tokens_as_the_reference_does(started, name):
    """The unit is what the formats cost in the reference. Medians, since a near tie may pick another expert."""
    for rank in started[name]:
        run = rank.result()
        rounded, exact = (scores_of(transformers_model(case_of(name), each), run.tokens) for each in (True, False))
        cost, errors = (rounded - exact).abs().median(), (run.scores - rounded).abs()
        prefill, decode = errors[:-DECODED].median(), errors[-DECODED:].median()
        print(f"\n{name}: off by {prefill:.4f} in prefill and {decode:.4f} in decode; the formats cost {cost:.4f}")
        assert prefill < cost and decode < 1.5 * cost and run.replays >= DECODED // 4 and run.is_prompt_replayed
        assert "the fusion of routers, the choice of experts, the rotary fusion" in rank.log

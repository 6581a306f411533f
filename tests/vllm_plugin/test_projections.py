"""gpt-oss's 16-bit projections take our operator, on a simulated sm_90."""

from dataclasses import replace

import pytest

from tests.vllm_plugin import cases
from tests.vllm_plugin.cases import LAYERS, TOGGLE
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.results import BOUNDS, median_error
from tests.vllm_plugin.test_weights import EAGER

ARCH = "sm_90"
TITLE = "the GEMM for 16-bit projections"


def run(gpu, case, rows):
    result, eager_calls = gpu.call("projections:run", replace(case, rows=(rows,)), gpu.folder)
    assert median_error(result.outputs[rows], case.expected(cases.tokens(rows))) < BOUNDS["mxfp8"]
    return result, eager_calls


def test_a_compiled_model_has_them_in_its_graphs_after_our_norm(gpu):
    result, _ = run(gpu, GptOss(custom_ops=(TOGGLE,)), 33)
    names = "project", "add_rms_norm", "norm_and_route"
    counts = [[graph.count(f"mx_kernels.{name}.default") for name in names] for graph in result.graphs]
    assert counts == [[1, 0, 0], [2, 1, 1], [1, 0, 1]]
    assert any(line.startswith("mx-fusion: on:") and TITLE in line for line in result.lines("INFO"))


@pytest.mark.parametrize(("rows", "calls"), [(7, 6 * LAYERS), (33, 0)])
def test_another_model_calls_it_for_few_tokens(gpu, rows, calls):
    """A layer has two and its router, and the simulator runs each batch twice."""
    assert run(gpu, GptOss(engine=EAGER), rows)[1] == calls


@pytest.mark.parametrize(
    ("variable", "reason"),
    [
        ({"MX_FUSION_DISABLE": "prefetch"}, "MX_FUSION_DISABLE names prefetch"),
        ({"MX_FUSION_BATCH_INVARIANT": "1"}, "batch invariance is on"),
    ],
)
def test_it_is_off_with_a_reason(gpu, variable, reason):
    result, calls = run(gpu, GptOss(engine=EAGER, environment=variable), 7)
    assert not calls and any(TITLE in line and reason in line for line in result.lines("INFO"))

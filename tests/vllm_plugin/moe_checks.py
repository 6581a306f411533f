"""A mixture-of-experts model on a simulated sm_90. ``test_hopper`` runs these, on its own machine."""

from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from fusion_passes.cli import experts
from mx_kernels.plan.options import Options
from tests.vllm_plugin import cases, moe_cases
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.moe_cases import MoeCase
from tests.vllm_plugin.results import BOUNDS, error
from tests.vllm_plugin.simulator import Machine

EAGER = MoeCase(engine={"enforce_eager": True})
OURS = f"mx-fusion: {cases.LAYERS} MoE layers run fused_experts on cutlass"
OLD = version("vllm").startswith("0.26.")


def run(machine, case):
    return machine.call("moe:run", case, machine.folder)


def assert_right(result, case, ranks=1):
    """A token near a tie may reach another expert, so the median token is judged."""
    m = case.rows[-1]
    expected = moe_cases.transformers_model(case).model(cases.tokens(m)[None]).last_hidden_state[0].float()
    assert ((result.outputs[m] - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < BOUNDS["mxfp8"]
    assert OURS in result.lines("INFO") and not result.lines("WARNING")
    assert all(result.count(m)["fused_experts"] == cases.LAYERS for m in case.rows)
    config, whole = SimpleNamespace(**moe_cases.float_config(case)), case.engine.get("enable_expert_parallel", False)
    warmed = experts.layers(config, ranks, whole, case.format, "sm_90", torch.bfloat16, Options())
    assert result.expert_layers == set(warmed), "`mx-fusion warmup` would build for another layer"


def assert_formula(result, case):
    """Each call of each layer, against the formula in float64."""
    assert {call.layer for call in result.routed} == set(range(cases.LAYERS))
    for call in result.routed:
        assert error(call.output, case.experts(call.layer)(call.x, call.ids, call.shares)) < 1e-2


def median_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


class TestExperts:
    def test_gpt_oss_matches_transformers_with_the_toggle_alone(self, gpu):
        result = run(gpu, case := GptOss(custom_ops=(cases.TOGGLE,), environment={"MX_FUSION_STRICT": "1"}))
        assert OURS in result.lines("INFO") and not result.lines("WARNING")
        assert any("activations become MXFP8" in line for line in result.lines("INFO"))
        assert_formula(result, case)
        assert median_error(result.outputs[33], case.expected(cases.tokens(33))) < BOUNDS["mxfp8"]

    @pytest.mark.parametrize(
        ("source", "format"),
        [
            ("compressed-tensors", "mxfp8"),
            ("compressed-tensors", "mxfp4"),
            ("experts-only", "mxfp4"),
            pytest.param("modelopt", "mxfp8", marks=pytest.mark.full),
            pytest.param("online", "mxfp8", marks=pytest.mark.full),
            pytest.param(
                "quark", "mxfp4", marks=[pytest.mark.full, pytest.mark.skipif(OLD, reason="its dense layers")]
            ),
        ],
    )
    def test_each_source_runs_on_one_copy_of_its_experts(self, gpu, source, format):
        result = run(gpu, case := replace(EAGER, source=source, format=format, environment={"MX_FUSION_STRICT": "1"}))
        assert_right(result, case)
        rows = cases.LAYERS * moe_cases.EXPERTS * 3 * case.intermediate
        assert result.weight_bytes <= rows * (cases.HIDDEN * (int(format[-1]) / 8 + 1 / 32) + 4)

    @pytest.mark.full
    def test_a_compiled_model_fuses_its_dense_sites_too(self, gpu):
        result = run(gpu, case := MoeCase())
        assert_right(result, case)
        assert result.summary.startswith("fused 0 activation and 2 norm sites")

    @pytest.mark.full
    @pytest.mark.parametrize("expert_parallel", [False, True])
    def test_two_ranks(self, tmp_path, expert_parallel):
        case = replace(EAGER, format="mxfp4", engine={**EAGER.engine, "enable_expert_parallel": expert_parallel})
        with Machine("sm_90", tmp_path, ranks=2) as pair:
            assert_right(run(pair, case), case, ranks=2)

    @pytest.mark.parametrize(
        ("changes", "reason"),
        [
            ({"format": None}, "UnquantizedFusedMoEMethod is not a source of MXFP8 or MXFP4 experts"),
            ({"environment": {"MX_FUSION_DISABLE": "moe"}}, "MX_FUSION_DISABLE names moe"),
            ({"source": "weight-only", "format": "mxfp4"}, "the checkpoint is weight-only"),
            ({"engine": {**EAGER.engine, "moe_backend": "marlin"}}, "--moe-backend is marlin"),
        ],
    )
    def test_other_layers_keep_vllms_kernel_and_the_log_says_why(self, gpu, changes, reason):
        lines = run(gpu, replace(EAGER, rows=(), **changes)).lines("INFO", "WARNING")
        assert any(f"{cases.LAYERS} MoE layers keep vLLM's kernel, since {reason}" in line for line in lines)

    def test_without_the_toggle_nothing_changes(self, gpu):
        run(gpu, replace(EAGER, rows=()))
        result = run(gpu, replace(EAGER, rows=(), custom_ops=()))
        elements = cases.LAYERS * moe_cases.EXPERTS * 3 * EAGER.intermediate * cases.HIDDEN
        assert not result.lines("INFO") and result.weight_bytes == elements + elements // 32

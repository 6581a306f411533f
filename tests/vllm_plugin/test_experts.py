"""Mixtures of experts on a simulated sm_90: each family, each source, several ranks, and the layers that we leave."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from fusion_passes.catalog import expert_layers
from mx_kernels.plan.options import Options
from mx_kernels.spec.formats import FOLDED, MIXED
from tests.checkpoints import compressed_tensors_config, quantize_projections
from tests.vllm_plugin import cases, families, moe_cases, oracle
from tests.vllm_plugin.cases import LAYERS, TOGGLE
from tests.vllm_plugin.gpt_oss import GptOss
from tests.vllm_plugin.moe_cases import MoeCase
from tests.vllm_plugin.results import BOUNDS, error, median_error

ARCH = "sm_90"
STRICT = {"MX_FUSION_STRICT": "1"}
EAGER = MoeCase(engine={"enforce_eager": True})
GPT_OSS = GptOss(custom_ops=(TOGGLE,), engine=EAGER.engine, environment=STRICT)
OURS = f"mx-fusion: {LAYERS} MoE layers run fused_experts on cutlass"
EXACT = 5e-3
"""The relative error against the formula, of a result that was rounded to bfloat16 twice."""


def run(machine, case):
    return machine.call("moe:run", case, machine.folder)


def with_flags(case, **flags):
    return replace(case, engine=case.engine | flags)


def assert_ours(result):
    assert any(line.startswith(OURS) for line in result.lines("INFO")) and not result.lines("WARNING")


def assert_warmup_builds_it(result, case, config, ranks=1):
    whole = case.engine.get("enable_expert_parallel", False)
    warmed = expert_layers.layers(SimpleNamespace(**config), ranks, whole, case.format, ARCH, torch.bfloat16, Options())
    assert result.expert_layers == set(warmed)


def shift_bytes(case):
    """Each folded matrix has a byte for each of its columns, and 16 more."""
    return LAYERS * moe_cases.EXPERTS * (cases.HIDDEN + case.intermediate + 2 * 16)


def assert_formula(result, case):
    """Each call of each layer, against the formula in float64."""
    assert {call.layer for call in result.routed} == set(range(LAYERS))
    for call in result.routed:
        expected = case.experts(call.layer)(call.x, call.ids, call.shares)
        if getattr(case, "shared_parts", ()):
            expected += case.experts(call.layer, shared=True).each(call.x)[:, 0]
        assert error(call.output, expected) < EXACT


def assert_qwen_right(result, case, ranks=1):
    m = case.rows[-1]
    expected = moe_cases.transformers_model(case).model(cases.tokens(m)[None]).last_hidden_state[0].float()
    assert median_error(result.outputs[m], expected) < BOUNDS["mxfp8"]
    assert_ours(result)
    assert all(result.count(m)["fused_experts"] == LAYERS for m in case.rows)
    assert_warmup_builds_it(result, case, moe_cases.float_config(case), ranks)


@pytest.fixture(scope="module")
def one_rank(gpu):
    return run(gpu, replace(GPT_OSS, rows=(7, 33)))


def test_compiled_gpt_oss_matches_transformers_with_the_toggle_alone(gpu):
    result = run(gpu, case := replace(GPT_OSS, engine={}))
    assert_ours(result)
    assert f"{OURS}, or cutedsl for a batch of up to 1" in result.lines("INFO")
    assert any("activations become MXFP8" in line for line in result.lines("INFO"))
    assert_formula(result, case)
    assert median_error(result.outputs[33], case.expected(cases.tokens(33))) < BOUNDS["mxfp8"]
    assert_warmup_builds_it(result, case, case.config())


def test_gpt_oss_keeps_neither_the_checkpoints_scales_nor_vllms_padding(gpu):
    result = run(gpu, case := replace(GPT_OSS, intermediate=384, rows=()))
    elements, rows = 3 * case.intermediate * cases.HIDDEN, 2 * case.intermediate + cases.HIDDEN
    assert result.weight_bytes <= LAYERS * moe_cases.EXPERTS * (
        elements // 2 + elements // 32 + 4 * rows
    ) + shift_bytes(case)


@pytest.mark.parametrize(
    "case",
    [
        families.DeepSeekV4(),
        families.DeepSeekV41(),
        families.KimiK3(environment=STRICT | {"MX_FUSION_ACTIVATIONS": "mxfp8"}),
        families.MiniMaxM3(),
    ],
    ids=lambda case: type(case).__name__,
)
def test_each_family_loads_from_its_published_format_and_matches_the_formula(gpu, case):
    result = gpu.call("blocks:run", case, gpu.folder)
    assert_ours(result)
    assert_formula(result, case)
    if case.shared_parts:
        assert result.summary.startswith(f"fused {LAYERS} activation and 0 norm sites, skipped 0; through vLLM's")


@pytest.mark.parametrize(
    ("source", "format", "method"),
    [
        ("compressed-tensors", "mxfp8", "CompressedTensorsW8A8Mxfp8MoEMethod"),
        ("compressed-tensors", "mxfp4", "CompressedTensorsW4A4Mxfp4MoEMethod"),
        ("experts-only", "mxfp4", "Mxfp4MoEMethod"),
        ("modelopt", "mxfp8", "ModelOptMxFp8FusedMoE"),
        ("online", "mxfp8", "Mxfp8OnlineMoEMethod"),
        ("online", "mxfp4", "Mxfp4OnlineMoEMethod"),
        ("w4a8", "mxfp4", "CompressedTensorsW4A8Mxfp4MoEMethod"),
        ("quark", "mxfp4", "QuarkOCP_MX_MoEMethod"),
        ("quark", "mxfp8", "QuarkW8A8Mxfp8MoEMethod"),
        ("inc", "mxfp4", "INCMxfp4MoEMethod"),
        ("inc", "mxfp8", "INCMxfp8MoEMethod"),
    ],
)
def test_each_source_runs_on_one_copy_of_its_experts(gpu, source, format, method):
    result = run(gpu, case := replace(EAGER, source=source, format=format, environment=STRICT))
    assert result.methods == {method}
    assert_qwen_right(result, case)
    rows = LAYERS * moe_cases.EXPERTS * 3 * case.intermediate
    assert result.weight_bytes <= rows * (cases.HIDDEN * (int(format[-1]) / 8 + 1 / 32)) + shift_bytes(case)


def test_experts_that_are_quantized_as_they_load_are_padded_first(gpu):
    spared = {"quantization_config": {"ignore": ["re:.*shared_expert.*"]}}
    result = run(
        gpu, case := with_flags(replace(EAGER, source="online", intermediate=176, environment=STRICT), **spared)
    )
    exact = moe_cases.transformers_model(case, quantized=False).model(cases.tokens(33)[None]).last_hidden_state[0]
    assert_ours(result)
    assert {each.intermediate for each in result.expert_layers} == {192}
    assert median_error(result.outputs[33], exact.float()) < 2 * BOUNDS["mxfp8"]  # The weights' rounding counts too.


@pytest.mark.parametrize(
    ("gate", "arguments"),
    [
        ("gelu", {"activation": "gelu"}),
        ("gelu_tanh", {"activation": "gelu_tanh"}),
        ("relu2", {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}),
        ("plain", {"apply_router_weight_on_input": True}),
    ],
    ids=["gelu", "gelu_tanh", "relu2", "weight on input"],
)
def test_other_gates_with_vllms_modular_kernel_and_without(gpu, gate, arguments):
    generator, on_input = torch.Generator().manual_seed(0), "apply_router_weight_on_input" in arguments
    first, up, down = (oracle.matrix(generator, "mxfp8", (4, 64, 64), gain=2) for _ in range(3))
    matrices = {"w1": up, "w2": down} if gate == "relu2" else {"w1": first, "w3": up, "w2": down}
    x, ids = torch.randn(9, 64, generator=generator).bfloat16(), torch.arange(9, dtype=torch.int32)[:, None] % 4
    shares = torch.tensor([0.25, 0.375, 3.0]).repeat(3)[:, None]
    formula = oracle.Experts(gate, first.values, up.values, down.values)
    expected = formula((x * shares).bfloat16(), ids, shares**0) if on_input else formula(x, ids, shares)
    case = replace(EAGER, environment=STRICT)
    for output in gpu.call("blocks:bare_layer", case, gpu.folder, matrices, x, shares, ids, arguments):
        assert error(output, expected) < EXACT


@pytest.mark.full
def test_a_compiled_model_fuses_its_dense_sites_too(gpu):
    result = run(gpu, case := MoeCase())
    assert_qwen_right(result, case)
    in_graph, *shared = sorted(line for line in result.lines("INFO") if line.startswith("mx-fusion: fused"))
    assert in_graph.startswith("mx-fusion: fused 0 activation and 2 norm sites")
    manual = "fused 2 activation and 0 norm sites, skipped 0; through vLLM's manual fusion table, since shared experts"
    assert [manual in line for line in shared] == [True]


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["unequal shards", "whole experts"])
def test_gpt_oss_on_two_ranks_matches_one(pair, one_rank, expert_parallel):
    case = with_flags(replace(GPT_OSS, rows=(33,)), enable_expert_parallel=expert_parallel)
    results = pair.each("moe:run", case, pair.folder)
    for first, second in zip(*(result.routed for result in results), strict=True):
        expected = case.experts(first.layer)(first.x, first.ids, first.shares)
        assert error(first.output.double() + second.output, expected) < EXACT
    for result in results:
        assert_ours(result)
        assert_warmup_builds_it(result, case, case.config(), ranks=2)
        assert median_error(result.outputs[33], one_rank.outputs[33]) < BOUNDS["mxfp8"]


@pytest.mark.parametrize("expert_parallel", [True, pytest.param(False, marks=pytest.mark.full)])
def test_two_data_parallel_ranks_exchange_tokens_and_match_one(pair, one_rank, expert_parallel):
    case = with_flags(replace(GPT_OSS, rows=(7, 33)), enable_expert_parallel=expert_parallel)
    for m, result in zip(case.rows, pair.each("ranks:data_parallel", case, pair.folder), strict=True):
        assert_ours(result)
        assert result.calls[m] == [("fused_experts", sum(case.rows))] * LAYERS
        assert_formula(result, case)
        assert_warmup_builds_it(result, case, case.config(), ranks=2)
        assert median_error(result.outputs[m], one_rank.outputs[m]) < BOUNDS["mxfp8"]


def test_load_balancing_moves_experts_even_one_that_folds_badly(pair):
    """Only the second rank loads expert 3, which must then run on the first."""
    before, after = [0, 1, 2, 3, 0, 1], [3, 1, 0, 2, 2, 1]
    flags = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": len(before) - moe_cases.EXPERTS}}
    case = with_flags(families.DeepSeekV4(unfoldable=True, environment={}), enable_expert_parallel=True, **flags)
    results = pair.each("ranks:balance", case, pair.folder, before, after)
    assert [result.expert_layouts for result, *_ in results] == [[FOLDED, MIXED]] * 2
    _, given, *outputs = results[0]
    for layer in range(LAYERS):
        assert max(error(each[layer], case.experts(layer)(*given)) for each in outputs) < EXACT


def test_v41s_dense_layers_are_ours_under_tensor_parallelism(pair):
    result = pair.call("blocks:run", case := families.DeepSeekV41(), pair.folder)
    assert result.kernels == {"MxFusionMxfp8LinearKernel"}
    assert result.count(33) == {"cutlass": 2 * LAYERS, "fused_experts": LAYERS}
    assert_formula(result, case)


def test_an_expert_that_folds_badly_stays_exact(gpu):
    result = run(gpu, case := replace(GPT_OSS, unfoldable=True, environment={}))
    assert result.expert_layouts == [FOLDED, MIXED]
    assert any(line.endswith("and on triton for experts that fold badly") for line in result.lines("INFO"))
    assert_formula(result, case)


@dataclass(frozen=True)
class WeightOnlyExperts(MoeCase):
    """Beside dense layers in MXFP8, which are ours."""

    def checkpoint(self):
        tensors, groups = {}, {}
        for format, pattern in (("mxfp4", r"re:.*\.experts.*"), ("mxfp8", r"re:.*(self_attn|shared_expert)\..*proj")):
            scheme = compressed_tensors_config(format, weight_only=(routed := format == "mxfp4"))
            groups[format] = scheme["config_groups"]["group_0"] | {"targets": [pattern], "format": scheme["format"]}
            part = {
                name: each for name, each in moe_cases.float_weights(self).items() if (".experts." in name) == routed
            }
            tensors |= quantize_projections(part, format, packed=routed)
        scheme |= {"format": "mixed-precision", "config_groups": groups, "ignore": moe_cases.NOT_QUANTIZED}
        return moe_cases.float_config(self) | {"quantization_config": scheme}, tensors


def assert_refused(machine, case, reason, is_fallback):
    """A fallback is a warning, and an error in strict mode. A user's own choice is no error."""
    case, level = replace(case, rows=()), "WARNING" if is_fallback or "--moe-backend" in reason else "INFO"
    lines = run(machine, case).lines(level)
    assert any(f"{LAYERS} MoE layers keep vLLM's kernel, since {reason}" in line for line in lines), lines
    if is_fallback:
        with pytest.raises(RuntimeError, match=f"strict mode: .*experts would keep vLLM's kernel, since {reason}"):
            run(machine, replace(case, environment=STRICT))


@pytest.mark.parametrize(
    ("case", "reason", "is_fallback"),
    [
        (replace(EAGER, format=None), "the weights are not quantized", False),
        (replace(EAGER, environment={"MX_FUSION_DISABLE": "moe"}), "MX_FUSION_DISABLE names moe", False),
        (with_flags(EAGER, moe_backend="marlin"), "--moe-backend is marlin; drop --moe-backend", False),
        (
            with_flags(replace(GPT_OSS, environment={}), quantization_config={"moe": {"activation": None}}),
            *("16-bit activations were asked for", False),
        ),
        (WeightOnlyExperts(engine=EAGER.engine), "the checkpoint is weight-only", True),
    ],
    ids=["unquantized", "disabled", "pinned", "16 bits", "weight-only"],
)
def test_other_layers_keep_vllms_kernel_and_the_log_says_why(gpu, case, reason, is_fallback):
    assert_refused(gpu, case, reason, is_fallback)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("dispatcher", "--all2all-backend deepep_low_latency does not deliver rows of tokens"),
        ("setting", "the layer sets tomorrows_feature, which we do not know"),
        ("class", "TomorrowsExperts is not a class of layer that we know"),
        ("method", "TomorrowsMxMethod is not a source of MX, NVFP4 or FP8 weights"),
    ],
)
def test_what_is_not_on_our_lists_is_refused(gpu, change, reason):
    with pytest.raises(RuntimeError, match=f"strict mode: .*experts would keep vLLM's kernel, since {reason}"):
        gpu.call("snippets:experts_with", change, GPT_OSS, gpu.folder)


def test_weight_only_experts_are_ours_when_asked(gpu):
    case = replace(EAGER, format="mxfp4", source="weight-only", environment={"MX_FUSION_ACTIVATIONS": "mxfp8"})
    assert_qwen_right(run(gpu, case), case)


def test_padding_that_would_misroute_tokens_is_refused(gpu):
    with pytest.raises(RuntimeError, match="shape_padding may pad the logits of a router for 4 experts"):
        run(gpu, MoeCase(compilation={"inductor_compile_config": {"shape_padding": True}}))


def test_without_the_toggle_nothing_changes(gpu):
    run(gpu, replace(EAGER, rows=()))
    result = run(gpu, replace(EAGER, rows=(), custom_ops=()))
    elements = LAYERS * moe_cases.EXPERTS * 3 * EAGER.intermediate * cases.HIDDEN
    assert not result.lines("INFO") and result.weight_bytes == elements + elements // 32

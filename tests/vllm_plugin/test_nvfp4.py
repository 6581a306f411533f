"""NVFP4 checkpoints on a simulated sm_90. In each, the projections that vLLM fuses have different global scales."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

from fusion_passes import schemes
from tests.vllm_plugin import cases, moe_cases, oracle
from tests.vllm_plugin.cases import LAYERS, Case
from tests.vllm_plugin.moe_cases import EXPERTS, Spoilable
from tests.vllm_plugin.results import BOUNDS, GEMMS, error, transformers_output
from tests.vllm_plugin.test_experts import (
    EXACT,
    STRICT,
    assert_formula,
    assert_qwen_right,
    run,
    shift_bytes,
    with_flags,
)
from tests.vllm_plugin.test_weights import DIRECT, EAGER, assert_reloads, fresh

ARCH = "sm_90"
OURS = {"MxFusionNvfp4LinearKernel"}
DENSE = Case("Qwen3", "nvfp4", engine=EAGER, rows=(33,))
full = pytest.mark.full
each_source = pytest.mark.parametrize("source", ["compressed-tensors", "modelopt"])
CHANGES = {
    "zero": torch.zeros_like,
    "infinite": lambda scale: scale / 0,
    "bytes": lambda scales: scales.view(torch.uint8),
    "blocks of 32": lambda scales: scales[:, ::2],
    "negative": lambda scales: (scales.view(torch.uint8) | 0x80).view(scales.dtype),
}


@dataclass(frozen=True)
class Moe(Spoilable):
    format: str = "nvfp4"
    changes = CHANGES

    def experts(self, layer, ranks=1):
        """Each rank's share of the intermediate size is padded to whole blocks of activations."""
        weights = moe_cases.float_weights(self)

        def stack(part):
            names = (f"model.layers.{layer}.mlp.experts.{each}.{part}_proj" for each in range(EXPERTS))
            whole = torch.stack([oracle.nvfp4(weights[f"{name}.weight"], name)[0].values for name in names])
            shares = (whole if part == "down" else whole.mT).chunk(ranks, -1)
            padded = torch.cat([cases.in_whole_blocks(each) for each in shares], -1)
            return padded if part == "down" else padded.mT

        return oracle.Experts("plain", stack("gate"), stack("up"), stack("down"))


MOE = Moe(engine=EAGER, environment=STRICT)


@pytest.mark.parametrize(
    ("source", "model"), [("modelopt", "Llama"), pytest.param("compressed-tensors", "Qwen3", marks=full)]
)
def test_a_dense_model_fuses_every_site_and_matches_transformers(gpu, source, model):
    result = gpu.run(case := replace(DENSE, model=model, source=source, engine={}, rows=(1, 33)))
    result.assert_every_site_fused("mxfp8")
    assert result.kernels == OURS and result.originals_kept == 0
    assert (result.count(1), result.count(33)) == ({"cutedsl": GEMMS}, {"cutlass": GEMMS})
    assert error(result.outputs[33], transformers_output(case, 33, "mxfp8")) < BOUNDS["mxfp8"]
    assert schemes.read(case.checkpoint()[0]).dense("model.layers.0.mlp.down_proj") == schemes.Scheme("nvfp4")


@each_source
def test_each_part_of_a_fused_projection_keeps_its_own_global_scale(gpu, source):
    """The result is in bfloat16."""
    case, parent = replace(DENSE, source=source), "model.layers.0.self_attn"
    held = gpu.call("reloads:read_back", case, gpu.folder, f"{parent}.qkv_proj")
    weights = cases.float_weights(case)
    expected = torch.cat([oracle.nvfp4(weights[f"{parent}.{each}_proj.weight"], each)[0].values for each in "qkv"])
    torch.testing.assert_close(held.double(), expected, rtol=2**-8, atol=0)


@each_source
def test_experts_match_the_formula_on_one_copy(gpu, source):
    result = run(gpu, case := replace(MOE, source=source))
    assert result.kernels == OURS
    assert_formula(result, case)
    assert_qwen_right(result, case)
    rows = LAYERS * EXPERTS * 3 * case.intermediate
    assert result.weight_bytes <= rows * (cases.HIDDEN * 9 / 16 + 4.1) + shift_bytes(case)


@pytest.mark.parametrize(
    ("source", "expert_parallel"), [("modelopt", False), pytest.param("compressed-tensors", True, marks=full)]
)
def test_two_ranks(pair, source, expert_parallel):
    case = with_flags(replace(MOE, source=source, rows=(33,)), enable_expert_parallel=expert_parallel)
    for result in pair.each("moe:run", case, pair.folder):
        assert_qwen_right(result, case, ranks=2)


@pytest.mark.parametrize("source", ["modelopt", pytest.param("compressed-tensors", marks=full)])
def test_shards_that_end_in_half_of_32_columns_are_padded(pair, source):
    """The shared expert is dense, and as wide."""
    case = replace(MOE, source=source, intermediate=352, rows=(33,))
    results = pair.each("moe:run", case, pair.folder)
    for first, second in zip(*(result.routed for result in results), strict=True):
        expected = case.experts(first.layer, ranks=2)(first.x, first.ids, first.shares)
        assert error(first.output.double() + second.output, expected) < EXACT
    for result in results:
        assert result.kernels == OURS
        assert_qwen_right(result, case, ranks=2)


def test_a_padded_dense_layer_compiles(gpu):
    result = gpu.run(case := replace(DENSE, intermediate=528, engine={}))
    assert result.kernels == OURS and result.summary.startswith(f"fused 0 activation and {2 * LAYERS} norm sites")
    assert error(result.outputs[33], transformers_output(case, 33, "mxfp8")) < BOUNDS["mxfp8"]


@each_source
def test_a_weight_only_checkpoint_is_ours_only_when_asked(gpu, source):
    case = replace(MOE, source=f"{source} weight-only", environment={}, rows=())
    assert schemes.read(case.checkpoint()[0]).experts("model.layers.0.mlp.experts").weight_only
    warnings = "\n".join((result := run(gpu, case)).lines("WARNING"))
    for kind in (f"{GEMMS} dense NVFP4", f"{LAYERS} MoE"):
        assert f"{kind} layers keep vLLM's kernel, since the checkpoint is weight-only" in warnings
    assert result.kernels.isdisjoint(OURS)
    with pytest.raises(RuntimeError, match=r"strict mode: .* since the checkpoint is weight-only"):
        gpu.run(replace(DENSE, source=case.source, environment=STRICT))
    asked = replace(case, environment=STRICT | {"MX_FUSION_ACTIVATIONS": "mxfp8"}, rows=(33,))
    assert_qwen_right(result := run(gpu, asked), asked)
    assert result.kernels == OURS


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({"engine": EAGER | {"linear_backend": "marlin"}}, f"{GEMMS} dense NVFP4 .* --linear-backend is marlin"),
        (
            {"engine": EAGER | {"kernel_config": {"linear_backend_per_quant": {"nvfp4_w4a4": "marlin"}}}},
            f"{GEMMS} dense NVFP4 .* --linear-backend is marlin",
        ),
    ],
    ids=["pinned", "pinned by format"],
)
def test_other_dense_layers_keep_vllms_kernel(gpu, changes, line):
    result = gpu.run(replace(DENSE, rows=(), **changes))
    assert re.search(line, "\n".join(result.lines("INFO", "WARNING"))) and result.kernels - OURS


def test_without_the_toggle_nothing_changes(gpu):
    gpu.run(case := replace(DENSE, rows=()))
    result = gpu.run(replace(case, custom_ops=()))
    assert result.kernels and result.kernels.isdisjoint(OURS) and not result.lines("INFO", "WARNING")


@pytest.mark.parametrize(
    ("source", "directly"),
    [
        ("compressed-tensors", False),
        ("modelopt", True),
        pytest.param("modelopt", False, marks=full),
        pytest.param("compressed-tensors", True, marks=full),
    ],
)
def test_dummy_weights_and_then_real_ones(gpu, source, directly):
    case = replace(MOE, source=source, intermediate=176)
    first = replace(case, engine=EAGER | {"load_format": "dummy"} | (DIRECT if directly else {}))
    assert not assert_reloads(gpu, first, [(case, directly), (replace(case, seed=1), directly)]).lines("WARNING")


@pytest.mark.parametrize("source", ["compressed-tensors", pytest.param("modelopt", marks=full)])
def test_offloaded_weights_stay_on_the_host(gpu, source):
    case = with_flags(replace(MOE, source=source), cpu_offload_gb=1)
    result, on_host = gpu.call("reloads:offload", case, gpu.folder)
    assert len(on_host) >= 12 * LAYERS and not [name for name, stays in on_host.items() if not stays]
    assert torch.equal(result.outputs[33], fresh(gpu, case)[0])


@pytest.mark.parametrize(
    ("source", "name", "change", "message"),
    [
        (
            "modelopt",
            "self_attn.k_proj.weight_scale_2",
            "missing",
            r"1.self_attn.qkv_proj.weight_scale_2\[1\] is missing",
        ),
        ("modelopt", "mlp.experts.2.down_proj.weight_scale_2", "infinite", "experts.w2_weight_scale_2 holds inf"),
        ("modelopt", "self_attn.o_proj.weight_scale", "bytes", "1.self_attn.o_proj.weight_scale has dtype torch.uint8"),
        (
            "modelopt",
            "mlp.experts.0.up_proj.weight_scale",
            "negative",
            r"1.mlp.experts.w13_weight_scale\[0, 256, 0\] is -",
        ),
        (
            "compressed-tensors",
            "mlp.experts.3.up_proj.weight_global_scale",
            "missing",
            r"w13_weight_global_scale\[3, 1\] is missing",
        ),
        (
            "compressed-tensors",
            "self_attn.o_proj.weight_global_scale",
            "zero",
            "o_proj.weight_global_scale holds 0.0",
        ),
        (
            "compressed-tensors",
            "mlp.experts.1.up_proj.weight_scale",
            "blocks of 32",
            r"experts.1.up_proj.weight_scale has shape \[256, 8\]",
        ),
    ],
)
def test_a_bad_scale_is_named(gpu, source, name, change, message):
    with pytest.raises(RuntimeError, match=message):
        run(gpu, replace(MOE, source=source, spoiled=f"model.layers.1.{name}", change=change))


@pytest.mark.parametrize(
    ("source", "scale", "change"),
    [("modelopt", "weight_scale_2", "zero"), ("compressed-tensors", "weight_global_scale", "infinite")],
)
def test_the_global_scale_of_a_dead_matrix_gives_zeros(gpu, source, scale, change):
    case = replace(MOE, source=source, spoiled=f"model.layers.1.mlp.experts.2.up_proj.{scale}", change=change)
    calls = [call for call in run(gpu, case).routed if call.layer == 1]
    assert any((call.ids == 2).any() for call in calls)
    for call in calls:
        assert error(call.output, case.experts(1)(call.x, call.ids, call.shares * (call.ids != 2))) < EXACT

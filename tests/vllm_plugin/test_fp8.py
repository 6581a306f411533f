"""FP8 checkpoints on a simulated sm_90. In each, no two neighbouring scales are alike."""

import re
from dataclasses import dataclass, replace
from importlib.metadata import version

import pytest
import torch

from mx_kernels.models.names import JOINED
from tests.vllm_plugin import cases, draft_cases, families, fp8_dialects, moe_cases, oracle
from tests.vllm_plugin.cases import LAYERS, Case
from tests.vllm_plugin.moe_cases import EXPERTS, Spoilable
from tests.vllm_plugin.results import BOUNDS, GEMMS, error, median_error, transformers_output
from tests.vllm_plugin.test_experts import EXACT, STRICT, assert_formula, assert_ours, run, with_flags
from tests.vllm_plugin.test_weights import DIRECT, EAGER, assert_reloads, fresh

ARCH = "sm_90"
OURS = {"MxFusionFp8LinearKernel"}
DENSE = Case("Qwen3", "fp8", "fp8 block", engine=EAGER, rows=(33,))
KINDS = "tensor", "channel", "block"
QKV, SHARED = r"re:.*\.[qkv]_proj$", r"re:.*shared_expert\..*_proj$"
ROUNDED = 2**-8 + 2**-23
"""A product's error once it is rounded to float32, and then to bfloat16."""
full = pytest.mark.full


def some(default, *others):
    return [*default, *(pytest.param(*each if isinstance(each, tuple) else [each], marks=full) for each in others)]


CHANGES = {
    "negative": torch.neg,
    "infinite": lambda scales: scales / 0,
    "NaN": lambda scales: scales * torch.nan,
    "taller": lambda scales: scales.repeat(2, 1),
    "narrower": lambda scales: scales[:, :1],
    "one number": lambda scales: scales.flatten()[:1],
    "three quarters": lambda scales: scales * 0.75,
    "no dimensions": lambda scales: scales.flatten()[0].clone(),
    "transposed": torch.t,
    "integers": lambda scales: scales.int(),
}


@dataclass(frozen=True)
class Moe(Spoilable):
    format: str = "fp8"
    source: str = "fp8 block"
    changes = CHANGES

    def experts(self, layer):
        weights = moe_cases.float_weights(self)

        def stack(part):
            names = (f"model.layers.{layer}.mlp.experts.{each}.{part}_proj" for each in range(EXPERTS))
            return torch.stack([fp8_dialects.values(self.source, name, weights[f"{name}.weight"]) for name in names])

        return oracle.Experts("plain", stack("gate"), stack("up"), stack("down"))


MOE = Moe(engine=EAGER, environment=STRICT, rows=(33,))


def assert_exact_weights(machine, case, weights):
    """Each linear layer gives back the checkpoint's values in bfloat16, by the call that latent attention makes."""
    result, held = machine.call("reloads:read_all_back", case, machine.folder)
    assert result.kernels == OURS and len(held) == GEMMS
    for layer, found in held.items():
        parent, _, last = layer.rpartition(".")
        names = [f"{parent}.{part}" for part in JOINED.get(last, [last])]
        expected = torch.cat([fp8_dialects.values(case.source, name, weights[f"{name}.weight"]) for name in names])
        torch.testing.assert_close(found.double(), expected, rtol=ROUNDED, atol=0)


def assert_near_transformers(result, case, bound=BOUNDS["mxfp8"]):
    expected = moe_cases.transformers_model(case).model(cases.tokens(33)[None]).last_hidden_state[0].float()
    assert median_error(result.outputs[33], expected) < bound


@pytest.mark.parametrize("source", some(["fp8 block"], "compressed-tensors channel", "fp8 powers", "modelopt tensor"))
def test_a_dense_model_fuses_every_site_and_matches_transformers(gpu, source):
    result = gpu.run(case := replace(DENSE, source=source, engine={}, rows=(1, 33)))
    result.assert_every_site_fused("mxfp8")
    assert result.kernels == OURS and result.originals_kept == 0
    assert (result.count(1), result.count(33)) == ({"cutedsl": GEMMS}, {"cutlass": GEMMS})
    assert error(result.outputs[33], transformers_output(case, 33, "mxfp8")) < BOUNDS["mxfp8"]


def test_an_uncompiled_model_fuses_its_activations(gpu):
    result = gpu.run(case := replace(DENSE, source="compressed-tensors channel", model="Llama"))
    assert result.summary.startswith(f"fused {LAYERS} activation and 0 norm sites, skipped 0; through vLLM's manual")
    assert error(result.outputs[33], transformers_output(case, 33, "mxfp8")) < BOUNDS["mxfp8"]


@pytest.mark.parametrize(
    "source",
    [
        *(f"fp8 {kind}" for kind in ("tensor", "block", "powers")),
        *(f"{tool} {kind}" for tool in ("compressed-tensors", "modelopt", "quark") for kind in KINDS),
        "mixed tensor",
        "fbgemm channel",
        "inc block",
    ],
)
def test_linear_layers_hold_the_checkpoints_exact_weights(gpu, source):
    case = with_flags(replace(DENSE, source=source, environment=STRICT), allow_deprecated_quantization=True)  # fbgemm
    assert_exact_weights(gpu, case, cases.float_weights(case))


@pytest.mark.parametrize("source", some(["fp8 block"], "fp8 powers"))
def test_projections_that_end_inside_a_block(gpu, source):
    """Up's rows begin in the middle of the joined layer's third block, and down's columns end there."""
    case = replace(DENSE, source=source, intermediate=352, environment=STRICT)
    assert_exact_weights(gpu, case, cases.float_weights(case))


@pytest.mark.parametrize(
    ("source", "format"),
    some(
        [
            ("fp8 block", "fp8_block"),
            ("fp8 powers", "mxfp8"),
            ("compressed-tensors channel", "fp8"),
            ("mixed tensor", "fp8"),
            ("quark channel", "fp8"),
        ],
        *((f"{tool} tensor", "fp8") for tool in ("fp8", "compressed-tensors", "modelopt", "quark")),
        *((f"{tool} block", "fp8_block") for tool in ("compressed-tensors", "mixed", "quark")),
    ),
)
def test_experts_match_the_formula(gpu, source, format):
    result = run(gpu, case := replace(MOE, source=source))
    assert_ours(result)
    assert_formula(result, case)
    assert_near_transformers(result, case)
    assert {layer.weights for layer in result.expert_layers} == {f"{format}-experts"}


@pytest.mark.parametrize("method", some(["fp8"], "fp8_per_block", "fp8_per_channel"))
def test_weights_that_vllm_quantizes_as_it_loads(gpu, method):
    """Rounding each weight to e4m3 costs as much again as rounding the activations."""
    case = with_flags(replace(MOE, source="online fp8", intermediate=160), quantization=method)
    result = run(gpu, case)
    assert_ours(result)
    assert result.kernels == OURS
    assert_near_transformers(result, case, 2 * BOUNDS["mxfp8"])


@pytest.mark.parametrize(
    ("source", "intermediate", "expert_parallel"),
    some(
        [("fp8 block", 384, False)],
        ("fp8 block", 256, True),
        ("fp8 block", 128, False),
        ("fp8 powers", 384, False),
        ("compressed-tensors channel", 256, False),
        ("modelopt tensor", 256, False),
    ),
)
def test_two_ranks(pair, source, intermediate, expert_parallel):
    """With 384 columns, the first rank's share ends inside a block, and the second's begins there.

    vLLM does not cut the blocks of a dense layer, so those that are too narrow stay in 16 bits.
    """
    case = replace(
        MOE, source=source, intermediate=intermediate, spared=(QKV,) if intermediate == 256 else (QKV, SHARED)
    )
    results = pair.each("moe:run", with_flags(case, enable_expert_parallel=expert_parallel), pair.folder)
    assert results[0].routed
    for first, second in zip(*(result.routed for result in results), strict=True):
        expected = case.experts(first.layer)(first.x, first.ids, first.shares)
        assert error(first.output.double() + second.output, expected) < EXACT
    for result in results:
        assert_ours(result)
        assert_near_transformers(result, case)


@pytest.mark.parametrize("stored", [torch.float8_e8m0fnu, torch.uint8], ids=str)
def test_e8m0_scales_keep_their_values_in_routed_and_shared_experts(gpu, stored):
    result = gpu.call("blocks:run", case := families.DeepSeekV4(format="fp8", fp8_scales=stored), gpu.folder)
    assert_ours(result)
    assert_formula(result, case)


@full
def test_load_balancing_moves_experts_with_their_scales(pair):
    before, after = [0, 1, 2, 3, 0, 1], [3, 1, 0, 2, 2, 1]
    flags = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": len(before) - EXPERTS}}
    case = with_flags(families.DeepSeekV4(format="fp8"), enable_expert_parallel=True, **flags)
    result, given, *outputs = pair.call("ranks:balance", case, pair.folder, before, after)
    assert_ours(result)
    for layer in range(LAYERS):
        assert max(error(each[layer], case.experts(layer)(*given)) for each in outputs) < EXACT


@pytest.mark.parametrize("source", some(["compressed-tensors channel"], "quark channel", "fp8 tensor"))
def test_experts_with_no_blocks_are_padded_from_any_width(gpu, source):
    result = run(gpu, case := replace(MOE, source=source, intermediate=176, spared=(SHARED,)))
    assert result.routed
    for call in result.routed:
        _, gate, up, down, _ = case.experts(call.layer)
        rows = (cases.in_whole_blocks(each.mT).mT for each in (gate, up))
        expected = oracle.Experts("plain", *rows, cases.in_whole_blocks(down))(call.x, call.ids, call.shares)
        assert error(call.output, expected) < EXACT


@pytest.mark.parametrize("tool", ["compressed-tensors", "modelopt"])
def test_a_weight_only_checkpoint_is_ours_only_when_asked(gpu, tool):
    if tool == "modelopt" and version("vllm").startswith("0.35."):
        pytest.skip("vLLM 0.35 has no W8A16_FP8")
    case = replace(DENSE, source=f"{tool} tensor weight-only", rows=())
    result = gpu.run(case)
    line = f"{GEMMS} dense FP8 layers keep vLLM's kernel, since the checkpoint is weight-only"
    assert line in "\n".join(result.lines("WARNING")) and result.kernels.isdisjoint(OURS)
    asked = replace(case, environment=STRICT | {"MX_FUSION_ACTIVATIONS": "mxfp8"})
    assert_exact_weights(gpu, asked, cases.float_weights(case))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"environment": {"MX_FUSION_DISABLE": "fp8"}}, "MX_FUSION_DISABLE names fp8"),
        ({"engine": EAGER | {"linear_backend": "marlin", "moe_backend": "triton"}}, r"--\w+-backend is"),
        ({"engine": EAGER | {"monokernel": True}}, "--monokernel runs"),
    ],
    ids=["disabled", "pinned", "monokernel"],
)
def test_layers_that_are_left_with_vllm_are_reported(gpu, changes, reason):
    result = run(gpu, replace(MOE, source="compressed-tensors channel", rows=(), **{"environment": {}} | changes))
    for kind in (f"{GEMMS} dense FP8", f"{LAYERS} MoE"):
        assert re.search(
            f"{kind} layers keep vLLM's kernel, since {reason}", "\n".join(result.lines("INFO", "WARNING"))
        )
    assert result.kernels and result.kernels.isdisjoint(OURS) and not result.expert_layouts


@full
def test_a_backend_that_is_pinned_for_blocks_alone_is_kept(gpu):
    flags = EAGER | {"kernel_config": {"linear_backend_per_quant": {"fp8_block_w8a8": "triton"}}}
    assert gpu.run(replace(DENSE, engine=flags, rows=())).kernels.isdisjoint(OURS)
    assert gpu.run(replace(DENSE, engine=flags, rows=(), source="fp8 tensor")).kernels == OURS


def test_batch_invariant_mode_runs_our_kernel(gpu):
    result = gpu.run(case := replace(DENSE, source="fp8 tensor", environment={"VLLM_BATCH_INVARIANT": "1"}))
    assert sum(result.count(33).values()) == GEMMS
    assert error(result.outputs[33], transformers_output(case, 33, "mxfp8")) < BOUNDS["mxfp8"]


@full
def test_the_values_choose_the_format_only_under_the_configs_word(gpu):
    """One scale that is no power of two keeps its layer off the MXFP8 path, which the cache key then shows."""
    case = replace(MOE, source="fp8 powers", rows=())
    other = replace(case, spoiled="model.layers.1.self_attn.o_proj.weight_scale_inv", change="three quarters")
    assert run(gpu, case).cache_key != run(gpu, other).cache_key
    with pytest.raises(RuntimeError, match=r"powers? of two"):
        gpu.call("reloads:run", case, [(other, False)], gpu.folder)


@pytest.mark.parametrize(
    ("source", "directly"),
    some(
        [("fp8 block", True)],
        ("compressed-tensors channel", False),
        ("fp8 block", False),
        ("fp8 powers", True),
        ("fp8 powers", False),
        ("modelopt tensor", True),
        ("mixed block", True),
        ("compressed-tensors channel", True),
    ),
)
def test_dummy_weights_and_then_real_ones(gpu, source, directly):
    case = replace(MOE, source=source)
    first = replace(case, engine=EAGER | {"load_format": "dummy"} | (DIRECT if directly else {}))
    assert not assert_reloads(gpu, first, [(case, directly), (replace(case, seed=1), directly)]).lines("WARNING")


@full
@pytest.mark.parametrize("method", ["fp8", "fp8_per_block"])
def test_a_reload_is_quantized_as_the_first_load_was(gpu, method):
    case = with_flags(replace(MOE, source="online fp8"), quantization=method)
    result, moved = gpu.call("reloads:run", case, [(new := replace(case, seed=1), False)], gpu.folder)
    assert not moved and torch.equal(result.outputs[0], run(gpu, new).outputs[33])


@full
def test_experts_that_vllm_quantizes_again_lose_their_old_scales(gpu):
    result = run(gpu, case := with_flags(MOE, quantization_config={"moe": "fp8_per_channel"}))
    assert {layer.weights for layer in result.expert_layers} == {"fp8-experts"}
    assert_near_transformers(result, case, 2 * BOUNDS["mxfp8"])


@dataclass(frozen=True)
class WithHead(draft_cases.Target):
    def checkpoint(self):
        return cases.quantized(self, self.config(), self.weights(), [])


def test_a_quantized_head_is_ours(gpu):
    case = WithHead(format="fp8", source="modelopt tensor", engine=EAGER)
    held = gpu.call("reloads:read_back", case, gpu.folder, "lm_head")
    expected = fp8_dialects.values(case.source, "lm_head", case.weights()["lm_head.weight"])
    torch.testing.assert_close(held.double(), expected, rtol=ROUNDED, atol=0)


@full
def test_offloaded_weights_stay_on_the_host(gpu):
    result, on_host = gpu.call("reloads:offload", case := with_flags(MOE, cpu_offload_gb=1), gpu.folder)
    assert len(on_host) >= 12 * LAYERS and not [name for name, stays in on_host.items() if not stays]
    assert torch.equal(result.outputs[33], fresh(gpu, case)[0])


def test_a_draft_is_ours_by_its_own_config(gpu):
    draft = draft_cases.Eagle3(format="fp8", source="compressed-tensors block")
    result, kernels = gpu.call("drafts:load", draft_cases.Target(), draft, gpu.folder)
    assert kernels == OURS and "mx-fusion: draft model: 4 dense FP8 layers run on our GEMMs" in result.lines("INFO")


@pytest.mark.parametrize(
    ("source", "name", "change", "message"),
    some(
        [
            ("fp8 block", "self_attn.k_proj.weight_scale_inv", "missing", "Look for {}"),
            ("fp8 block", "mlp.experts.2.up_proj.weight_scale_inv", "missing", "Look for {}"),
            ("fp8 block", "self_attn.v_proj.weight_scale_inv", "negative", "{}.* is -"),
            ("fp8 block", "mlp.experts.2.down_proj.weight_scale_inv", "infinite", "{}.* is inf"),
            ("fp8 block", "mlp.experts.2.down_proj.weight_scale_inv", "no dimensions", "{}.* each row or block"),
            ("fp8 block", "self_attn.q_proj.weight_scale_inv", "taller", r"{} has shape \[4, 2\]"),
            ("modelopt tensor", "self_attn.v_proj.weight_scale", "missing", "Look for {}"),
            ("compressed-tensors channel", "self_attn.q_proj.weight_scale", "one number", "could not load {}"),
        ],
        ("fp8 block", "mlp.experts.1.down_proj.weight_scale_inv", "narrower", r"{} has shape \[2, 1\]"),
        ("fp8 block", "mlp.experts.1.down_proj.weight", "missing", "Look for {}"),
        ("fp8 block", "self_attn.o_proj.weight_scale_inv", "integers", "{}.*torch.int32"),
        ("mixed block", "self_attn.v_proj.weight_scale", "NaN", "{}.* is nan"),
        ("fp8 tensor", "mlp.experts.3.up_proj.weight_scale", "missing", "Look for {}"),
        ("quark channel", "mlp.experts.0.up_proj.weight_scale", "missing", "Look for {}"),
        ("quark channel", "self_attn.k_proj.weight_scale", "missing", "Look for {}"),
        ("compressed-tensors channel", "mlp.experts.0.down_proj.weight_scale", "NaN", "{}.* is nan"),
    ),
)
def test_a_bad_scale_is_named(gpu, source, name, change, message):
    with pytest.raises(RuntimeError, match=message.format(name := f"model.layers.1.{name}")):
        run(gpu, replace(MOE, source=source, spoiled=name, change=change))


def test_transposed_scales_are_not_spread_over_an_experts_blocks(gpu):
    name = "model.layers.1.mlp.experts.0.up_proj.weight_scale_inv"
    with pytest.raises(RuntimeError, match=rf"{name} has shape \[2, 1\]"):
        run(gpu, replace(MOE, intermediate=128, spoiled=name, change="transposed"))


class ByColumn(Case):
    def checkpoint(self):
        config, tensors = super().checkpoint()
        config["quantization_config"]["global_quant_config"]["weight"]["ch_axis"] = 1
        return config, tensors


def test_scales_for_each_column_are_refused(gpu):
    with pytest.raises(RuntimeError, match="a scale for each column"):
        gpu.run(ByColumn("Qwen3", "fp8", "quark channel", engine=EAGER, rows=()))

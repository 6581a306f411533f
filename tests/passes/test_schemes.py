"""Each kind of quantization_config is read as vLLM reads it, and the rules say whose a layer is."""

import pytest

from fusion_passes import schemes
from fusion_passes.schemes import UNQUANTIZED, Scheme
from mx_kernels.plan import options

L = "model.layers.1."
QKV, GATE_UP, DOWN, EXPERTS = (
    L + name for name in ("self_attn.qkv_proj", "mlp.gate_up_proj", "mlp.down_proj", "mlp.experts")
)
FP8, FP4, FP4_ONLY, NONE = Scheme("mxfp8"), Scheme("mxfp4"), Scheme("mxfp4", "16-bit"), UNQUANTIZED


def group(bits, targets=("Linear",), inputs=True, **changes):
    weights = {"type": "float", "num_bits": bits, "group_size": 32, "scale_dtype": "torch.uint8"} | changes
    return {"targets": list(targets), "weights": weights, "input_activations": weights if inputs else None}


def compressed(*groups, **rest):
    return {"quant_method": "compressed-tensors", "config_groups": dict(zip("abc", groups, strict=False)), **rest}


def rotation(location, targets):
    return {"config_groups": {"r": {"type": "hadamard", "apply": [{"targets": targets, "location": location}]}}}


def quark(dtype="fp4", inputs=True):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    return {"weight": weight, "input_tensors": weight if inputs else None}


QUARK = {"quant_method": "quark", "global_quant_config": quark()}
INC = {"quant_method": "auto-round", "bits": 4, "act_bits": 4, "data_type": "mx_fp", "group_size": 32}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ROTATED, BLOCK_FP8 = Scheme("mxfp4", rotated=True), Scheme("fp8", block=(128, 128))
BY_ROW, POWERS = Scheme("fp8"), Scheme("fp8", block=(128, 128), powers_of_two=True)


def fp8_group(strategy, inputs=True, **changes):
    return group(8, inputs=inputs, strategy=strategy, group_size=None, scale_dtype=None, **changes)


def quark_fp8(qscheme, **changes):
    weight = {"dtype": "fp8_e4m3", "qscheme": qscheme, **changes}
    return QUARK | {"global_quant_config": {"weight": weight, "input_tensors": weight}}


CASES = {
    "linear": (compressed(group(8)), [FP8] * 4),
    "ignore": (compressed(group(4), ignore=["re:.*_attn", DOWN, "re:.*mlp.gate$"]), [NONE, FP4, NONE, FP4]),
    "ignored parts": (
        compressed(group(4), ignore=[f"{L}self_attn.{each}_proj" for each in "qkv"]),
        [NONE, FP4, FP4, FP4],
    ),
    "a name beats a class": (compressed(group(8), group(4, [r"re:.*experts\."], False)), [FP8, FP8, FP8, FP4_ONLY]),
    "named parts": (compressed(group(4, [r"re:.*mlp\.(gate|up)_proj"])), [NONE, FP4, NONE, NONE]),
    "multimodal names": (
        compressed(group(8), ignore=["model.language_model.layers.1.mlp.down_proj"]),
        [FP8, FP8, NONE, FP8],
    ),
    "nvfp4": (compressed(group(4, group_size=16)), [Scheme("nvfp4")] * 4),
    "int4": (compressed(group(4, type="int")), [Scheme("int4")] * 4),
    "float scales": (
        compressed(group(8, scale_dtype=None), format="float-quantized"),
        [Scheme("fp8 with a scale for each group")] * 4,
    ),
    "online rotation": (
        compressed(group(4), transform_config=rotation("input", "re:.*mlp.down")),
        [FP4, FP4, ROTATED, FP4],
    ),
    "rotation in the weights": (compressed(group(4), transform_config=rotation("weight_input", ["Linear"])), [FP4] * 4),
    "gpt-oss": ({"quant_method": "mxfp4"}, [NONE, NONE, NONE, Scheme("mxfp4", "undeclared")]),
    "renamed by vLLM": (compressed(group(4, inputs=False), quant_method="mxfp4"), [NONE, NONE, NONE, FP4_ONLY]),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["*self_attn*"]}, [NONE, FP8, FP8, FP8]),
    "modelopt's own file": (
        {"quantization": {"quant_algo": "MXFP8", "exclude_modules": [L + "mlp"]}},
        [FP8, NONE, NONE, NONE],
    ),
    "modelopt mixed": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {DOWN: {"quant_algo": "MXFP8"}, EXPERTS: {"quant_algo": "NVFP4"}},
        },
        [NONE, NONE, FP8, Scheme("nvfp4")],
    ),
    "minimax": ({"quant_method": "mxfp8", "ignored_layers": ["language_model." + DOWN]}, [FP8, FP8, NONE, FP8]),
    "quark": (QUARK | {"exclude": [DOWN], "layer_quant_config": {"*attn*": quark("fp8_e4m3")}}, [FP8, FP4, NONE, FP4]),
    "quark weight-only": (QUARK | {"global_quant_config": quark(inputs=False)}, [FP4_ONLY] * 4),
    "quark rotation": (QUARK | {"algo_config": [{"name": "rotation"}]}, [ROTATED, ROTATED, ROTATED, FP4]),
    "quark offline rotation": (QUARK | {"algo_config": [{"name": "rotation", "r4": False}]}, [FP4] * 4),
    "inc": (INC | {"extra_config": {".*self_attn.*": {"bits": 8}, DOWN: {"bits": 16}}}, [FP8, FP4, NONE, FP4]),
    "inc weight-only": (INC | {"act_bits": 16}, [FP4_ONLY] * 4),
    "block fp8": (BLOCKS, [BLOCK_FP8] * 4),
    "powers of two": (BLOCKS | {"scale_fmt": "ue8m0"}, [POWERS] * 4),
    "fp8 by tensor": ({"quant_method": "fp8", "ignored_layers": [DOWN]}, [BY_ROW, BY_ROW, NONE, BY_ROW]),
    "fp8 by channel": (compressed(fp8_group("channel")), [BY_ROW] * 4),
    "fp8 with no strategy": (compressed(fp8_group(None)), [BY_ROW] * 4),
    "fp8 weight-only": (compressed(fp8_group("tensor", False)), [Scheme("fp8", "16-bit")] * 4),
    "fp8 zero points": (compressed(fp8_group("tensor", symmetric=False)), [Scheme("fp8 with zero points")] * 4),
    "compressed blocks": (compressed(fp8_group("block", block_structure=[128, 128])), [BLOCK_FP8] * 4),
    "blocks as text": (compressed(fp8_group("block", block_structure="128x128")), [BLOCK_FP8] * 4),
    "modelopt fp8": ({"quantization": {"quant_algo": "FP8"}}, [BY_ROW] * 4),
    "modelopt mixed fp8": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                name: {"quant_algo": each}
                for name, each in {QKV: "FP8", DOWN: "W8A16_FP8", EXPERTS: "FP8_PB_WO"}.items()
            },
        },
        [BY_ROW, NONE, Scheme("fp8", "16-bit"), BLOCK_FP8],
    ),
    "quark by channel": (quark_fp8("per_channel", ch_axis=0), [BY_ROW] * 4),
    "quark blocks": (quark_fp8("per_block", block_size=[128, 128]), [BLOCK_FP8] * 4),
    "quark powers": (quark_fp8("per_block", block_size=[128, 128], scale_type="float8_e8m0fnu"), [POWERS] * 4),
    "inc blocks": (INC | {"bits": 8, "data_type": "fp", "group_size": [128, 128]}, [BLOCK_FP8] * 4),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": [DOWN]}, [BY_ROW, BY_ROW, NONE, NONE]),
    "awq": ({"quant_method": "awq"}, [Scheme("awq", "undeclared")] * 4),
    "none": (None, [NONE] * 4),
}


def layers(config):
    read = schemes.read(config)
    return [*map(read.dense, (QKV, GATE_UP, DOWN)), read.experts(EXPERTS)]


@pytest.mark.parametrize("case", CASES)
def test_a_config_gives_each_layer_its_scheme(case):
    config, expected = CASES[case]
    assert layers({"quantization_config": config}) == expected
    assert layers({"text_config": {"quantization_config": config}}) == expected


@pytest.mark.parametrize(
    ("model", "changes", "expected"),
    [
        ({"model_type": "deepseek_v4", "expert_dtype": "fp4"}, {}, [POWERS] * 3 + [FP4]),
        ({"model_type": "deepseek_v4", "expert_dtype": "fp8"}, {}, [BLOCK_FP8] * 4),
        ({"model_type": "deepseek_v4"}, {"moe_quant_algo": "NVFP4"}, [POWERS] * 3 + [Scheme("nvfp4")]),
        ({"model_type": "deepseek_v41"}, {"expert_dtype": "fp4", "weight_block_size": [32, 32]}, [FP8] * 3 + [FP4]),
        ({"model_type": "mimo_v2"}, {"store_dtype": "mxfp4"}, [BLOCK_FP8] * 3 + [FP4]),
        (
            {"model_type": "kimi_k3"},
            compressed(group(4, inputs=False), format="mxfp4-pack-quantized"),
            [NONE] * 3 + [FP4_ONLY],
        ),
    ],
)
def test_families_that_read_a_config_their_own_way(model, changes, expected):
    assert layers(model | {"quantization_config": BLOCKS | changes}) == expected


def test_a_scheme_names_the_format_of_its_kernels():
    assert [each.format for each in (BY_ROW, BLOCK_FP8, POWERS, FP4)] == ["fp8", "fp8_block", "mxfp8", "mxfp4"]
    assert [Scheme.of(each) for each in ("fp8", "fp8_block", "mxfp4")] == [BY_ROW, BLOCK_FP8, FP4]


def test_a_known_format_gets_the_most_cautious_scheme_where_the_name_does_not_tell():
    read = schemes.read({"quantization_config": compressed(group(4, [DOWN]), group(4, [QKV], inputs=False))})
    assert [read.dense(name, "mxfp4") for name in (DOWN, "renamed", None)] == [FP4, FP4_ONLY, FP4_ONLY]
    assert read.dense(GATE_UP, "mxfp8") == schemes.read({}).experts(EXPERTS, "mxfp8") == FP8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed(group(4), ignore=["re:.*q_proj"]), "one format for all of .*qkv_proj.* mxfp4 and unquantized"),
        (compressed(group(4), ignore=["re:("]), r"malformed: missing \).* in '\('"),
        (compressed(group(4), ignore="lm_head"), "malformed: ignore is not a list of names"),
        ({"quant_method": "modelopt"}, "malformed: it lacks 'quant_algo'"),
        (BLOCKS | {"weight_block_size": [128]}, r"malformed: weight_block_size is \[128\], not two"),
        (BLOCKS | {"weight_block_size": [128, 0]}, "malformed: weight_block_size"),
        ({"bits": 4}, "malformed: it lacks 'quant_method'"),
        ("mxfp4", "malformed"),
    ],
)
def test_a_bad_config_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        layers({"quantization_config": config})


@pytest.mark.parametrize("axis", [1, -1])
def test_scales_for_each_column_are_not_taken_for_rows(axis):
    with pytest.raises(ValueError, match="a scale for each column"):
        layers({"quantization_config": quark_fp8("per_channel", ch_axis=axis)})


@pytest.mark.parametrize(
    ("scheme", "arch", "settings", "given", "dense", "experts"),
    [
        (FP8, "sm_90", {}, {}, None, None),
        (Scheme("mxfp4", "undeclared"), "sm_90", {}, {"sizes": (2880, 736)}, None, None),
        (FP4_ONLY, "sm_90", {}, {}, ("weight-only", True), ("weight-only", True)),
        (FP4_ONLY, "sm_90", {"activations": "mxfp8"}, {}, None, None),
        (FP4, "sm_90", {"activations": "mxfp8"}, {"wants_16_bit": True}, ("16-bit", False), ("16-bit", False)),
        (FP4_ONLY, "sm_90", {}, {"backend": "marlin"}, ("--linear-backend", False), ("--moe-backend", False)),
        (FP8, "sm_100", {}, {}, ("its own GEMM", False), ("not sm_90", False)),
        (FP8, "sm_100", {"gemm_backend": "triton"}, {}, None, ("not sm_90", False)),
        (FP8, "sm_90", {"disable": "moe"}, {}, None, ("names moe", False)),
        (FP8, "sm_90", {"gemm_backend": "cutedsl"}, {}, None, ("no grouped GEMM", False)),
        (FP8, "sm_90", {}, {"sizes": (720,)}, ("720", True), ("720", True)),
        (ROTATED, "sm_90", {}, {}, None, ("rotated", True)),
        (Scheme("nvfp4"), "sm_90", {}, {}, None, None),
        (Scheme("nvfp4", "16-bit"), "sm_90", {}, {}, ("weight-only", True), ("weight-only", True)),
        (Scheme("nvfp4", "16-bit"), "sm_100", {"activations": "mxfp8"}, {}, *[("left alone on sm_100", False)] * 2),
        (BY_ROW, "sm_90", {}, {"sizes": (2048, 1856)}, None, None),
        (BLOCK_FP8, "sm_90", {}, {"sizes": (2048, 192)}, None, None),
        (BLOCK_FP8, "sm_90", {}, {"sizes": (2048, 96)}, None, ("96 input features are not a multiple of 64", True)),
        (BY_ROW, "sm_90", {}, {"sizes": (2048, 176)}, ("176", True), None),
        (Scheme("fp8", block=(32, 32), powers_of_two=True), "sm_90", {}, {"sizes": (2048, 96)}, None, None),
        (Scheme("fp8", block=(64, 64)), "sm_90", {}, {}, *[("in blocks of 64 x 64, which we do not", False)] * 2),
        (Scheme("fp8", "16-bit"), "sm_90", {}, {}, ("weight-only", True), ("weight-only", True)),
        (POWERS, "sm_90", {"disable": "fp8"}, {}, ("names fp8", False), ("names fp8", False)),
        (FP8, "sm_90", {"disable": "fp8"}, {}, None, None),
        (POWERS, "sm_100", {"gemm_backend": "triton"}, {}, *[("FP8 is left alone on sm_100", False)] * 2),
        (Scheme("int4"), "sm_90", {}, {}, ("int4", False), ("int4", False)),
        (NONE, "sm_90", {}, {}, ("not quantized", False), ("not quantized", False)),
    ],
)
def test_whose_a_layer_is(scheme, arch, settings, given, dense, experts):
    for rule, expected in ((schemes.dense_refusal, dense), (schemes.experts_refusal, experts)):
        refusal = rule(scheme, arch, options.resolve(**settings), **given)
        assert (refusal is None) == (expected is None)
        assert refusal is None or (expected[0] in str(refusal) and refusal.is_fallback == expected[1])


def test_experts_with_an_unknown_activation_stay():
    refusal = schemes.experts_refusal(FP8, "sm_90", options.resolve(), activation="swiglustep")
    assert refusal == schemes.Refusal("the activation is swiglustep", is_fallback=True)

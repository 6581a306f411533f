"""`explain`, `warmup` and `tune` describe the checkpoint that a config stands for."""

import codecs
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
import torch
import transformers

from fusion_passes.catalog import configs, families, projections
from fusion_passes.cli import main
from mx_kernels.build import machine
from mx_kernels.plan import tuning
from mx_kernels.tools import tuner, warmup
from tests.passes.test_schemes import BLOCKS, compressed, group

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 8,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_shared_experts": 1}
GPT_OSS = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 4, "quantization_config": {"quant_method": "mxfp4"}}
V41 = {"model_type": "deepseek_v41_text", "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "head_dim": 32}
NO_DOWN = LLAMA | {"quantization_config": compressed(group(4), ignore=["lm_head", "re:.*down_proj"])}
WEIGHT_ONLY = compressed(group(4, inputs=False), format="mxfp4-pack-quantized")


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, config, *flags, status=0):
        torch._dynamo.reset()
        (tmp_path / "config.json").write_bytes(
            codecs.BOM_UTF8 + json.dumps(config, indent=1).replace("\n", "\r\n").encode()
        )
        assert main([command, str(tmp_path), *map(str, flags)]) == status, capsys.readouterr()
        return " ".join("".join(capsys.readouterr()).split()).replace("model.layers.*.", "")

    return run


@pytest.fixture
def added(monkeypatch):
    """Receives each projection's format, N and K, in place of a build."""
    shapes = []
    monkeypatch.setattr(warmup.Kernels, "add", lambda self, *given: shapes.append(given[:3]))
    monkeypatch.setattr(warmup.Kernels, "_build_one", lambda self, kernel: None)
    return shapes


@pytest.fixture
def gpu(monkeypatch):
    """A Hopper GPU on which every measurement is the same."""
    times = {"cutedsl": tuner.Timing(10.0, None), "cutlass": tuner.Timing(20.0, None)}
    monkeypatch.setattr(tuner, "Tuner", mock.Mock(return_value=mock.Mock(measure=lambda m: times)))
    monkeypatch.setattr(machine, "device_arch", lambda device: "sm_90")
    monkeypatch.setattr(machine, "missing", lambda module: None)
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, current_device=int, get_device_name=lambda _: "H100"
    ):
        yield tuner.Tuner


@pytest.mark.parametrize(("arch", "joined"), [("sm_90", True), ("sm_100", False)])
def test_explain_names_the_steps_that_vllms_gemms_take_on(run, arch, joined):
    text = run(
        "explain", LLAMA | {"intermediate_size": 128, "quantization_config": compressed(group(4))}, "--arch", arch
    )
    steps = re.findall(r"(\w+)_proj: [^:]*: [^:;]*; with the ([\w' ]+) for M <= ", text)
    assert (
        steps == [("o", "input's quantization"), ("gate_up", "activation"), ("down", "input's quantization")] * joined
    )


def test_explain_leads_with_the_answer(run):
    """A layer has 81,920 weights in attention and 4 x 18,432 in experts, and the head has 4,096."""
    sizes = {"head_dim": 64, "num_attention_heads": 5, "num_key_value_heads": 5, "num_experts_per_tok": 2}
    answer = run("explain", GPT_OSS | sizes, "--arch", "sm_90").partition("On our kernels in vLLM")[0]
    assert "On our kernels: 47% of the weights, and 31% of those that a token uses 3 layers of experts" in answer
    assert "off norm with quantize: no dense layer takes quantized activations on norm with router" in answer
    assert "on our choice of experts on rotary" in answer
    assert "MX_FUSION_QUANTIZE=attention,head" in answer and "100% of the weights; norm with" in answer
    spread = run("explain", GPT_OSS | sizes, "--arch", "sm_90", "--dp", 4, "--expert-parallel")
    assert "On our kernels: 47% of the weights, and 31% of those that a token uses" in spread


@pytest.mark.parametrize(
    ("change", "flags", "disable", "advice"),
    [
        ({"quantization_config": WEIGHT_ONLY}, [], "", "set MX_FUSION_ACTIVATIONS=mxfp8"),
        ({"quantization_config": BLOCKS}, [], "fp8", "unset MX_FUSION_DISABLE"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "", "serve an FP8, MXFP8, MXFP4 or NVFP4 checkpoint"),
        ({"quantization_config": compressed(group(8))}, ["--tp", 2], "", "use a smaller --tensor-parallel-size"),
        (
            EXPERTS
            | {"model_type": "unknown", "moe_intermediate_size": 192, "quantization_config": BLOCKS}
            | {"head_dim": 128, "n_shared_experts": 0},
            ["--tp", 2],
            "",
            "serve with --enable-expert-parallel",
        ),
    ],
)
def test_explain_says_what_would_give_more(run, monkeypatch, change, flags, disable, advice):
    monkeypatch.setenv("MX_FUSION_DISABLE", disable)
    assert advice in run("explain", LLAMA | change, "--arch", "sm_90", *flags).partition("To get more:")[2]


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, "mxfp8"),
    ],
)
def test_each_command_takes_an_fp8_checkpoint_as_its_kernels_will(run, added, gpu, tmp_path, scheme, format):
    config = LLAMA | {"hidden_size": 128, "intermediate_size": 256, "quantization_config": scheme}
    assert "12 dense layers: fp8" in run("explain", config)
    assert "mlp.down_proj: fp8" in run("explain", config, "--arch", "sm_100").partition("Left to vLLM")[2]
    shapes = {(format, 384, 128), (format, 128, 128), (format, 512, 128), (format, 128, 256)}
    for flags in ([], ["--weights", "fp8"]):
        assert f"for {format} weights" in run("warmup", config, *flags) and set(added) == shapes
    assert "nothing to build" in run("warmup", config, "--arch", "sm_100")
    run("tune", config, "--m", 8, "--output", table := tmp_path / "table.json")
    assert set(tuning.read(table).entries) == shapes


def test_gpt_oss_has_mx_experts_and_plain_attention(run):
    ours, theirs = run("explain", GPT_OSS, "--arch", "sm_90", "--tp", 2).split("Left to vLLM:")
    assert "3 x mlp.experts: mxfp4 weights, mxfp8 activations, which the checkpoint does not ask for" in ours
    assert "4 experts of H=64 I=64, top 4, swigluoai: fused_experts on cutlass" in ours and "attn" not in ours
    assert "3 x self_attn.qkv_proj: the weights are not quantized" in theirs
    assert "experts: mxfp4, but the GPU is sm_100, not sm_90" in run("explain", GPT_OSS, "--arch", "sm_100")


def test_layers_that_the_setting_quantizes_at_load_are_ours(run, added, monkeypatch):
    monkeypatch.setenv("MX_FUSION_QUANTIZE", "attention,head")
    text = run("explain", config := GPT_OSS | {"vocab_size": 200, "head_dim": 48}, "--arch", "sm_90", "--tp", 1)
    asked = "mxfp8 weights, mxfp8 activations, which the checkpoint does not ask for"
    assert f"3 x self_attn.o_proj: {asked} N=64 K=96" in text and f"1 x lm_head: {asked} N=256 K=64" in text
    assert "Left to vLLM" not in text and "the output head" not in text
    assert "for mxfp4 and mxfp8 weights" in run("warmup", config, "--arch", "sm_90")
    assert set(added) == {("mxfp8", 96 + 2 * 8 * 48, 64), ("mxfp8", 64, 96), ("mxfp8", 256, 64)}
    added.clear()
    run("warmup", config, "--arch", "sm_90", "--unmerged")
    assert not added

    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    text = run("explain", config | {"tie_word_embeddings": True}, "--arch", "sm_90", "--tp", 2, status=1)
    assert "lm_head: the weight is tied" in text and "o_proj: K = 48 is not a multiple of 32" in text
    mlps = LLAMA | {"quantization_config": compressed(group(4), ignore=["lm_head", "re:.*self_attn"])}
    assert "fused 2 activation and 4 norm sites" in run("explain", mlps, "--arch", "sm_90", "--trace")


@pytest.mark.parametrize(
    "scheme",
    [
        compressed(group(4, group_size=16, strategy="tensor_group"), format="nvfp4-pack-quantized"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    ],
    ids=["compressed-tensors", "modelopt"],
)
def test_nvfp4_is_ours_on_hopper_alone(run, added, scheme):
    config = LLAMA | {"quantization_config": scheme}
    text = run("explain", config, "--arch", "sm_90", "--trace")
    assert "3 x mlp.down_proj: nvfp4 weights, mxfp8 activations" in text and "fused 2 activation and 4 norm" in text
    text = run("explain", config, "--arch", "sm_100")
    assert "mlp.down_proj: nvfp4, but NVFP4 is left alone on sm_100" in text and "fused" not in text
    run("warmup", config, "--arch", "sm_100")
    assert not added
    run("warmup", config, "--arch", "sm_90")
    assert Counter(weights for weights, *_ in set(added)) == {"nvfp4": 3}


def test_only_the_checkpoints_mx_layers_are_traced(run):
    text = run("explain", NO_DOWN, "--arch", "sm_90", "--trace")
    assert "3 x mlp.down_proj: the weights are not quantized" in text and "N=64 K=96" not in text
    assert "mxfp8 weights" not in text and "fused 0 activation and 4 norm sites" in text


def test_a_model_that_transformers_has_no_class_for(run):
    scheme = BLOCKS | {"weight_block_size": [32, 32], "expert_dtype": "fp4"}
    config = {"model_type": "deepseek_v41", "quantization_config": scheme, "text_config": LLAMA | EXPERTS | V41}
    ours, theirs = run("explain", config, "--arch", "sm_90").split("Left to vLLM:")
    assert "3 x attn.fused_wqa_wkv: mxfp8 weights, mxfp8 activations N=64 K=64" in ours
    assert "3 x ffn.experts: mxfp4 weights" in ours and "3 x attn.wo_a: mxfp8, but" in theirs
    assert "attn.wq_b: mxfp8 weights" in run("explain", config, "--arch", "sm_90", "--tp", 2)
    del config["quantization_config"]
    assert "attn.wq_b: mxfp4 weights" in run("explain", config, "--arch", "sm_90", "--weights", "mxfp4")


def test_weight_only_experts_stay_until_activations_are_asked_for(run, monkeypatch):
    text = (
        LLAMA | EXPERTS | {"model_type": "kimi_linear", "quantization_config": WEIGHT_ONLY, "first_k_dense_replace": 1}
    )
    config = {"model_type": "kimi_k3", "text_config": text}
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    refused = run("explain", config, "--arch", "sm_90", status=1)
    assert "2 x block_sparse_moe.experts: mxfp4, but the checkpoint is weight-only" in refused
    assert "fused_experts" in run("explain", config, "--arch", "sm_90", "--activations", "mxfp8")


def test_a_family_whose_shapes_are_not_known_says_so(run, added):
    scheme = {"quantization_config": compressed(group(8))}
    hybrid = LLAMA | scheme | {"model_type": "unknown", "layer_types": ["mamba", "attention", "mamba"]}
    assert "add them with --shape: 2 x mamba.in_proj" in run("warmup", hybrid, "--arch", "sm_90") and len(added) == 3
    text = run("explain", scheme | {"model_type": "unknown", "d_model": 64}, "--arch", "sm_90")
    assert "declares weights in mxfp8" in text and "not listed, since a unknown model has no hidden_size" in text


def test_a_family_that_was_not_checked_is_promised_no_fusion(run, added):
    config = LLAMA | {"model_type": "unknown", "quantization_config": compressed(group(8))}
    text, note = run("explain", config, "--arch", "sm_90"), "We have not checked this kind of unknown model"
    assert note in text and "maybe activation with quantize" in text and "maybe norm with quantize" in text
    assert note in run("warmup", config, "--arch", "sm_90")
    assert "not checked" not in run("explain", config | {"model_type": "llama"}, "--arch", "sm_90")


@pytest.mark.parametrize(("family", "act"), [("olmo2", "on"), ("cohere2", "on"), ("starcoder2", "off")])
def test_a_family_with_no_rms_norm_before_its_blocks_is_promised_none(run, family, act):
    config = LLAMA | {"model_type": family, "num_key_value_heads": 2, "quantization_config": compressed(group(8))}
    text = run("explain", config, "--arch", "sm_90")
    assert f"{act} activation with quantize" in text and "off norm with quantize: its projections follow no" in text
    assert ("N=192 K=64" if act == "off" else "N=96 K=64") not in text.partition("mlp.")[2]


@pytest.mark.parametrize(("family", "layer"), [("nemotron_h", "mixer.in_proj"), ("deepseek_v4", "attn.indexer.wq_b")])
def test_a_config_as_transformers_saves_it(run, family, layer):
    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string()) | {"quantization_config": BLOCKS}
    assert f"{layer}: fp8" in run("explain", config, "--arch", "sm_90")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_attention_heads": 40, "num_key_value_heads": 10}, "tp=4 does not divide 10 key and value heads"),
        ({"intermediate_size": 768}, "tp=4, which leaves model.layers.0.mlp.down_proj 192 input features"),
        (V41, "tp=4 does not divide 2 groups of heads"),
    ],
)
def test_ranks_over_which_vllm_cannot_spread_the_model_are_refused(run, change, cause):
    config = LLAMA | {"hidden_size": 1280, "num_attention_heads": 4, "head_dim": 128, "quantization_config": BLOCKS}
    assert cause in run("explain", config | change, "--tp", 4, status=1)


def test_fewer_ranks_are_not_advised_where_they_would_not_help(run):
    text = run("explain", LLAMA | {"intermediate_size": 128, "quantization_config": WEIGHT_ONLY}, "--tp", 2)
    assert "MX_FUSION_ACTIVATIONS=mxfp8, since" in text and "smaller" not in text


@pytest.mark.parametrize(("flags", "width"), [(["--expert-parallel"], 128), (["--dp", 2, "--expert-parallel"], 256)])
def test_ranks_that_split_the_tokens_hold_the_shared_experts_whole(run, added, flags, width):
    config = LLAMA | EXPERTS | {"model_type": "deepseek", "moe_intermediate_size": 256}
    run("warmup", config | {"quantization_config": compressed(group(8))}, "--arch", "sm_90", "--tp", 2, *flags)
    assert {("mxfp8", 2 * width, 64), ("mxfp8", 64, width)} == {each for each in added if max(each[1:]) >= 128}


def test_modelopts_file_beside_the_config(run, added, tmp_path):
    scheme = {"quant_algo": "MXFP8", "exclude_modules": ["*self_attn*", "lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    run("warmup", LLAMA, "--arch", "sm_90")
    assert added == [("mxfp8", 192, 64), ("mxfp8", 64, 96)]


@pytest.mark.parametrize(
    ("scheme", "flags", "formats", "said"),
    [
        (NO_DOWN["quantization_config"], [], {"mxfp4": 2}, "for mxfp4 weights"),
        (NO_DOWN["quantization_config"], ["--weights", "mxfp8", "mxfp4"], {"mxfp8": 3, "mxfp4": 2}, "has no mxfp8"),
        (compressed(group(8), group(4, ["re:.*down_proj"])), [], {"mxfp8": 2, "mxfp4": 1}, "mxfp8 and mxfp4"),
        (WEIGHT_ONLY, [], {}, "weight-only"),
        (WEIGHT_ONLY, ["--activations", "mxfp8"], {"mxfp4": 3}, "for mxfp4 weights"),
        (WEIGHT_ONLY, ["--unmerged"], {"mxfp4": 3}, "for mxfp4 weights"),
        ({"quant_method": "awq"}, [], {}, "nothing to build"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, [], {"nvfp4": 3}, "for nvfp4 weights"),
        (None, ["--weights", "nvfp4"], {"nvfp4": 3}, "for nvfp4 weights"),
        (None, [], {"mxfp8": 3, "mxfp4": 3}, "mxfp8 and mxfp4"),
    ],
)
def test_warmup_builds_for_the_layers_that_are_ours(run, added, scheme, flags, formats, said):
    assert said in run("warmup", LLAMA | {"quantization_config": scheme}, "--arch", "sm_90", *flags)
    assert Counter(weights for weights, *_ in set(added)) == formats


@pytest.mark.parametrize("scheme", [WEIGHT_ONLY, {"quant_method": "awq"}])
def test_a_warmup_that_builds_nothing_fails_in_strict_mode(run, added, monkeypatch, scheme):
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    assert "nothing to build" in run("warmup", LLAMA | {"quantization_config": scheme}, "--arch", "sm_90", status=1)


def test_a_strict_warmup_fails_where_the_server_would(run, added, monkeypatch):
    layers = {"model.layers.0.self_attn.o_proj": "FP8", "model.layers.0.mlp.experts": "W4A16_NVFP4"}
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {k: {"quant_algo": v} for k, v in layers.items()}}
    config = LLAMA | EXPERTS | {"model_type": "unknown", "quantization_config": scheme}
    assert "for fp8 weights" in run("warmup", config, "--arch", "sm_90")
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    text = run("warmup", config, "--arch", "sm_90", status=1)
    assert "mlp.experts would keep vLLM's kernel, since the checkpoint is weight-only" in text


@pytest.mark.parametrize("shared", [0, 6])
@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_a_model_whose_layers_share_caches_can_be_cut_short(family, shared):
    config = LLAMA | {"model_type": family, "num_hidden_layers": 12, "num_kv_shared_layers": shared, "pad_token_id": 0}
    assert len(configs.weightless(config, 2).model.layers) == 2


def test_tune_measures_the_layers_that_are_ours(run, gpu, tmp_path):
    run("tune", NO_DOWN, "--m", 8, "--output", table := tmp_path / "table.json")
    assert set(tuning.read(table).entries) == {("mxfp4", 192, 64), ("mxfp4", 64, 64)}
    run("tune", NO_DOWN, "--weights", "nvfp4", "--m", 8, "--output", table)
    assert Counter(weights for weights, *_ in tuning.read(table).entries) == {"mxfp4": 2, "nvfp4": 3}
    assert "no dense layer of ours to tune; its experts are tuned by" in run("tune", GPT_OSS, status=1)


def test_runs_that_overlap_keep_each_others_entries(gpu, tmp_path):
    together, measurer, table = Barrier(3, timeout=60), gpu.return_value, tmp_path / "table.json"
    gpu.side_effect = lambda *_: (together.wait(), measurer)[1]  # All have read the table before any writes it.
    commands = (["tune", "--shape", f"{n}x64", "--weights", "mxfp8", "--output", str(table)] for n in (64, 128, 256))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(main, commands)) == [0, 0, 0]
    assert [n for _, n, _ in tuning.read(table).entries] == [64, 128, 256]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "unknown", "hidden_size": "64"}, "the config's hidden_size is '64', not a whole number"),
        ({"quantization_config": compressed(group(4), ignore=["re:.*q_proj"])}, "one format for all of self_attn"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "it lacks 'quant_algo'"),
    ],
)
def test_a_mistake_in_the_config_is_named(run, change, message):
    assert message in run("warmup", LLAMA | change, "--arch", "sm_90", status=1).replace("model.layers.0.", "")


COMMON = ["llama", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "llama4_text"]
FURTHER = [
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "mixtral",
    "glm4_moe",
    "minimax_m2",
    "gemma3_text",
    "granitemoe",
    "olmoe",
    "ernie4_5_moe",
    "deepseek_v2",
    "glm4_moe_lite",
]


@pytest.mark.parametrize("family", [*COMMON, *(pytest.param(each, marks=pytest.mark.full) for each in FURTHER)])
def test_the_layers_are_those_of_transformers_model(family):
    """But for routers, and other layers of a few rows that vLLM does not quantize."""
    file = transformers.AutoConfig.for_model(family).to_dict()
    config, module = configs.decoder(file), configs.weightless(file, layers=4)
    config.num_hidden_layers = 4
    built = {
        name: (each.out_features, each.in_features)
        for name, each in module.named_modules()
        if isinstance(each, torch.nn.Linear) and ".layers." in name and not name.endswith(("gate", "router", "layer"))
    }
    listed = {each.name: each.shape for each in projections.linears(config, 1, merged=False)}
    assert Counter(listed.values()) == Counter(built.values())
    with_experts = {int(name.split(".")[2]) for name, _ in module.named_modules() if name.endswith(("experts", "_moe"))}
    assert {index for index, kind, _ in families.blocks(config) if kind == "moe"} == with_experts

"""`explain` and `warmup` read only a config. They are held here to what the plugin decides in vLLM's own models."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import transformers

from fusion_passes.catalog import families, rewrites
from fusion_passes.cli import answer, main
from mx_kernels.spec.formats import BLOCK, round_up
from mx_kernels.tools import warmup
from tests.checkpoints import compressed_tensors_config
from tests.gpu import family_configs
from tests.vllm_plugin import cases, moe_cases
from tests.vllm_plugin.gpt_oss import GptOss

ARCH = "sm_90"
ROUTERS = ["lm_head", "re:.*[._]gate$", "re:.*router(.proj)?$"]
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BLOCKS["modules_to_not_convert"] = [f"model.layers.{index}.mlp.gate" for index in range(cases.LAYERS)]
SCHEMES = {
    "mxfp8": compressed_tensors_config("mxfp8") | {"ignore": ROUTERS},
    "mxfp4": compressed_tensors_config("mxfp4") | {"ignore": ROUTERS},
    "weight-only": compressed_tensors_config("mxfp4", weight_only=True) | {"ignore": ROUTERS},
    "no attention": compressed_tensors_config("mxfp8") | {"ignore": [*ROUTERS, "re:.*self_attn.*"]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    "fp8 and its head": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": []},
    "fp8 blocks": BLOCKS,
    "fp8 powers of two": BLOCKS | {"scale_fmt": "ue8m0"},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK = LATENT | EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1, "num_key_value_heads": 4}
SMALL = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Phi3": ("phi3", {"pad_token_id": 0}),
    "Gemma2": ("gemma2", {"tie_word_embeddings": True}),
    "Olmo2": ("olmo2", {}),
    "Cohere2": ("cohere2", {"tie_word_embeddings": True}),
    "Granite": ("granite", {}),
    "Mixtral": ("mixtral", {"num_local_experts": 8}),
    "GraniteMoe": ("granitemoe", {"num_local_experts": 8}),
    "Qwen2Moe": ("qwen2_moe", moe_cases.float_config(moe_cases.MoeCase())),
    "Qwen3Moe": ("qwen3_moe", EXPERTS | {"num_experts": 8}),
    "Glm4Moe": ("glm4_moe", EXPERTS | {"n_routed_experts": 8}),
    "DeepseekV3": ("deepseek_v3", DEEPSEEK),
    "DeepseekV32": ("deepseek_v32", DEEPSEEK | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}),
}


def small(model, scheme):
    if model == "GptOss":
        return GptOss().checkpoint()[0]
    model_type, sizes = SMALL[model]
    config = cases.float_config(cases.Case(model)) | {"model_type": model_type, "tie_word_embeddings": False}
    return config | sizes | {"quantization_config": SCHEMES[scheme]}


def only_with_full(*given):
    return pytest.param(*given, marks=pytest.mark.full)


@pytest.fixture
def command(capsys):
    def command(name, folder, *flags):
        assert main([name, str(folder), "--arch", ARCH, *map(str, flags)]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return command


def assert_agreement(machine, command, monkeypatch, folder, config, arguments=(), environment=()):
    (folder / "config.json").write_text(json.dumps(config))
    decided = machine.call("decisions:decide", folder, dict(arguments), environment)
    dense, experts, is_compiled, has_plain, feeds_down = decided
    for name, value in dict(environment).items():
        monkeypatch.setenv(name, value)
    flags = ["--tp", len(machine.pools)]
    dense = [(format, n, round_up(k, BLOCK)) for format, n, k in dense.values()]
    experts = [(*each[:3], round_up(each[3], BLOCK), *each[4:]) for each in experts.values()]

    text = command("explain", folder, *flags)
    listed = re.findall(r"(\d+) x .*\n +(N=\d+ K=\d+|\d+ experts of H=\d+ I=\d+, top \d+)", text)
    expected = ["N={1} K={2}".format(*each) for each in dense]
    expected += ("{1} experts of H={2} I={3}, top {4}".format(*each) for each in experts)
    assert Counter(words for count, words in listed for _ in range(int(count))) == Counter(expected)
    assert is_compiled or not {"norm", "rotary", "router"} & promised(text)
    assert not (is_compiled and "does not compile" in text)
    assert "act" in promised(text) or not feeds_down
    assert "prefetch" not in promised(text, "off" if has_plain else "on")

    built = set()
    monkeypatch.setattr(warmup.Kernels, "build", lambda *_: [])
    monkeypatch.setattr(warmup.Kernels, "add", lambda _, *given: built.add(given[:3]))
    monkeypatch.setattr(
        warmup.Kernels,
        "add_experts",
        lambda _, x: built.add((x.format, x.experts, x.hidden, x.intermediate, x.top_k, x.gating)),
    )
    command("warmup", folder, *flags)
    assert built == {*dense, *experts}
    return built


def promised(text, state="on"):
    return {name for name, title in answer.TITLES.items() if re.search(rf"^  {state} +{title}", text, re.MULTILINE)}


@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        *(("Llama", scheme) for scheme in SCHEMES),
        *(only_with_full(model, "fp8 blocks") for model in SMALL if model != "Llama"),
        *((model, scheme) for model in ("Qwen2Moe", "DeepseekV3") for scheme in ("mxfp4", "fp8 powers of two")),
        ("GptOss", None),
    ],
)
def test_the_layers_of_small_models(gpu, command, monkeypatch, tmp_path, model, scheme):
    built = assert_agreement(gpu, command, monkeypatch, tmp_path, small(model, scheme))
    assert bool(built) == (scheme != "weight-only")


@pytest.mark.parametrize(
    "family",
    [each if each in ("deepseek_v4", "nemotron") else only_with_full(each) for each in family_configs.FAMILIES],
)
def test_the_layers_of_the_large_families(gpu, command, monkeypatch, tmp_path, family):
    config, arguments = family_configs.FAMILIES[family]
    environment = {"MX_FUSION_ACTIVATIONS": "mxfp8"}
    assert assert_agreement(gpu, command, monkeypatch, tmp_path, config(), arguments, environment)


@pytest.mark.parametrize(
    ("model", "scheme"),
    [("GptOss", None), only_with_full("Qwen2Moe", "fp8 blocks"), only_with_full("DeepseekV3", "mxfp4")],
)
def test_the_shards_of_two_ranks(pair, command, monkeypatch, tmp_path, model, scheme):
    assert assert_agreement(pair, command, monkeypatch, tmp_path, small(model, scheme))


SLIDING = {"swa_num_attention_heads": 64, "swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_v_head_dim": 128}
MIMO = SLIDING | {"hybrid_layer_pattern": [0, 1, 1, 1], "moe_layer_freq": [0, 1, 1, 1], "sliding_window_size": 128}
MIMO |= {"layernorm_epsilon": 1e-5, "rope_theta": 5e6, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
ONE_GROUP = {"n_group": 1, "topk_group": 1}
FURTHER = {
    "afmoe": ONE_GROUP | {"score_func": "sigmoid", "route_norm": True},
    "deepseek_v2": ONE_GROUP | {"num_experts_per_tok": 6, "q_lora_rank": None, "moe_intermediate_size": 1408},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "mimo_v2_flash": MIMO,
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 8},
    **{each: {} for each in ("arcee", "cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "exaone4", "flex_olmo")},
    **{each: {} for each in ("gemma", "gemma3_text", "glm", "glm4", "gpt_neox", "llama4_text", "ministral3", "olmo")},
    **{each: {} for each in ("olmo2", "olmo3", "olmoe", "phi", "qwen3_next", "seed_oss", "smollm3", "stablelm")},
    "starcoder2": {},
}
"""What vLLM needs beside the defaults of transformers' class."""


@pytest.mark.full
@pytest.mark.parametrize("family", FURTHER)
def test_the_shards_of_further_families(pair, command, monkeypatch, tmp_path, family):
    made = transformers.AutoConfig.for_model(family, num_hidden_layers=4, dtype="bfloat16", **FURTHER[family])
    made.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(made)].__name__]
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ROUTERS}
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    inputs = weights | {"strategy": "token", "dynamic": True}
    scheme["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    config = json.loads(made.to_json_string(use_diff=False)) | {"quantization_config": scheme}
    assert assert_agreement(pair, command, monkeypatch, tmp_path, config)


@dataclass(frozen=True)
class Dummy(cases.Case):
    engine: dict = field(default_factory=lambda: {"load_format": "dummy"})

    def checkpoint(self):
        return small(self.model, self.source), {}


@pytest.mark.parametrize(
    ("model", "scheme"),
    [
        ("Qwen3Moe", "fp8 blocks"),
        only_with_full("GptOss", None),
        only_with_full("Llama", "no attention"),
        *(only_with_full(model, "mxfp8") for model in SMALL if not model.startswith(("Deepseek", "Glm"))),
    ],
)
def test_the_fusions_that_it_promises_are_those_that_take_place(gpu, command, model, scheme):
    fused = gpu.call("decisions:fused", Dummy(model, source=scheme), gpu.folder)
    text = command("explain", gpu.folder / "model")
    assert fused and promised(text) == fused - promised(text, "maybe")


def test_the_catalog_knows_vllms_uncompiled_models_and_the_plugins_limits(gpu):
    names = gpu.call("decisions:not_compiled")
    assert names and not [each for each in names if families.is_compiled(SimpleNamespace(architectures=[each]))]
    assert gpu.call("decisions:rotary_heads") == rewrites.ROTARY_HEADS

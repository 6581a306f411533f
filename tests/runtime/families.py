"""Tiny models of many families, and checkpoints of them from each writer, for round trips through each loader."""

import copy
from dataclasses import dataclass, field

import pytest
import safetensors.torch
import torch
import transformers

import mx_kernels as mx
from mx_kernels.models import files, stacks
from mx_kernels.models.experts import detached
from mx_kernels.models.stream import quantize_checkpoint

SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = torch.arange(3, 15)[None]
# Every token takes every expert, so that no rounding can change a route.
_LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 256}
_GROUPED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "n_group": 1}
_GROUPED |= {"topk_group": 1, "first_k_dense_replace": 1, "topk_method": "noaux_tc"}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 1, "chunk_size": 16}
_GEMMA4 = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 256}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0}
_VISION = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}
_VISION |= {"deepstack_visual_indexes": []}


@dataclass(frozen=True)
class Family:
    kind: str
    config: dict = field(default_factory=dict)
    auto: str = "AutoModelForCausalLM"
    ignore: tuple = ()
    draft: str = ""
    """The prefix of a draft layer, which is a copy of the last layer."""
    mx_head: bool = False
    """Only ``save_model`` can write one."""
    runs: bool = False
    """Whether the simulator has stand-ins for all of the model's kernels."""
    formats: tuple = ("mxfp8", "mxfp4", "nvfp4")


FAMILIES = {
    "llama": Family("llama", runs=True),
    "llama, tied": Family("llama", {"tie_word_embeddings": True}, ignore=("layers.0.mlp.*",), runs=True),
    "llama, MX head": Family("llama", mx_head=True, runs=True),
    "qwen2, tied MX head": Family("qwen2", {"tie_word_embeddings": True}, mx_head=True, runs=True),
    "qwen3": Family("qwen3", runs=True),
    "qwen3, classifier": Family("qwen3", auto="AutoModelForSequenceClassification"),
    "qwen3, embeddings": Family("qwen3", auto="AutoModel", ignore=("layers.0.mlp.*",)),
    "bert, embeddings": Family("bert", auto="AutoModel"),
    "bert, classifier": Family("bert", auto="AutoModelForSequenceClassification"),
    "xlm-roberta, classifier": Family("xlm-roberta", auto="AutoModelForSequenceClassification"),
    "mistral": Family("mistral", runs=True),
    "gemma": Family("gemma", runs=True),
    "gemma3_text": Family("gemma3_text"),
    "gemma3n_text": Family("gemma3n_text", {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 128}),
    "phi3": Family("phi3", runs=True),
    "granite": Family("granite"),
    "olmo2": Family("olmo2"),
    "cohere": Family("cohere"),
    "glm4": Family("glm4"),
    "gpt_neox": Family("gpt_neox"),
    "gpt_bigcode": Family("gpt_bigcode"),
    "opt": Family("opt", {"ffn_dim": 256, "word_embed_proj_dim": 128}),
    "mixtral": Family("mixtral", _LOCAL),
    "qwen2_moe, plain experts": Family("qwen2_moe", _SHARED, ignore=("0.mlp.experts",)),
    "qwen3_moe": Family("qwen3_moe", _QWEN),
    "qwen3_moe, experts only": Family("qwen3_moe", _QWEN, ignore=("self_attn.*",)),
    "qwen3_next, draft": Family("qwen3_next", _SHARED | _HYBRID, draft="mtp.layers.0"),
    "glm4_moe, draft": Family("glm4_moe", _GROUPED, draft="model.layers.2"),
    "deepseek_v3, draft": Family("deepseek_v3", _GROUPED | {"q_lora_rank": 128}, draft="model.layers.2"),
    "nemotron_h": Family(
        "nemotron_h",
        _GROUPED
        | _MAMBA
        | {"layers_block_type": ["mamba", "attention", "moe"], "moe_shared_expert_intermediate_size": 256},
    ),
    "granitemoe": Family("granitemoe", _LOCAL),
    "gemma4_text, experts only": Family("gemma4_text", _GEMMA4, ignore=("self_attn.*", "mlp.*")),
    "llama4_text": Family("llama4_text", _LOCAL | {"intermediate_size_mlp": 256}),
    "gpt_oss": Family("gpt_oss", _LOCAL, ignore=("self_attn.*",), formats=("mxfp4",)),
    "qwen3_5": Family("qwen3_5", _HYBRID, "AutoModelForImageTextToText"),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe", _QWEN | {"moe_intermediate_size": 512}, "AutoModelForImageTextToText", ("0.mlp.experts",)
    ),
    "deepseek_v32": Family("deepseek_v32", _GROUPED | {"q_lora_rank": 128}),
}


def cases(*default):
    """Each family in each format. All but the ``default`` pairs run only with ``--full``."""
    pairs = [(name, weights) for name, family in FAMILIES.items() for weights in family.formats]
    assert set(default) <= set(pairs)
    params = [pytest.param(*each, marks=() if each in default else pytest.mark.full) for each in pairs]
    return pytest.mark.parametrize(("name", "weights"), params)


def build(family):
    sizes = SIZES | family.config
    if family.kind.startswith("deepseek"):
        del sizes["head_dim"]
    if family.auto == "AutoModelForImageTextToText":
        sizes = {"text_config": sizes, "vision_config": _VISION}
    config = transformers.AutoConfig.for_model(family.kind, **sizes)
    model = getattr(transformers, family.auto).from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name or name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.04)
    return model


def tensors_in(folder):
    return {
        key: x.clone() for path in folder.glob("*.safetensors") for key, x in safetensors.torch.load_file(path).items()
    }


def draft_tensors(prefix, tensors):
    last = {key: each for key, each in tensors.items() if key.startswith("model.layers.1.")}
    draft = {key.replace("model.layers.1", prefix): each.flip(0) for key, each in last.items()}
    norms, join = ("enorm", "hnorm", "shared_head.norm"), "eh_proj"
    if prefix.startswith("mtp"):
        prefix, norms, join = "mtp", ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), "fc"
    else:
        draft[f"{prefix}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        draft[f"{prefix}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    draft |= {f"{prefix}.{each}.weight": torch.ones(256, dtype=torch.bfloat16) for each in norms}
    return draft | {f"{prefix}.{join}.weight": torch.eye(256, 512, dtype=torch.bfloat16)}


def save_plain(model, folder, draft):
    """``draft`` has the tensors that transformers does not know of."""
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":  # As it is published, which is all that vLLM reads.
        tensors = {key: x.mT.contiguous() if ".experts." in key else x for key, x in tensors_in(folder).items()}
        safetensors.torch.save_file(tensors, folder / files.WEIGHTS, {"format": "pt"})
    if draft:
        safetensors.torch.save_file(tensors_in(folder) | draft, folder / files.WEIGHTS, {"format": "pt"})
        config = {key: each for key, each in files.read_json(folder / files.CONFIG).items() if key != "num_mtp_layers"}
        files.write_json(folder / files.CONFIG, config | {"num_nextn_predict_layers": 1})


def plain_twin(model, quantized):
    """A copy of an unquantized model, with the values of the MX layers of ``quantized``."""
    twin = copy.deepcopy(model)
    for name, module in quantized.named_modules():
        if isinstance(module, mx.MXLinear):
            twin.get_submodule(name).weight = torch.nn.Parameter(module.weight.clone())
        for part, held in detached(module).items() if hasattr(module, "mx") else ():
            if isinstance(held, tuple):
                values = stacks.dequantized(held, torch.bfloat16)
                twin.get_parameter(f"{name}.{part}").data.copy_(values.mT if module.is_transposed else values)
    return twin


def write_all(family, weights, folder):
    """Returns a model quantized in memory, each writer's checkpoint of it, and its plain twin, which is saved too."""
    (model := build(family)).save_pretrained(folder / "in")
    draft = draft_tensors(family.draft, tensors_in(folder / "in")) if family.draft else {}
    save_plain(model, folder / "in", draft)
    quantized, written = copy.deepcopy(model), []
    mx.quantize_model(quantized, weights, rounding="rceil", ignore=family.ignore, experts=True)
    if family.mx_head:
        quantized.lm_head = mx.MXLinear.from_linear(quantized.lm_head, weights)
    else:
        quantize_checkpoint(folder / "in", folder / "command", weights, "rceil", ignore=family.ignore)
        written.append(folder / "command")
    mx.save_model(mx.load_model(written[0]) if draft else quantized, folder / "saved")
    twin = plain_twin(model, quantized)
    twin.config.tie_word_embeddings = getattr(twin.config, "tie_word_embeddings", False) and not family.mx_head
    save_plain(twin, folder / "twin", draft)
    return quantized, [*written, folder / "saved"], twin


@torch.no_grad()
def outputs(model):
    """Logits, or the hidden states of a model with no head."""
    return model(input_ids=TOKENS, use_cache=False)[0].float()


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()

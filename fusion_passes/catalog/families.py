"""Where families of models differ in what their configs mean, as vLLM builds them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from fusion_passes import schemes
from fusion_passes.catalog.configs import is_family, size
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating

_NOT_COMPILED = (
    "deepseek_v32",
    "deepseek_v4",
    "glm5_next",
    "glm_moe_dsa",
    "inkling",
    "kimi_linear",
    "minimax_m3",
    "qwen3_5",
    "qwen4",
)
"""How the model types begin that vLLM runs with no compilation."""
_NOT_COMPILED_CLASSES = (
    *("AliceAI", "Beam", "DeepseekV32", "DeepseekV4", "DeepSeekV4", "Dots3Note", "Ergo", "Glm5Next", "GlmMoeDsa"),
    *("HYV4", "Inkling", "KimiK3", "KimiLinear", "MiniCPM5MoE", "MiniMaxM3", "MistralLarge4", "MuseSpark", "Qwen4"),
    "Step5",
)
"""The same for the classes that a config's ``architectures`` names."""
CHECKED = {
    *("afmoe", "arcee", "cohere", "cohere2", "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4"),
    *("deepseek_v41", "ernie4_5", "ernie4_5_moe", "exaone4", "flex_olmo", "gemma", "gemma2", "gemma3", "gemma4", "glm"),
    *("glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gpt_neox", "gpt_oss", "granite", "granitemoe", "kimi_k2"),
    *("kimi_linear", "llama", "llama4", "mimo_v2_flash", "minimax_m2", "minimax_m3_vl", "ministral3", "mistral"),
    *("mixtral", "nemotron", "nemotron_h", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3", "qwen2", "qwen2_5_vl"),
    *("qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
    *("seed_oss", "smollm3", "stablelm", "starcoder2"),
}
"""The model types whose layers have been held against those that vLLM builds."""
_UNGATED = {"gpt_neox", "phi", "starcoder2"}
_LAYER_NORM = {"cohere", "cohere2", "nemotron", "olmo", "stablelm", *_UNGATED}
_NORM_AFTER_BLOCK = {"exaone4", "flex_olmo", "olmo2", "olmo3"}
_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}


class Names(NamedTuple):
    """A layer's modules."""

    attention: str = "self_attn"
    mlp: str = "mlp"
    moe: str = "mlp"
    shared: str = "shared_experts"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Those of one expert, in the checkpoint."""
    mixer: str = "mamba"
    """What stands in attention's place in some layers."""

    @property
    def experts(self) -> str:
        return f"{self.moe}.experts".lstrip(".")


_NUMBERED = ("w1", "w3", "w2")
_NAMES = {
    ("deepseek_v4",): Names("attn", "ffn", "ffn", matrices=_NUMBERED),
    ("mixtral", "minimax", "phimoe", "kimi_linear"): Names(
        moe="block_sparse_moe", matrices=_NUMBERED, mixer="self_attn"
    ),
    ("granitemoe",): Names(moe="block_sparse_moe"),
    ("gemma4",): Names(moe=""),
    ("llama4", "jamba", "lfm2"): Names(mlp="feed_forward", moe="feed_forward", shared="shared_expert"),
    ("qwen",): Names(shared="shared_expert"),
    ("nemotron_h",): Names("mixer", "mixer", "mixer", matrices=("up_proj", "down_proj"), mixer="mixer"),
}


def names(config: Any) -> Names:
    return next((each for starts, each in _NAMES.items() if is_family(config, *starts)), Names())


def _type(config: Any) -> str:
    return str(getattr(config, "model_type", "")).removesuffix("_text")


def is_checked(config: Any) -> bool:
    """The small Gemmas have further projections, for each layer's own embedding."""
    return _type(config) in CHECKED and not size(config, "hidden_size_per_layer_input")


def has_rms_norm_before_blocks(config: Any) -> bool:
    return _type(config) not in _LAYER_NORM | _NORM_AFTER_BLOCK


def whole_blocks(config: Any) -> tuple[str, ...]:
    """The blocks whose dense layers each rank holds whole, where tensor-parallel ranks split the tokens instead."""
    if is_family(config, "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "kimi_linear"):
        return "moe", "mlp"
    starts = "deepseek", "kimi_k2", "llama4", "nemotron_h", "qwen3_next", "qwen3_5"
    return ("moe",) if is_family(config, *starts) else ()


def is_compiled(config: Any) -> bool:
    """Whether vLLM compiles the model, which the pass needs."""
    by_class = any(each.startswith(_NOT_COMPILED_CLASSES) for each in getattr(config, "architectures", None) or ())
    return not (by_class or is_family(config, *_NOT_COMPILED) or size(config, "routed_expert_hidden_size"))


def activation(config: Any) -> str:
    if is_family(config, "gpt_oss"):
        return "swigluoai"
    if is_family(config, "minimax_m3"):
        return "swigluoai_uninterleave"
    fields = "mlp_hidden_act", "hidden_activation", "hidden_act"
    name = next(filter(None, (getattr(config, field, None) for field in fields)), "silu")
    return f"{name}_no_mul" if _type(config) in _UNGATED else schemes.gate_named(name)


def gate(config: Any) -> Gating:
    """The activation with its constants. It must be one of ``schemes.GATES``."""
    name, limit = activation(config), getattr(config, "swiglu_limit", None) or None
    if name == "swigluoai":
        return schemes.GATES[name].usual
    if name == "swigluoai_uninterleave":
        return schemes.GATES[name].given(limit=limit or 7, alpha=getattr(config, "swiglu_alpha", 1.702), beta=1)
    most, up = (getattr(config, f"activation_situ_{each}", None) for each in ("beta", "linear_beta"))
    return schemes.GATES[name].given(limit=limit, situ=(float(most or 1), up and float(up)))


def gating(config: Any) -> tuple[str, float | None, float, float] | None:
    """The arguments with which ``act_mul_and_quant`` does a dense MLP's activation, if it can."""
    found = gate(config) if activation(config) in schemes.GATES else None
    return found[:4] if found and found.activation in formats.ACTIVATIONS else None


def expert_count(config: Any) -> int:
    return size(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def _has_experts(config: Any, index: int) -> bool:
    if not expert_count(config):
        return False
    if kinds := getattr(config, "mlp_layer_types", None):
        return kinds[index] != "dense"
    if isinstance(every := getattr(config, "moe_layer_freq", None) or 1, list):
        return bool(every[index])
    if (listed := getattr(config, "moe_layers", None)) is not None:
        return index in listed
    return (
        index >= size(config, "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
        and index % every == 0
        and index % (size(config, "expert_layer_period") or 1) == size(config, "expert_layer_offset")
        and (index + 1) % (size(config, "decoder_sparse_step", "interleave_moe_layer_step") or 1) == 0
        and index not in (getattr(config, "mlp_only_layers", None) or ())
    )


def _mixer(config: Any, index: int) -> str:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    if index + 1 in (getattr(config, "linear_attn_config", None) or {}).get("kda_layers", ()):
        return "linear_attention"
    if period := size(config, "attn_layer_period"):
        return "attention" if index % period == size(config, "attn_layer_offset") else "mamba"
    return kinds[index] if kinds and kinds[index] in ("linear_attention", "mamba", "conv") else "attention"


def blocks(config: Any) -> Iterator[tuple[int, str, Any]]:
    """Each layer's number, with each of its blocks, such as "attention", "mlp" or "moe", and that layer's config."""
    if is_family(config, "nemotron_h"):  # A layer is one block.
        kinds = [_LETTERS[each] for each in getattr(config, "hybrid_override_pattern", "")] or config.layers_block_type
        renamed = {"full_attention": "attention", "linear_attention": "mamba"}
        yield from ((index, renamed.get(kind, kind), config) for index, kind in enumerate(kinds))
        return
    changes = {int(index): each for index, each in (vars(config).get("per_layer_config") or {}).items()}
    if is_family(config, "mimo_v2"):
        sliding = {name.removeprefix("swa_"): each for name, each in vars(config).items() if name.startswith("swa_")}
        changes = {index: sliding for index, kind in enumerate(getattr(config, "hybrid_layer_pattern", ())) if kind}
    for index in range(size(config, "num_hidden_layers") or 1):
        own = SimpleNamespace(**vars(config) | changes[index]) if index in changes else config
        yield index, _mixer(own, index), own
        if not (sparse := _has_experts(own, index)) or getattr(own, "enable_moe_block", False):
            yield index, "mlp", own
        if sparse:
            yield index, "moe", own

"""Four layers of two mixtures, in which 16-bit projections take much of a step. Three layers have linear attention."""

from typing import Any

_CUT = {"num_hidden_layers": 4, "vocab_size": 32768, "max_position_embeddings": 8192, "rms_norm_eps": 1e-6}
_CUT |= {"tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_DTYPE = {"dtype": "bfloat16"}
_FOUR_BITS = {"num_bits": 4, "type": "float", "symmetric": True}


def _scheme(format: str, weights: dict[str, Any], activations: Any, ignored: tuple[str, ...]) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": f"{format}-pack-quantized"}
    return {"quantization_config": {**config, "ignore": ["lm_head", *ignored], "config_groups": {"group_0": group}}}


def nvfp4(*ignored: str) -> dict[str, Any]:
    weights = _FOUR_BITS | {"strategy": "tensor_group", "group_size": 16}
    return _scheme("nvfp4", weights, weights | {"dynamic": "local"}, ignored)


def _weight_only_mxfp4(*ignored: str) -> dict[str, Any]:
    weights = _FOUR_BITS | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    return _scheme("mxfp4", weights, None, ignored)


def kimi_k3(**changes: Any) -> dict[str, Any]:
    """With 32 of its 896 experts. The ``changes`` are to the language model's config."""
    latent = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    latent |= {"v_head_dim": 128, "mla_use_nope": True, "mla_use_output_gate": True, "attn_res_block_size": 12}
    linear = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 96, "head_dim": 128}
    linear |= {"short_conv_kernel_size": 4, "use_full_rank_gate": True, "gate_lower_bound": -5.0}
    experts = {"num_experts": 32, "num_experts_per_token": 16, "moe_intermediate_size": 3072}
    experts |= {"routed_expert_hidden_size": 3584, "latent_moe_use_norm": True, "num_shared_experts": 2}
    router = {"moe_router_activation_func": "sigmoid", "moe_renormalize": True, "topk_method": "noaux_tc"}
    gate = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    sizes = {"hidden_size": 7168, "intermediate_size": 33792, "num_attention_heads": 96, "num_key_value_heads": 96}
    text = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", **_DTYPE, **_CUT}
    text |= {**latent, **experts, **router, **gate, **sizes, "linear_attn_config": linear, "first_k_dense_replace": 1}
    plain = "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj"
    text |= _weight_only_mxfp4(*plain) | changes
    parts = {"text_config": text, "vision_config": {"vt_num_hidden_layers": 1}, "media_placeholder_token_id": 2}
    whole = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "pad_token_id": 2}
    return {**whole, **_DTYPE, **parts}


def qwen3_5(**changes: Any) -> dict[str, Any]:
    """Qwen3.5-35B-A3B in NVFP4."""
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    linear |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    attention = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    experts = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    experts |= {"shared_expert_intermediate_size": 512}
    text = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", **_DTYPE, **_CUT}
    text |= {**linear, **attention, **experts, "hidden_act": "silu", "rope_parameters": rope}
    text |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    return text | nvfp4("re:.*mlp.gate$", "re:.*shared_expert_gate$", "re:.*linear_attn.*") | changes

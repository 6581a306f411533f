"""Four layers of each large family, with few experts. Attention has the sizes for which vLLM has kernels."""

import torch

from benchmarks.serving import families
from tests.checkpoints import compressed_tensors_config
from tests.vllm_plugin.families import VISION

COMMON = {
    "num_hidden_layers": 4,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
EXPERTS, WIDTH = 32, 1024
"""No kernel of vLLM's pads this width, so both engines draw the same weights."""
PROJECTIONS = (".fused_qkv_a_proj", ".q_b_proj", ".kv_b_proj", ".o_proj", ".fused_wqa_wkv", ".wq_b", ".wo_b")
"""Those of DeepSeek's attention that it calls as layers."""


def projection_input(tokens, k):
    return torch.randn(tokens, k, generator=torch.Generator().manual_seed(0)).bfloat16()


@torch.inference_mode()
def projection_outputs(model, tokens):
    """Those of the ``PROJECTIONS`` that are FP8 in blocks of 128 x 128, each for a fixed input."""
    found = {}
    for name, layer in model.named_modules():
        if name.endswith(PROJECTIONS) and getattr(layer, "weight_block_size", None) == [128, 128]:
            output = layer(projection_input(tokens, layer.input_size).to(layer.weight.device))
            found[name] = (output[0] if isinstance(output, tuple) else output).float().cpu()
    return found


def _named(architecture, model_type, **rest):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16", **rest}


def _deepseek(hidden, **rest):
    attention = {"num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64}
    attention |= {"o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_head_dim": 128, "index_topk": 512}
    yarn = {"rope_type": "yarn", "factor": 2, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
    rope = {"rope_theta": 10000, "compress_rope_theta": 160000, "rope_scaling": yarn}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 6, "moe_intermediate_size": WIDTH}
    experts |= {"n_shared_experts": 1, "hidden_act": "silu", "swiglu_limit": 10.0, "routed_scaling_factor": 1.5}
    router = {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
    streams = {"hidden_size": hidden, "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20}
    return COMMON | attention | rope | experts | router | streams | rest


def _fp8(block):
    blocks = {"weight_block_size": [block, block], "scale_fmt": "ue8m0"}
    return {"quant_method": "fp8", "activation_scheme": "dynamic", **blocks}


def deepseek_v32():
    latent = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    latent |= {"v_head_dim": 128, "num_attention_heads": 128, "num_key_value_heads": 128, "attention_bias": False}
    indexer = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
    yarn = {"type": "yarn", "factor": 2, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
    rope = {"rope_theta": 10000, "rope_scaling": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 8, "moe_intermediate_size": WIDTH}
    experts |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "moe_layer_freq": 1, "hidden_act": "silu"}
    router = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True}
    router |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
    sizes = {"hidden_size": 7168, "intermediate_size": 2048, "num_nextn_predict_layers": 0}
    text = COMMON | latent | indexer | rope | experts | router | sizes
    return text | _named("DeepseekV32ForCausalLM", "deepseek_v32", quantization_config=_fp8(128))


def deepseek_v4():
    text = _deepseek(4096, q_lora_rank=1024, index_n_heads=64, compress_ratios=[0, 4, 128, 4], num_hash_layers=0)
    return text | _named("DeepseekV4ForCausalLM", "deepseek_v4", expert_dtype="fp4", quantization_config=_fp8(128))


def deepseek_v41():
    text = _deepseek(5120, q_lora_rank=1280, index_n_heads=32, compress_ratios=[0, 0, 2, 1], engram_layer_ids=[])
    text |= {"kv_source_layer_ids": [2, 3], "index_source_layer_ids": [2, 3], "candidate_source_layer_id": -1}
    text |= {"model_type": "deepseek_v41_text", "num_nextn_predict_layers": 0}
    parts = {"text_config": text, "vision_config": {"num_hidden_layers": 1, **VISION}, "image_token_id": 2}
    quantization = _fp8(32) | {"expert_dtype": "fp4"}
    return _named("DeepseekV41ForCausalLM", "deepseek_v41", **parts, quantization_config=quantization)


def kimi_k3():
    sizes = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "intermediate_size": 2048}
    return families.kimi_k3(**COMMON, **sizes, quantization_config=compressed_tensors_config("mxfp4", weight_only=True))


def minimax_m3():
    sparse = {"use_sparse_attention": True, "sparse_index_dim": 128, "sparse_num_index_heads": 4}
    sparse |= {"sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_score_type": "max"}
    sparse |= {"sparse_init_block": 0, "sparse_local_block": 1}
    sparse |= dict.fromkeys(("sparse_attention_freq", "sparse_disable_index_value"), (later := [0, 1, 1, 1]))
    attention = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "rotary_dim": 64}
    attention |= {"partial_rotary_factor": 0.5, "use_qk_norm": True, "qk_norm_type": "per_head", "use_gemma_norm": True}
    experts = {
        "num_local_experts": EXPERTS // 2,
        "num_experts_per_tok": 4,
        "n_shared_experts": 1,
        "moe_layer_freq": later,
    }
    experts |= dict.fromkeys(("intermediate_size", "shared_intermediate_size", "dense_intermediate_size"), WIDTH)
    router = {"scoring_func": "sigmoid", "use_routing_bias": True, "routed_scaling_factor": 2.0}
    gate = {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    text = COMMON | attention | experts | router | gate | {"hidden_size": 6144, "sparse_attention_config": sparse}
    spared = ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"]
    spared += [f"language_model.model.layers.{index}.block_sparse_moe.gate" for index in (1, 2, 3)]
    quantization = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": spared}
    parts = {"text_config": text, "vision_config": {"num_hidden_layers": 1, **VISION}}
    parts |= {"image_token_index": 2, "video_token_index": 2, "quantization_config": quantization}
    return _named("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", **parts)


def qwen3_5():
    return families.qwen3_5(**COMMON, num_experts=EXPERTS)


def nemotron():
    mamba = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    attention = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
    experts = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 6, "n_shared_experts": 1, "mlp_hidden_act": "relu2"}
    experts |= dict.fromkeys(
        ("intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"), WIDTH
    )
    router = {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 1, "topk_group": 1}
    text = COMMON | mamba | attention | experts | router | {"hybrid_override_pattern": "ME*E"}
    scheme = families.nvfp4("re:.*mixer.gate$", "re:.*(in|out)_proj$")
    return text | _named("NemotronHForCausalLM", "nemotron_h") | scheme


FAMILIES = {
    "deepseek_v32": (deepseek_v32, {}),
    "deepseek_v4": (deepseek_v4, {"kv_cache_dtype": "fp8", "block_size": 256}),
    "deepseek_v41": (deepseek_v41, {}),
    "kimi_k3": (kimi_k3, {}),
    "minimax_m3": (minimax_m3, {"block_size": 128}),
    "qwen3_5": (qwen3_5, {}),
    "nemotron": (nemotron, {}),
}
"""Each one's config, and the arguments that its engine needs."""

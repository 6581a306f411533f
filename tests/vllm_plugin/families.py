"""The expert blocks of DeepSeek V4 and V4.1, Kimi K3 and MiniMax M3: two small layers in each published format."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch

from tests.checkpoints import compressed_tensors_config
from tests.vllm_plugin import oracle
from tests.vllm_plugin.cases import HIDDEN, LAYERS, TOGGLE, VOCABULARY
from tests.vllm_plugin.moe_cases import EXPERTS, TOP_K, MoeCase

SIZES = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_channels": 3,
    "patch_size": 14,
    "layer_norm_eps": 1e-5,
    "hidden_act": "gelu",
    "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
}


@dataclass(frozen=True)
class Family(MoeCase):
    format: str = "mxfp4"
    intermediate: int = 192
    custom_ops: tuple = (TOGGLE,)
    rows: tuple = ()
    engine: dict = field(default_factory=lambda: {"enforce_eager": True, "language_model_only": True})
    environment: dict = field(default_factory=lambda: {"MX_FUSION_STRICT": "1"})

    block: ClassVar[str]
    """The checkpoint's name for a layer's block."""
    activation: ClassVar[str]
    endings: ClassVar[tuple] = ("weight", "scale")
    width: ClassVar[int] = HIDDEN
    shared_parts: ClassVar[tuple] = ()
    """The names of the gate, up and down of a shared expert in FP8, whose scales are powers of two."""
    shared_block: ClassVar[tuple] = (1, 32)

    def matrices(self, layer, shared=False):
        """Gate, up and down. The first two often give results beyond any clamp."""
        generator = torch.Generator().manual_seed(2 * layer + shared)
        format, block = ("mxfp8", self.shared_block) if shared or self.format == "fp8" else (self.format, (1, 32))
        count = 1 if shared else EXPERTS
        wide, narrow = (count, self.intermediate, self.width), (count, self.width, self.intermediate)
        matrices = [oracle.matrix(generator, format, *each, block) for each in ((wide, 8), (wide, 8), (narrow, 0.03))]
        if self.unfoldable and layer == 1:
            oracle.spoil_last(matrices[2])
        return matrices

    def experts(self, layer, shared=False):
        return oracle.Experts(self.activation, *(each.values for each in self.matrices(layer, shared)))

    def stored(self, payload, scales):
        return payload, scales

    def checkpoint(self):
        tensors = {}
        for layer in range(LAYERS):
            block = self.block.format(layer)
            routed = zip(("w1", "w3", "w2"), self.matrices(layer), strict=True)
            named = [(f"experts.{each}.{part}", matrix, each) for part, matrix in routed for each in range(EXPERTS)]
            shared = zip(self.shared_parts, self.matrices(layer, shared=True), strict=False)
            for name, matrix, index in named + [(f"shared_experts.{part}", matrix, 0) for part, matrix in shared]:
                stored = self.stored(matrix.payload[index].clone(), matrix.scales[index].clone())
                tensors |= {f"{block}.{name}.{end}": each for end, each in zip(self.endings, stored, strict=True)}
        return self.config(), tensors


@dataclass(frozen=True)
class DeepSeekV4(Family):
    intermediate: int = 256
    fp8_scales: torch.dtype = torch.float32
    shared_parts, shared_block = ("w1", "w3", "w2"), (128, 128)
    block, activation = "layers.{}.ffn", "clamped"
    quantization: ClassVar[dict] = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}

    def stored(self, payload, scales):
        if self.format == "fp8":
            is_byte = self.fp8_scales.itemsize == 1
            return payload, scales.view(self.fp8_scales) if is_byte else scales.view(torch.float8_e8m0fnu).float()
        return payload.view(torch.int8) if payload.dtype == torch.uint8 else payload, scales.view(torch.float8_e8m0fnu)

    def text(self):
        experts = {
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "moe_intermediate_size": self.intermediate,
        }
        gate = {"hidden_act": "silu", "swiglu_limit": 10.0, "scoring_func": "sqrtsoftplus", "norm_topk_prob": True}
        streams = {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "compress_ratios": [0] * LAYERS}
        return SIZES | experts | gate | streams | {"index_topk": 8, "head_dim": 512, "n_shared_experts": 1}

    def config(self):
        return self.text() | {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "expert_dtype": self.format.removeprefix("mx"),
            "num_hash_layers": 1,
            "quantization_config": self.quantization | {"weight_block_size": [128, 128]},
        }


@dataclass(frozen=True)
class DeepSeekV41(DeepSeekV4):
    intermediate: int = 192
    shared_block = 32, 32

    def config(self):
        sources = {"kv_source_layer_ids": [LAYERS - 1], "index_source_layer_ids": [LAYERS - 1], "engram_layer_ids": []}
        return {
            "architectures": ["DeepseekV41ForCausalLM"],
            "model_type": "deepseek_v41",
            "dtype": "bfloat16",
            "text_config": self.text() | sources | {"model_type": "deepseek_v41_text"},
            "vision_config": {"num_hidden_layers": 1, **VISION},
            "quantization_config": self.quantization | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
        }


class KimiK3(Family):
    """Its experts work at a latent width, and the checkpoint is weight-only."""

    block, activation, width = "language_model.model.layers.{}.block_sparse_moe", "situ", HIDDEN // 2
    endings = "weight_packed", "weight_scale"

    def config(self):
        experts = {"num_experts": EXPERTS, "num_experts_per_token": TOP_K, "moe_intermediate_size": self.intermediate}
        gate = {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
        attention = dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"), 64)
        rest = {"model_type": "kimi_linear", "mla_use_nope": True, "routed_expert_hidden_size": self.width}
        rest["quantization_config"] = compressed_tensors_config("mxfp4", weight_only=True)
        return {
            "architectures": ["KimiK3ForConditionalGeneration"],
            "model_type": "kimi_k3",
            "dtype": "bfloat16",
            "text_config": SIZES | experts | gate | attention | rest,
            "vision_config": {"vt_num_hidden_layers": 1},
        }


@dataclass(frozen=True)
class MiniMaxM3(Family):
    format: str = "mxfp8"
    block, activation = "language_model.model.layers.{}.block_sparse_moe", "openai"
    endings, shared_parts = ("weight", "weight_scale_inv"), ("gate_proj", "up_proj", "down_proj")

    def config(self):
        experts = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_layer_freq": [1] * LAYERS}
        sizes = dict.fromkeys(("intermediate_size", "shared_intermediate_size"), self.intermediate)
        gate = {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "n_shared_experts": 1}
        dense = {"use_sparse_attention": True, "sparse_attention_freq": [0] * LAYERS}
        attention = {"sparse_attention_config": dense | {"sparse_num_index_heads": 2, "sparse_topk_blocks": 2}}
        return {
            "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
            "model_type": "minimax_m3_vl",
            "dtype": "bfloat16",
            "text_config": SIZES | experts | sizes | gate | attention | {"routed_scaling_factor": 1.0},
            "vision_config": {"num_hidden_layers": 1, **VISION},
            "quantization_config": {
                "quant_method": "mxfp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [1, 32],
                "ignored_layers": ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"],
            },
        }

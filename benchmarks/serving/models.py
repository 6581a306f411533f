"""Published models' shapes with random weights, which ``fusion_passes.compare.random_weights`` draws."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from benchmarks.serving import adapters, families
from fusion_passes.compare.random_config import decoder
from mx_kernels.models.stored import GPT_OSS, compressed_tensors

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "vocab_size": 201088,
    "tie_word_embeddings": False,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
    "quantization_config": GPT_OSS,
}
QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _FP8 | {"strategy": "channel", "dynamic": False},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
LLAMA_FORMATS = ("mxfp8", "mxfp4", "nvfp4", "fp8-block", "fp8-channel")
ADAPTER = "adapter"
PROCESS_GIB = 3
"""What an engine holds beside its weights, with room for loading."""


@dataclass(frozen=True)
class RandomModel:
    config: dict[str, Any]
    weights_gib: float
    kv_gib: float
    """For 64 requests of 2,048 tokens."""
    captured: tuple[int, ...] = ()
    """The sizes past 512 at which vLLM's defaults would replay a graph for the benchmark's prompts."""
    format: str | None = None
    """Of an MX or NVFP4 checkpoint of compressed-tensors."""
    adapted: bool = False
    """Whether every request uses one LoRA adapter, on the experts."""
    is_cut: bool = False
    """Whether it is a few layers to begin with."""
    activations: str | None = None
    """``MX_FUSION_ACTIVATIONS``, without which a weight-only checkpoint would stay with vLLM."""

    def cut(self, layers: int) -> Self:
        """The vocabulary shrinks with the layers, so that the head keeps its share of a step and of the weights."""
        if self.is_cut:
            raise ValueError(f"--layers does not apply to {self.config['model_type']}, which is four layers already")
        if not 1 <= layers <= (total := self.config["num_hidden_layers"]):
            raise ValueError(f"--layers {layers} is not from 1 to the model's {total}")
        share = layers / total
        config = self.config | {
            "num_hidden_layers": layers,
            "vocab_size": int(self.config["vocab_size"] * share) & -256,
        }
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][:layers]
        return replace(self, config=config, weights_gib=self.weights_gib * share, kv_gib=self.kv_gib * share)

    def write(self, folder: Path) -> None:
        quantization = {"quantization_config": compressed_tensors({self.format: ["Linear"]})} if self.format else {}
        if self.format == "nvfp4":  # Most published ones declare 4-bit activations too, where ours are weight-only.
            (group,) = quantization["quantization_config"]["config_groups"].values()
            group["input_activations"] = group["weights"] | {"dynamic": "local"}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | quantization))
        if self.adapted:
            adapters.write(folder / ADAPTER, adapters.draw(self.config, 0, (0.1, 0.1)))

    @property
    def resident_gib(self) -> float:
        """What an engine holds before it has a KV cache."""
        return self.weights_gib + PROCESS_GIB

    @property
    def top_k(self) -> int:
        text = decoder(self.config)
        return text.get("num_experts_per_tok") or text.get("num_experts_per_token", 0)


_PLAIN_ROUTERS = {"modules_to_not_convert": ["lm_head", *(f"model.layers.{each}.mlp.gate" for each in range(48))]}
MODELS = {
    "mxfp8": RandomModel(LLAMA_8B, 8.5, 17, format="mxfp8"),
    "mxfp4": RandomModel(LLAMA_8B, 5.5, 17, format="mxfp4"),
    "nvfp4": RandomModel(LLAMA_8B, 5.5, 17, format="nvfp4"),
    "fp8-block": RandomModel(LLAMA_8B | {"quantization_config": FP8_BLOCKS}, 8.5, 17),
    "fp8-channel": RandomModel(LLAMA_8B | {"quantization_config": FP8_CHANNELS}, 8.5, 17),
    "bf16": RandomModel(LLAMA_8B, 8.5, 17),
    "gpt-oss-20b": RandomModel(GPT_OSS_20B, 13, 5, (608, 1024)),
    "gpt-oss-20b-lora": RandomModel(GPT_OSS_20B, 14.5, 5, (608, 1024), adapted=True),
    "qwen3-30b-a3b": RandomModel(QWEN3_30B_A3B | {"quantization_config": FP8_BLOCKS | _PLAIN_ROUTERS}, 29.5, 13),
    "qwen3.5-4-layers": RandomModel(families.qwen3_5(), 2.5, 10, is_cut=True),
    "kimi-k3-4-layers": RandomModel(families.kimi_k3(), 9, 20, is_cut=True, activations="mxfp8"),
}
"""Those named for a format are Llama-3.1-8B. That in bf16 is for vLLM to quantize as it loads."""
MIXTURES = tuple(name for name, model in MODELS.items() if model.top_k)
SHAPES = ("llama-8b", *MIXTURES)

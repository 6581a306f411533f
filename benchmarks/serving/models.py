"""Published models' shapes with random weights, which ``fusion_passes.compare.random_weights`` draws."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
LLAMA_FORMATS = ("mxfp8", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class RandomModel:
    config: dict[str, Any]
    resident_gib: float
    """What an engine holds before it has a KV cache, with room for loading."""
    kv_gib: float
    """For 64 requests of 2,048 tokens."""
    captured: tuple[int, ...] = ()
    """The sizes past 512 at which vLLM's defaults would replay a graph for the benchmark's prompts."""
    format: str | None = None
    """Of a compressed-tensors checkpoint."""

    def write(self, folder: Path) -> None:
        quantization = {"quantization_config": compressed_tensors(self.format)} if self.format else {}
        if self.format == "nvfp4":  # Most published ones declare 4-bit activations too, where ours are weight-only.
            (group,) = quantization["quantization_config"]["config_groups"].values()
            group["input_activations"] = group["weights"] | {"dynamic": "local"}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | quantization))

    @property
    def top_k(self) -> int:
        return self.config.get("num_experts_per_tok", 0)


MODELS = {
    "mxfp8": RandomModel(LLAMA_8B, 11.5, 17, format="mxfp8"),
    "mxfp4": RandomModel(LLAMA_8B, 8.5, 17, format="mxfp4"),
    "nvfp4": RandomModel(LLAMA_8B, 8.5, 17, format="nvfp4"),
    "bf16": RandomModel(LLAMA_8B, 11.5, 17),
    "gpt-oss-20b": RandomModel(GPT_OSS_20B, 16, 5, (608, 1024)),
}
"""The first four are Llama-3.1-8B. The fourth is for vLLM to quantize as it loads."""

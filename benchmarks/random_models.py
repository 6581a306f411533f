"""Published models' shapes with random weights, for vLLM's dummy loader."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mx_kernels as mx
from mx_kernels.models.stored import GPT_OSS, compressed_tensors
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import BLOCK, NVFP4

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
DEVIATION = 0.02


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


def _fill_mx(payload: Tensor, scales: Tensor) -> None:
    k = scales.shape[-1] * BLOCK
    format = "mxfp8" if payload.shape[-1] == k else "mxfp4"
    for targets in zip(payload, scales, strict=True) if scales.dim() == 3 else [(payload, scales)]:
        values = DEVIATION * torch.randn(len(targets[1]), k, dtype=torch.bfloat16, device=scales.device)
        for target, quantized in zip(targets, mx.quantize(values, format), strict=True):
            target.view(torch.uint8).copy_(quantized.view(torch.uint8))


def _fill_nvfp4(payload: Tensor, scales: Tensor, reciprocal: Tensor) -> None:
    """Quantizing by the reference is slow, so a few rows repeat."""
    values = DEVIATION * torch.randn(min(len(scales), 1021), scales.shape[1] * NVFP4.block, device=scales.device)
    *quantized, overall = nvfp4.quantize(values)
    rows = torch.arange(len(scales), device=scales.device) % len(values)
    for target, few in zip((payload, scales), quantized, strict=True):
        target.view(torch.uint8).copy_(few.view(torch.uint8)[rows])
    reciprocal.fill_(1 / overall)


def randomize(model: torch.nn.Module) -> None:
    """Embeddings outweigh the layers' outputs, or every token would soon look alike to a router."""
    torch.manual_seed(0)
    tensors = {name: each.data for name, each in model.named_parameters() if not each.is_meta}
    for name, tensor in tensors.items():
        if name.endswith("weight_scale"):
            stem = name.removesuffix("_scale")
            payload = tensors[stem if stem in tensors else f"{stem}_packed"]
            if f"{stem}_global_scale" in tensors:
                _fill_nvfp4(payload, tensor, tensors[f"{stem}_global_scale"])
            elif tensor.element_size() == 1:
                _fill_mx(payload, tensor)
            else:
                payload.copy_((64 * torch.randn(payload.shape, device=payload.device)).clamp_(-448, 448))
                tensor.fill_(DEVIATION / 64)
        elif name.endswith("input_global_scale"):
            tensor.fill_(1)
        elif tensor.element_size() > 1 and name.endswith(("weight", "bias", "sinks")):
            tensor.normal_(*((1, 0.1) if "norm" in name else (0, 2) if "embed" in name else (0, DEVIATION)))


def use_random_weights(fill: Callable[[torch.nn.Module], None] = randomize) -> None:
    """vLLM's own dummy weights are zeros or uninitialised bytes, which give NaN or flattering times."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    load_dummy = DummyModelLoader.load_weights

    def load(loader: Any, model: torch.nn.Module, config: Any) -> None:
        load_dummy(loader, model, config)
        fill(model)

    DummyModelLoader.load_weights = load

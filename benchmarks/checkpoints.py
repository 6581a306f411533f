"""Writes an MX copy of a Hugging Face model, in the compressed-tensors format that vLLM loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import mx_kernels as mx


def compressed_tensors_config(format: str, weight_only: bool = False) -> dict[str, Any]:
    weights = {
        "num_bits": int(format[-1]),
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        "scale_dtype": "torch.uint8",
    }
    activations = None if weight_only else {**weights, "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized" if format == "mxfp4" else "mxfp8-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
    }


def quantize_projections(tensors: dict[str, torch.Tensor], format: str, packed: bool) -> dict[str, torch.Tensor]:
    """``packed`` gives payloads the name that compressed-tensors has for 4-bit ones."""
    result = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            result[f"{name}_packed" if packed else name], result[f"{name}_scale"] = mx.quantize(tensor, format)
        else:
            result[name] = tensor
    return result


def write_checkpoint(source: Path, target: Path, format: str) -> Path:
    """Quantizes the projections of the model in the folder ``source``, and copies its tokenizer."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "*.onnx", ".*"))
    tensors = {}
    for shard in sorted(source.glob("*.safetensors")):
        tensors |= quantize_projections(safetensors.torch.load_file(shard), format, packed=format == "mxfp4")
    if not any(name.endswith("_scale") for name in tensors):
        raise ValueError(f"{source} has no safetensors file with a tensor named *_proj.weight")
    safetensors.torch.save_file(tensors, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").unlink()
    (target / "config.json").write_text(
        json.dumps({**config, "quantization_config": compressed_tensors_config(format)})
    )
    return target

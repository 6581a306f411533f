"""Writes a trained model as block FP8, in plain PyTorch: python -m tests.block_fp8 MODEL OUTPUT"""

import json
import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

_GRANITES_STACKS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def quantize(weight, rows=128, columns=128):
    """The payload, and a float32 scale for each block that makes its largest value 448. Blocks may be partial."""
    n, k = weight.shape
    blocks = F.pad(weight.float(), (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3)).clamp(min=1e-10) / 448
    payload = (blocks / scales[:, None, :, None]).flatten(2).flatten(0, 1)[:n, :k]
    return payload.clamp(-448, 448).to(torch.float8_e4m3fn).contiguous(), scales


def _matrices(source):
    """A checkpoint's tensors, with Granite's experts one by one."""
    for path in sorted(source.glob("*.safetensors")):
        for key, tensor in load_file(path).items():
            *parent, layer, _ = key.split(".")
            if not (parts := _GRANITES_STACKS.get(layer)):
                yield key, tensor
            for expert, matrix in enumerate(tensor if parts else ()):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield ".".join([*parent, f"experts.{expert}.{part}.weight"]), rows.clone()


def write_copy(source, target):
    """Of a model like Llama or Granite. Stock vLLM's kernels need whole blocks along K, so other layers are left."""
    tensors, left = {}, ["lm_head"]
    for key, tensor in _matrices(source):
        tensors[key] = tensor
        if key.endswith("_proj.weight") and tensor.shape[1] % 128 == 0:
            tensors[key], tensors[f"{key}_scale_inv"] = quantize(tensor)
        elif ".layers." in key and tensor.dim() == 2:
            left.append(key.removesuffix(".weight"))
    target.mkdir(parents=True)
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        if not path.name.endswith(".index.json"):
            shutil.copyfile(path, target / path.name)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = scheme | {"modules_to_not_convert": left}
    (target / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target


if __name__ == "__main__":
    write_copy(*map(Path, sys.argv[1:]))

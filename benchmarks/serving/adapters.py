"""Random LoRA adapters for the experts of gpt-oss, as PEFT saves them."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

RANK = 16
Factors = dict[str, tuple[Tensor, Tensor]]
"""For "gate_up" and "down", A as ``[E, rank, K]`` and B as ``[E, N, rank]``. The rows of gate and up alternate."""


def draw(config: dict[str, Any], seed: int, gains: tuple[float, float]) -> list[Factors]:
    """Each layer's. The adapters of gate_up and of down multiply a vector's size by about their ``gains``."""
    generator, count = torch.Generator().manual_seed(seed), config["num_local_experts"]
    hidden, inner = config["hidden_size"], config["intermediate_size"]

    def factor(n: int, k: int, gain: float) -> Tensor:
        return (torch.randn(count, n, k, generator=generator, device="cpu") * gain * k**-0.5).bfloat16()

    shapes = {"gate_up": (2 * inner, hidden, gains[0]), "down": (hidden, inner, gains[1])}
    return [
        {name: (factor(RANK, k, 1), factor(n, RANK, gain)) for name, (n, k, gain) in shapes.items()}
        for _ in range(config["num_hidden_layers"])
    ]


def save(folder: Path, tensors: dict[str, Tensor], **targets: list[str]) -> None:
    """``tensors`` are named as in the model. The adapter's scale is 1."""
    folder.mkdir(parents=True, exist_ok=True)
    named = {f"base_model.model.{name}.weight": each.contiguous() for name, each in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "bias": "none", "target_modules": [], **targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def write(folder: Path, layers: list[Factors]) -> None:
    """PEFT wraps a module once for each of its parameters, so gate_up's factors lie in the inner ``base_layer``."""
    tensors = {}
    for index, factors in enumerate(layers):
        for name, inner in (("gate_up", ".base_layer"), ("down", "")):
            (a, b), stem = factors[name], f"model.layers.{index}.mlp.experts{inner}"
            tensors |= {f"{stem}.lora_A": a.flatten(0, 1), f"{stem}.lora_B": b.permute(1, 2, 0).flatten(1)}
    save(folder, tensors, target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])

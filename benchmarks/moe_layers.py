"""Random mixture-of-experts layers as a checkpoint holds them, and their results by the plain reference."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import mx_kernels as mx
from mx_kernels.ops.experts import Experts
from mx_kernels.plan.options import encode
from mx_kernels.spec import experts as reference
from mx_kernels.spec import formats
from mx_kernels.spec import reference as dense


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int


@dataclass(frozen=True)
class Recipe:
    """The two flags apply to FP8. ``activations`` applies to MX."""

    format: str
    per_token: bool = True
    per_channel: bool = True
    activations: str = "mxfp8"

    def __str__(self) -> str:
        if self.format != "fp8":
            return f"{self.format} weights, {self.activations} activations"
        weights, activations = "channel" if self.per_channel else "tensor", "token" if self.per_token else "tensor"
        return f"fp8, per-{weights} weights, per-{activations} activations"


def _quantize(values: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    if recipe.format != "fp8":
        return dense.quantize(values, formats.get_format(recipe.format), "rceil", "row_major")
    return reference.quantize_fp8(values, None if recipe.per_channel else values.abs().max().view(1, 1) / 448)


def _random_matrices(count: int, n: int, k: int, recipe: Recipe, device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows and blocks differ in size, so that a misplaced scale shows. A few draws are rolled to give the rest."""
    draws = []
    for index in range(min(count, 3)):
        sizes = 2 ** (2 * torch.rand(n, 1, 1, device=device) + torch.rand(n, k // 32, 1, device=device) - index / 2 - 1)
        draws.append(_quantize((torch.randn(n, k // 32, 32, device=device) * sizes).flatten(1) / k**0.5, recipe))
    payload, scales = (each.new_empty(count, *each.shape) for each in draws[0])
    for expert in range(count):
        for stack, drawn in zip((payload, scales), draws[expert % 3], strict=True):
            stack[expert].view(torch.uint8).copy_(drawn.view(torch.uint8).roll(expert // 3, 0))
    return payload, scales


@dataclass(frozen=True, eq=False)
class Checkpoint:
    shape: Shape
    recipe: Recipe
    gate_up: Tensor
    gate_up_scales: Tensor
    down: Tensor
    down_scales: Tensor
    activation_scales: Tensor | None

    @classmethod
    def random(cls, shape: Shape, recipe: Recipe, device: torch.device) -> "Checkpoint":
        """Per-tensor activation scales are fixed, as if calibrated on the inputs of ``random_tokens``."""
        gate_up = _random_matrices(shape.experts, 2 * shape.intermediate, shape.hidden, recipe, device)
        down = _random_matrices(shape.experts, shape.hidden, shape.intermediate, recipe, device)
        fixed = recipe.format == "fp8" and not recipe.per_token
        return cls(shape, recipe, *gate_up, *down, torch.tensor([0.03, 0.7], device=device) if fixed else None)

    def clone(self) -> "Checkpoint":
        return replace(self, gate_up=self.gate_up.clone(), down=self.down.clone())

    def prepare(self, backend: str | None = None, **options: object) -> Experts:
        """``backend`` is forced afterwards, so that Triton reads the same folded weights as CUTLASS."""
        tensors = self.gate_up, self.gate_up_scales, self.down, self.down_scales
        options = {"activations": self.recipe.activations, **options}
        experts = mx.prepare_experts(*tensors, self.recipe.format, activation_scales=self.activation_scales, **options)
        return replace(experts, options=encode(gemm_backend=backend, **options)) if backend else experts

    def values(self, expert: int) -> tuple[Tensor, Tensor]:
        def dequantize(payload: Tensor, scales: Tensor) -> Tensor:
            if self.recipe.format == "fp8":
                return payload[expert].double() * scales[expert]
            return dense.dequantize(payload[expert], scales[expert], "row_major", torch.float64)

        return dequantize(self.gate_up, self.gate_up_scales), dequantize(self.down, self.down_scales)

    @property
    def activations(self) -> str:
        return "fp8" if self.recipe.format == "fp8" else self.recipe.activations

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor, **more: Any) -> Tensor:
        quantization = self.activations, self.activation_scales
        return reference.fused_experts(x, ids, weights, self.values, self.shape.experts, *quantization, **more)


def random_tokens(
    tokens: int, shape: Shape, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows that differ in size, with the ids and the weights from a router that has no favourites."""
    x = torch.randn(tokens, shape.hidden, device=device) * 2 ** (2 * torch.rand(tokens, 1, device=device) - 1)
    scores, ids = torch.randn(tokens, shape.experts, device=device).topk(shape.top_k)
    return x.to(dtype), ids.int(), scores.sigmoid()

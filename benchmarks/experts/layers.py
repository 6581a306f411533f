"""Random mixture-of-experts layers as a checkpoint holds them, and their results by the plain reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mx_kernels as mx
from mx_kernels.ops.experts import Experts
from mx_kernels.plan.options import encode
from mx_kernels.spec import experts as reference
from mx_kernels.spec import formats, fp8, nvfp4
from mx_kernels.spec import reference as dense


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gating: reference.Gating = reference.SILU
    biases: bool = False
    interleaved: bool = False

    @property
    def width(self) -> int:
        """The rows of an expert's gate_up."""
        return (1 + self.gating.gated) * self.intermediate

    @property
    def elements(self) -> int:
        """Of one expert."""
        return self.hidden * (self.width + self.intermediate)


@dataclass(frozen=True)
class Recipe:
    """The two flags apply to FP8 that has no ``block``. ``activations`` applies to MX."""

    format: str
    per_token: bool = True
    per_channel: bool = True
    activations: str = "mxfp8"
    block: fp8.Block | None = None

    @property
    def element_bytes(self) -> float:
        """With its share of a block's scale."""
        if self.format == "fp8":
            return 1
        format = formats.weight_format(self.format)
        return 1 / format.per_byte + 1 / format.block

    def __str__(self) -> str:
        if self.format != "fp8":
            return f"{self.format} weights, {self.activations} activations"
        if self.block:
            return "fp8, weights in blocks of {} x {}".format(*self.block)
        weights, activations = "channel" if self.per_channel else "tensor", "token" if self.per_token else "tensor"
        return f"fp8, per-{weights} weights, per-{activations} activations"


def _quantize(values: Tensor, recipe: Recipe) -> tuple[Tensor, ...]:
    if recipe.format == "nvfp4":
        return nvfp4.quantize(values)
    if recipe.format != "fp8":
        return dense.quantize(values, formats.get_format(recipe.format), "rceil", "row_major")
    return reference.quantize_fp8(
        values, None if recipe.per_channel and not recipe.block else values.abs().max().view(1, 1) / 448
    )


def _random_matrices(count: int, n: int, k: int, recipe: Recipe, device: torch.device, rows: int | None) -> list[Any]:
    """Payloads, scales, and global scales or None.

    Rows and blocks differ in size, so that a misplaced scale shows. A few draws are rolled to give the rest.
    """
    draws, whole, n = [], torch.arange(n, device=device), min(n, rows or n)
    for index in range(min(count, 3)):
        sizes = 2 ** (2 * torch.rand(n, 1, 1, device=device) + torch.rand(n, k // 32, 1, device=device) - index / 2 - 1)
        draws.append(_quantize((torch.randn(n, k // 32, 32, device=device) * sizes).flatten(1) / k**0.5, recipe))
    payload, scales = (each.new_empty(count, *each.shape) for each in draws[0][:2])
    for expert in range(count):
        for stack, drawn in zip((payload, scales), draws[expert % 3][:2], strict=True):
            stack[expert].view(torch.uint8).copy_(drawn.view(torch.uint8).roll(expert // 3, 0))
    if n < len(whole):
        payload, scales = (
            each.view(torch.uint8)[:, whole % n].view(each.dtype) if each.shape[1] == n else each
            for each in (payload, scales)
        )
    overall = torch.stack([draws[expert % 3][2] for expert in range(count)]) if recipe.format == "nvfp4" else None
    return [payload, scales, overall]


def _in_blocks(scales: Tensor, block: fp8.Block, parts: int, n: int, k: int) -> Tensor:
    """From each expert's one scale, a different one for each block of its ``parts`` matrices."""
    shape = len(scales), parts * formats.ceil_div(n, block[0]), formats.ceil_div(k, block[1])
    return scales * 2 ** (torch.rand(shape, device=scales.device) - 0.5)


_TENSORS = "gate_up", "gate_up_scales", "down", "down_scales", "gate_up_bias", "down_bias"
_GLOBAL_SCALES = "gate_up_global_scales", "down_global_scales"


def _mapped(layer: Any, function: Callable[[Tensor], Tensor]) -> Any:
    tensors = {name: getattr(layer, name, None) for name in (*_TENSORS, *_GLOBAL_SCALES)}
    return replace(layer, **{name: function(each) for name, each in tensors.items() if each is not None})


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The tensors may hold fewer experts than the shape has. Then they repeat, each time in memory of its own."""

    shape: Shape
    recipe: Recipe
    gate_up: Tensor
    gate_up_scales: Tensor
    down: Tensor
    down_scales: Tensor
    activation_scales: Tensor | None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_global_scales: Tensor | None = None
    down_global_scales: Tensor | None = None

    @classmethod
    def random(
        cls, shape: Shape, recipe: Recipe, device: torch.device, distinct: int | None = None, rows: int | None = None
    ) -> "Checkpoint":
        """Per-tensor activation scales are fixed, as if calibrated on ``random_tokens``. Past ``rows``, rows repeat."""
        count = min(shape.experts, distinct or shape.experts)
        *gate_up, first = _random_matrices(count, shape.width, shape.hidden, recipe, device, rows)
        *down, second = _random_matrices(count, shape.hidden, shape.intermediate, recipe, device, rows)
        if recipe.block:
            if shape.interleaved:
                raise NotImplementedError("block scales do not go with interleaved rows")
            gate_up[1] = _in_blocks(gate_up[1], recipe.block, 1 + shape.gating.gated, shape.intermediate, shape.hidden)
            down[1] = _in_blocks(down[1], recipe.block, 1, shape.hidden, shape.intermediate)
        fixed = recipe.format == "fp8" and not recipe.per_token
        widths = (shape.width, shape.hidden) if shape.biases else ()
        biases = [torch.randn(count, width, device=device).bfloat16() for width in widths]
        activation_scales = torch.tensor([0.03, 0.7], device=device) if fixed else None
        rest: list[Any] = [*gate_up, *down, activation_scales, *(biases or (None, None)), first, second]
        return cls(shape, recipe, *rest)

    def clone(self) -> "Checkpoint":
        return _mapped(self, Tensor.clone)

    def spread(self, few: Tensor) -> Tensor:
        """A new tensor for all the experts, from one for the distinct ones, in any dense layout."""
        count, filled = self.shape.experts, len(few)
        out = few.new_empty_strided((count, *few.shape[1:]), (few[0].numel(), *few.stride()[1:]))
        out[:filled] = few
        while filled < count:
            out[filled : 2 * filled] = out[: min(filled, count - filled)]
            filled *= 2
        return out

    def spread_all(self, layer: Any) -> Any:
        """``spread`` on each tensor of a checkpoint, or of prepared experts."""
        return _mapped(layer, self.spread)

    def padded(self, hidden_step: int, intermediate_step: int) -> "Checkpoint":
        """An MX layer with zeros added, up to a multiple of each step."""
        old = self.shape
        hidden = formats.round_up(old.hidden, hidden_step)
        inner = formats.round_up(old.intermediate, intermediate_step)
        new, halves = replace(old, hidden=hidden, intermediate=inner), 1 + (old.gating.gated and not old.interleaved)

        def pad(name: str) -> Tensor:
            tensor, down = getattr(self, name), name.startswith("down")
            parts, rows = (1, hidden) if down else (halves, new.width)
            stack = tensor.view(torch.uint8).reshape(len(tensor), parts, tensor.shape[1] // parts, -1)
            columns, (was, now) = stack.shape[3], (old.intermediate, inner) if down else (old.hidden, hidden)
            more = columns * now // was - columns if tensor.dim() == 3 else 0
            stack = F.pad(stack, (0, more, 0, rows // parts - stack.shape[2])).view(tensor.dtype).flatten(1, 2)
            return stack if tensor.dim() == 3 else stack.squeeze(2)

        tensors: dict[str, Any] = {name: pad(name) for name in _TENSORS if getattr(self, name) is not None}
        return replace(self, shape=new, **tensors)

    def prepare_distinct(self, backend: str | None = None, **options: Any) -> Experts:
        """``backend`` is forced afterwards, so that Triton reads the same folded weights as CUTLASS."""
        options = {"activations": self.recipe.activations, **options}
        tensors = self.gate_up, self.gate_up_scales, self.down, self.down_scales
        experts = mx.prepare_experts(
            *tensors,
            self.recipe.format,
            activation_scales=self.activation_scales,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            interleaved=self.shape.interleaved,
            gated=self.shape.gating.gated,
            gate_up_global_scales=self.gate_up_global_scales,
            down_global_scales=self.down_global_scales,
            block=self.recipe.block,
            **options,
        )
        return replace(experts, options=encode(gemm_backend=backend, **options)) if backend else experts

    def prepare(self, backend: str | None = None, **options: object) -> Experts:
        return self.spread_all(self.prepare_distinct(backend, **options))

    def _gate_first(self, rows: Tensor) -> Tensor:
        return torch.cat([rows[0::2], rows[1::2]]) if self.shape.interleaved else rows

    def values(self, expert: int, rounded: bool = False) -> tuple[Tensor, Tensor]:
        """In float64, with the gate's rows first. ``rounded`` gives NVFP4's as Hopper's FP8 GEMMs see them."""
        expert %= len(self.down)

        def dequantize(payload: Tensor, scales: Tensor, overall: Tensor | None) -> Tensor:
            if overall is not None:
                given = payload[expert], scales[expert], overall[expert]
                return nvfp4.rounded(*given) if rounded else nvfp4.dequantize(*given, torch.float64)
            if block := self.recipe.block:
                parts = 1 + (self.shape.gating.gated and payload is self.gate_up)
                halves = (each[expert].unflatten(0, (parts, -1)) for each in (payload, scales))
                return fp8.dequantize(*halves, block, torch.float64).flatten(0, 1)
            if self.recipe.format == "fp8":
                return payload[expert].double() * scales[expert]
            return dense.dequantize(payload[expert], scales[expert], "row_major", torch.float64)

        gate_up = dequantize(self.gate_up, self.gate_up_scales, self.gate_up_global_scales)
        return self._gate_first(gate_up), dequantize(self.down, self.down_scales, self.down_global_scales)

    @property
    def biases(self) -> tuple[Tensor | None, Tensor | None]:
        """Every expert's, with the gate's rows first."""
        first = None if self.gate_up_bias is None else self.spread(self._gate_first(self.gate_up_bias.T).T.contiguous())
        return first, None if self.down_bias is None else self.spread(self.down_bias)

    @property
    def activations(self) -> str:
        return self.recipe.activations if self.activation_scales is None else "fp8"

    def expected(self, x: Tensor, ids: Tensor, weights: Tensor, rounded: bool = False, **more: Any) -> Tensor:
        """What ``fused_experts`` should give, when it is passed ``**shape.gating._asdict()``."""
        quantization = self.activations, self.activation_scales
        more = {"gating": self.shape.gating, "biases": self.biases, **more}
        values = functools.partial(self.values, rounded=rounded)
        return reference.fused_experts(x, ids, weights, values, self.shape.experts, *quantization, **more)

    def exact(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The result with activations that are not quantized, in float64."""
        out, biases = torch.zeros_like(x, dtype=torch.float64), self.biases
        for expert in ids.unique().tolist():
            gate_up, down = self.values(expert)
            first, second = (None if each is None else each[expert].double() for each in biases)
            rows = reference.activate(F.linear(x.double(), gate_up, first), self.shape.gating)
            out += F.linear(rows, down, second) * (weights * (ids == expert)).sum(1, keepdim=True)
        return out


def random_tokens(
    tokens: int, shape: Shape, device: torch.device, dtype: torch.dtype = torch.bfloat16, skew: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows that differ in size, with the ids and the weights from a router.

    Its scores have a deviation of 1 from token to token, and of ``skew`` between experts. Its favourites never change.
    """
    x = torch.randn(tokens, shape.hidden, device=device) * 2 ** (2 * torch.rand(tokens, 1, device=device) - 1)
    ranks = torch.randperm(shape.experts, generator=torch.Generator().manual_seed(0))
    favour = skew * torch.special.ndtri((ranks + 0.5) / shape.experts)
    scores, ids = (torch.randn(tokens, shape.experts, device=device) + favour.to(device)).topk(shape.top_k)
    return x.to(dtype), ids.int(), scores.sigmoid()

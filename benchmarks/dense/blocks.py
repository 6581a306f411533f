"""An MLP block, or a part of one, as each contender runs it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_passes
import mx_kernels as mx
from benchmarks.dense.fp8_peers import BLOCK, FP8_PEERS
from benchmarks.dense.peers import PEERS, Linear
from mx_kernels.ops.functional import quantize_weight
from mx_kernels.spec import formats, fp8, nvfp4

OURS = {
    "ours": {},
    "ours, no epilogue": {"disable": "epilogue"},
    "ours, unfused": {"disable": "act,norm,epilogue"},
    "ours, CuTeDSL": {"gemm_backend": "cutedsl"},
    "ours, CUTLASS": {"gemm_backend": "cutlass"},
}
CONTENDERS = (*OURS, *PEERS, *FP8_PEERS["fp8-block"])
FORMATS = (*formats.WEIGHT_FORMATS, *FP8_PEERS)
PARTS = {
    "block": "residual add and RMSNorm, gate_up, silu·mul and down",
    "gate_up": "residual add and RMSNorm, and gate_up",
    "down": "silu·mul and down",
}

Run = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes an input and the residual, and returns the output and the new residual."""
Weights = dict[str, tuple[Tensor, ...]]
"""Each layer's payload and scales, and in NVFP4 its global scale."""


@dataclass(frozen=True)
class Case:
    model: str
    hidden: int
    intermediate: int
    weights: str
    part: str

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        both = {"gate_up": (2 * self.intermediate, self.hidden), "down": (self.hidden, self.intermediate)}
        return both if self.part == "block" else {self.part: both[self.part]}

    @property
    def width(self) -> int:
        return 2 * self.intermediate if self.part == "down" else self.hidden

    @property
    def peers(self) -> Mapping[str, Callable[..., Linear]]:
        return FP8_PEERS.get(self.weights, PEERS)

    def contenders(self, names: Sequence[str]) -> list[str]:
        """Those that are for its format."""
        return [name for name in names if name in OURS or name in self.peers]


def add_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, gain.shape, gain, 1e-5), total


def silu_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def forward(
    layers: Mapping[str, Linear],
    gain: Tensor,
    x: Tensor,
    residual: Tensor,
    norm: Callable[..., tuple[Tensor, Tensor]] = add_norm,
    activation: Linear = silu_mul,
) -> tuple[Tensor, Tensor]:
    if "gate_up" in layers:
        x, residual = norm(x, residual, gain)
        x = layers["gate_up"](x)
    return layers["down"](activation(x)) if "down" in layers else x, residual


def _random_fp8(n: int, k: int, block: fp8.Block, device: torch.device, rows: int | None) -> tuple[Tensor, Tensor]:
    """Elements that fill their range, and scales that differ and are no powers of two."""
    elements = (100 * torch.randn(min(n, rows or n), k, device=device)).clamp_(-448, 448).to(formats.FP8.dtype)
    scales = torch.empty(formats.ceil_div(n, block[0]), formats.ceil_div(k, block[1]), device=device)
    order = torch.arange(n, device=device) % len(elements)
    return elements.view(torch.uint8)[order].view(elements.dtype), scales.uniform_(0.5, 1.5) * k**-0.5 / 100


def _block_of(payload: Tensor, scales: Tensor) -> fp8.Block | None:
    """Every format but FP8 in blocks has scales for each row."""
    return None if len(scales) == len(payload) else BLOCK


def random_weights(case: Case, device: torch.device, rows: int | None = None) -> Weights:
    """Past ``rows``, rows repeat."""

    def weight(n: int, k: int) -> tuple[Tensor, ...]:
        if case.weights in FP8_PEERS:
            return _random_fp8(n, k, BLOCK if case.weights == "fp8-block" else (1, k), device, rows)
        values = torch.randn(min(n, rows or n), k, device=device, dtype=torch.bfloat16) * k**-0.5
        drawn, order = quantize_weight(values, case.weights), torch.arange(n, device=device) % len(values)
        return *(each.view(torch.uint8)[order].view(each.dtype) for each in drawn[:2]), *drawn[2:]

    return {name: weight(*shape) for name, shape in case.shapes.items()}


def exact(case: Case, weights: Weights, gain: Tensor, x: Tensor, residual: Tensor) -> list[Tensor]:
    """The output in float32, with no activation quantized. For NVFP4, also with our rounding of the weight."""

    def output(values: Callable[..., Tensor]) -> Tensor:
        def linear(weight: tuple[Tensor, ...], x: Tensor) -> Tensor:
            pieces = zip(
                weight[0].split(4096), weight[1].split(4096 // (_block_of(*weight[:2]) or [1])[0]), strict=True
            )
            return torch.cat([F.linear(x, values(*piece, *weight[2:]).float()) for piece in pieces], -1)

        layers = {name: functools.partial(linear, each) for name, each in weights.items()}
        return forward(layers, gain.float(), x.float(), residual.float())[0]

    if case.weights in FP8_PEERS:
        return [output(lambda *weight: fp8.dequantize(*weight, BLOCK if case.weights == "fp8-block" else None))]
    if case.weights == "nvfp4":
        return [output(nvfp4.dequantize), output(nvfp4.rounded)]
    return [output(lambda *weight: mx.dequantize(*weight, case.weights))]


def mx_linear(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    return mx.MXLinear(payload, scales, global_scale=global_scale, block=_block_of(payload, scales))


def build(case: Case, name: str, weights: Weights, gain: Tensor, copies: int) -> list[Run]:
    """A contender on several copies of the weights. Ours is compiled whole; a peer's norm and activation are too."""
    if name in OURS:
        options = fusion_passes.inductor_options(strict=name != "ours, unfused", **OURS[name])
        run, make = torch.compile(forward, options=options, fullgraph=True), mx_linear
    else:
        run = functools.partial(forward, norm=torch.compile(add_norm), activation=torch.compile(silu_mul))
        make = case.peers[name]
    layers = [{part: make(*map(Tensor.clone, each)) for part, each in weights.items()} for _ in range(copies)]
    return [functools.partial(run, each, gain) for each in layers]

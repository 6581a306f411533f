"""The specification of the fused experts, one expert at a time in plain PyTorch. It is also the CPU backend."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import MXFP8

ACTIVATIONS = (*formats.ACTIVATIONS, "situ", "relu2")
SITU = (4.0, 25.0)


class Gating(NamedTuple):
    """What lies between an expert's two GEMMs. The first four are the arguments of ``act_mul_and_quant``."""

    activation: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    situ: tuple[float, float | None] = SITU
    """The sizes at which "situ" saturates the gate, and up unless that is None."""

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"


SILU = Gating()


class Adapters(NamedTuple):
    """What LoRA adds to one call. Each tensor is contiguous, in x's dtype, with a row for each (token, slot) pair."""

    gate_up: Tensor
    """``[pairs, N]``, to be added to gate_up's results."""
    interleaved: bool
    """Whether gate and up alternate in those. If not, the gate comes first."""
    add_down: Callable[[Tensor, Tensor, Tensor], None]
    """Takes the ``[pairs, I]`` activations, ``[tokens, top_k]`` factors, and down's ``[tokens, top_k, H]`` results.

    It adds the adapters' results to the last, times the factors. A pair with no local expert may hold anything.
    """


def activate(rows: Tensor, gating: Gating) -> Tensor:
    """The activation of the first GEMM's result, whose gate comes first. It is rounded once."""
    if not gating.gated:
        return rows.float().relu().square().to(rows.dtype)
    gate, up = rows.chunk(2, -1)
    if gating.activation != "situ":
        return reference.act_mul(gate, up, *gating[:4])
    (gate_size, up_size), gate, up = gating.situ, gate.float(), up.float()
    up = up if up_size is None else up_size * torch.tanh(up / up_size)
    return (gate_size * torch.tanh(gate / gate_size) * torch.sigmoid(gate) * up).to(rows.dtype)


def quantize_fp8(x: Tensor, scale: Tensor | None = None) -> reference.Quantized:
    """Plain e4m3 with a float32 scale. Unless one is given, each row has its own."""
    if scale is None:
        scale = (x.float().abs().amax(-1, keepdim=True) * (1 / MXFP8.largest)).clamp(min=2.0**-126)
    return reference.encode(x.float() * scale.reciprocal(), MXFP8), scale


def rounded(x: Tensor, activations: str, scale: Tensor | None = None, shifts: Tensor | None = None) -> Tensor:
    """The float64 values that a GEMM sees of ``x``. With a folded weight's ``shifts``, those that folding leaves."""
    if activations == "fp8":
        payload, scale = quantize_fp8(x, scale)
        return payload.double() * scale
    layout = "row_major" if shifts is None else formats.FOLDED
    quantized = reference.quantize(x, formats.get_format(activations), "rceil", layout, shifts)
    values = reference.dequantize(*quantized, layout, torch.float64)
    return values if shifts is None else values / torch.where(shifts == 0, 1, reference.shift_factors(shifts))


def local_experts(topk_ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """The local expert of each (token, slot) pair, or -1 where there is none."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        ids = torch.where((ids >= 0) & (ids < len(expert_map)), expert_map[ids.clamp(0, len(expert_map) - 1)], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def fused_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights_of: Callable[[int], tuple[Tensor, Tensor]],
    experts: int,
    activations: str,
    activation_scales: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    gating: Gating = SILU,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    shifts_of: Callable[[int], tuple[Tensor | None, Tensor | None]] = lambda expert: (None, None),
    adapters: Adapters | None = None,
) -> Tensor:
    """``weights_of`` gives an expert's gate_up and down values in float64, and ``shifts_of`` their shifts if they are
    folded. Each step rounds once to x's dtype.

    A pair's result is ``weight * (down(activate(gate_up(x) + biases[0])) + biases[1])``. ``adapters`` add to the
    result of each GEMM, and read its input before that is quantized.
    """
    top_k, routing = topk_ids.shape[1], topk_weights.reshape(-1, 1).float()
    first_scale, second_scale = (None, None) if activation_scales is None else activation_scales
    local, parts = local_experts(topk_ids, expert_map, experts), x.new_zeros(len(x) * top_k, x.shape[1])
    inner = None
    for expert in local[local >= 0].unique().tolist():
        (pairs,), (gate_up, down) = torch.where(local == expert), weights_of(expert)
        rows = x[pairs // top_k]
        if weight_on_input:
            rows = (rows * routing[pairs]).to(x.dtype)
        first_bias, second_bias = (None if each is None else each[expert] for each in biases)
        first_shifts, second_shifts = shifts_of(expert)
        rows = reference.gemm(rounded(rows, activations, first_scale, first_shifts), gate_up, first_bias, x.dtype)
        if adapters:
            added = adapters.gate_up[pairs]
            rows = rows + (torch.cat([added[:, ::2], added[:, 1::2]], 1) if adapters.interleaved else added)
        rows = activate(rows, gating)
        if adapters:
            inner = x.new_zeros(len(parts), rows.shape[1]) if inner is None else inner
            inner[pairs] = rows
        result = reference.gemm(
            rounded(rows, activations, second_scale, second_shifts), down, second_bias, torch.float64
        )
        parts[pairs] = (result if weight_on_input else result * routing[pairs]).to(x.dtype)
    if adapters and inner is not None:
        factors = torch.ones_like(topk_weights) if weight_on_input else topk_weights
        adapters.add_down(inner, factors, parts.view(len(x), top_k, -1))
        parts[local < 0] = 0
    return parts.view(len(x), top_k, x.shape[1]).float().sum(1).to(x.dtype)


def choose(logits: Tensor, top_k: int, renormalize: bool, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """The largest shares of each token's softmax in float32, and their experts in int32. A tie goes to the lowest.

    As in vLLM, a token whose softmax is NaN has shares of zero, and one that is ``padding`` has experts of -1.
    """
    shares, ids = logits.float().softmax(-1).nan_to_num(0).sort(dim=-1, descending=True, stable=True)
    shares, ids = shares[:, :top_k].contiguous(), ids[:, :top_k].int().contiguous()
    if renormalize:
        shares = (shares / shares.sum(-1, keepdim=True)).nan_to_num(0)
    return shares, ids if padding is None else ids.masked_fill(padding[:, None], -1)

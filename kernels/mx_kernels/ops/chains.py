"""Private operators, each a chain of the public ones whose GEMMs may take on a neighbouring step.

Whether that is faster depends on M, so each call chooses. Where it is not, the kernels are the public operators'.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mx_kernels.backends import Fused
from mx_kernels.ops import dense
from mx_kernels.plan import calls
from mx_kernels.plan import options as settings
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Gating


def may_round(format: str, layout: str) -> bool:
    """Whether a quantization is the one that a GEMM can do itself."""
    return formats.get_format(format) == formats.MXFP8 and layout == formats.FOLDED


def _linear_fake(
    x: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    format: str,
    rounding: str,
    layout: str,
    weight_layout: str,
    options: str,
) -> Tensor:
    """``quantize``, and then ``gemm`` to x's dtype."""
    quantized = dense._quantize_fake(x, format, rounding, layout)
    return dense._gemm_fake(*quantized, weight, weight_scales, bias, layout, weight_layout, x.dtype, "auto", options)


def _linear(
    x: Tensor, weights: tuple[Any, ...], format: str, rounding: str, layout: str, weight_layout: str, options: str
) -> Callable[..., Tensor]:
    tensors = *dense._quantize_fake(x, format, rounding, layout), *weights
    given: Any = *tensors, layout, weight_layout, x.dtype, "auto", options
    quantize = dense.quantize.bind(x, format, rounding, layout, dense.targets_for(weights[1], layout))
    gemm = dense.gemm.bind(*given)
    if may_round(format, layout):
        out = dense._gemm_fake(*given)
        problem = Fused(**vars(calls.problem(tensors, weight_layout, out)), rounding=rounding)
        if fused := calls.fused_gemm(problem, (x, x, *weights), layout, out, settings.from_json(options)):
            return lambda x, weight, weight_scales, bias, *settings: fused(x, x, weight, weight_scales, bias)

    def unfused(x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, *settings: str) -> Tensor:
        quantized = quantize(x, format, rounding, layout, dense.targets_for(weight_scales, layout))
        return gemm(*quantized, weight, weight_scales, bias)

    return unfused


def _bind_linear(
    x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, *rest: str
) -> Callable[..., Tensor]:
    weights = weight, weight_scales, bias
    signature = "linear", dense.described(x), *map(dense.described, weights), rest, settings.environment(rest[-1])
    return calls.find(signature) or calls.remember(signature, _linear(x, weights, *rest))


def _gated_mlp_fake(
    payload: Tensor,
    scales: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor,
    down_bias: Tensor | None,
    layout: str,
    gate_up_layout: str,
    dtype: torch.dtype,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
    format: str,
    rounding: str,
    product_layout: str,
    down_layout: str,
    options: str,
) -> Tensor:
    """``gemm``, ``act_mul_and_quant`` of its result's two halves, and ``gemm``. Both GEMMs write ``dtype``."""
    first = payload, scales, gate_up, gate_up_scales, gate_up_bias
    gate, up = dense._gemm_fake(*first, layout, gate_up_layout, dtype, "auto", options).tensor_split(2, -1)
    dense._check_act(gate, up, activation, limit, alpha)
    return _linear_fake(gate, down, down_scales, down_bias, format, rounding, product_layout, down_layout, options)


def _gated_mlp(
    tensors: tuple[Any, ...],
    layout: str,
    gate_up_layout: str,
    dtype: torch.dtype,
    gating: Gating,
    format: str,
    rounding: str,
    product_layout: str,
    down_layout: str,
    options: str,
) -> Callable[..., Tensor]:
    """Binds both ways at every M, so that the first call loads the kernels of both."""
    first, second, written = tensors[:5], tensors[5:], (format, rounding, product_layout)
    given: Any = *first, layout, gate_up_layout, dtype, "auto", options
    gate_up, both = dense.gemm.bind(*given), dense._gemm_fake(*given)
    gate, up = both.tensor_split(2, -1)
    how = *written, *gating[:4]
    activate = dense.act_mul_and_quant.bind(gate, up, *how, dense.targets_for(second[1], product_layout))
    product = both.view(-1)[: gate.numel()].view(gate.shape)
    linear = _bind_linear(product, *second, *written, down_layout, options)
    problem = Fused(**vars(calls.problem(first, gate_up_layout, both)), gating=gating)
    if gated := calls.fused_gemm(problem, first, layout, product, settings.from_json(options)):
        return lambda *arguments: linear(gated(*arguments[:5]), *arguments[5:8])

    quantized = dense._quantize_fake(gate, *written)
    down = dense.gemm.bind(*quantized, *second, product_layout, down_layout, dtype, "auto", options)
    view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
    shape, strides = tuple(gate.shape), gate.stride()

    def unfused(*arguments: Any) -> Tensor:
        both, targets = gate_up(*arguments[:5]), dense.targets_for(arguments[6], product_layout)
        quantized = activate(view(both, shape, strides, 0), view(both, shape, strides, shape[-1]), *how, targets)
        del both
        return down(*quantized, *arguments[5:8])

    return unfused


def _bind_gated_mlp(*arguments: Any) -> Callable[..., Tensor]:
    tensors, rest = arguments[:8], arguments[8:]
    signature = "mlp", *map(dense.described, tensors), rest, settings.environment(rest[-1])
    if (call := calls.find(signature)) is None:
        layout, gate_up_layout, dtype = rest[:3]
        call = _gated_mlp(tensors, layout, gate_up_layout, dtype, Gating(*rest[3:7]), *rest[7:])
        calls.remember(signature, call)
    return call


linear = dense.bound_operator(_bind_linear, _linear_fake)
gated_mlp = dense.bound_operator(_bind_gated_mlp, _gated_mlp_fake)

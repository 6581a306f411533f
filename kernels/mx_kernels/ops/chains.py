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
    weight_format: str,
    weight_layout: str,
    backend: str,
    options: str,
) -> Tensor:
    """``quantize``, and then ``gemm`` to x's dtype."""
    tensors = *dense._quantize_fake(x, format, rounding, layout), weight, weight_scales, bias
    return dense._gemm_fake(*tensors, layout, weight_format, weight_layout, x.dtype, backend, options)


def _fused(given: tuple[Any, ...], tensors: tuple[Any, ...], out: Tensor, **step: Any) -> Callable[..., Tensor] | None:
    """The ``gemm`` of the ``given`` arguments with a step taken on, which reads ``tensors`` and writes like ``out``."""
    layout, weight_format, weight_layout, _, backend, options = given[5:]
    problem = Fused(**vars(calls.problem(given[0], weight_format, weight_layout, dense._gemm_fake(*given))), **step)
    return calls.fused_gemm(problem, tensors, layout, out, backend, settings.from_json(options))


def _linear(
    x: Tensor, weights: tuple[Any, ...], format: str, rounding: str, layout: str, *rest: str
) -> Callable[..., Tensor]:
    given: Any = *dense._quantize_fake(x, format, rounding, layout), *weights, layout, *rest[:2], x.dtype, *rest[2:]
    quantize = dense.quantize.bind(x, format, rounding, layout, dense.targets_for(weights[1], layout))
    gemm, out = dense.gemm.bind(*given), dense._gemm_fake(*given)
    if may_round(format, layout) and (fused := _fused(given, (x, x, *weights), out, rounding=rounding)):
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
    gate_up_format: str,
    gate_up_layout: str,
    dtype: torch.dtype,
    gate_up_backend: str,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
    format: str,
    rounding: str,
    product_layout: str,
    down_format: str,
    down_layout: str,
    down_backend: str,
    options: str,
) -> Tensor:
    """``gemm``, ``act_mul_and_quant`` of its result's two halves, and ``gemm``. Both GEMMs write ``dtype``."""
    first = payload, scales, gate_up, gate_up_scales, gate_up_bias
    both = dense._gemm_fake(*first, layout, gate_up_format, gate_up_layout, dtype, gate_up_backend, options)
    gate, up = both.tensor_split(2, -1)
    dense._check_act(gate, up, activation, limit, alpha)
    second = down, down_scales, down_bias
    return _linear_fake(
        gate, *second, format, rounding, product_layout, down_format, down_layout, down_backend, options
    )


def _gated_mlp(
    given: tuple[Any, ...], gating: Gating, second: tuple[Any, ...], rest: tuple[Any, ...]
) -> Callable[..., Tensor]:
    """``given`` are gate_up's arguments of ``gemm``, and ``second`` and the ``rest`` are down's of ``linear``.

    Binds both ways at every M, so that the first call loads the kernels of both.
    """
    gate_up, both = dense.gemm.bind(*given), dense._gemm_fake(*given)
    (gate, up), written, layout = both.tensor_split(2, -1), rest[:3], rest[2]
    how = *written, *gating[:4]
    activate = dense.act_mul_and_quant.bind(gate, up, *how, dense.targets_for(second[1], layout))
    product = both.view(-1)[: gate.numel()].view(gate.shape)
    linear = _bind_linear(product, *second, *rest)
    if gated := _fused(given, given[:5], product, gating=gating):
        return lambda *arguments: linear(gated(*arguments[:5]), *arguments[5:8])

    down = dense.gemm.bind(*dense._quantize_fake(gate, *written), *second, *rest[2:5], both.dtype, *rest[5:])
    view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
    shape, strides = tuple(gate.shape), gate.stride()

    def unfused(*arguments: Any) -> Tensor:
        both, targets = gate_up(*arguments[:5]), dense.targets_for(arguments[6], layout)
        quantized = activate(view(both, shape, strides, 0), view(both, shape, strides, shape[-1]), *how, targets)
        del both
        return down(*quantized, *arguments[5:8])

    return unfused


def _bind_gated_mlp(*arguments: Any) -> Callable[..., Tensor]:
    tensors, rest = arguments[:8], arguments[8:]
    signature = "mlp", *map(dense.described, tensors), rest, settings.environment(rest[-1])
    if (call := calls.find(signature)) is None:
        call = _gated_mlp((*tensors[:5], *rest[:5], rest[-1]), Gating(*rest[5:9]), tensors[5:], rest[9:])
        calls.remember(signature, call)
    return call


linear = dense.bound_operator(_bind_linear, _linear_fake)
gated_mlp = dense.bound_operator(_bind_gated_mlp, _gated_mlp_fake)

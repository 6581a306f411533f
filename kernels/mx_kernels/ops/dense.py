"""The ``torch.ops.mx_kernels`` operators: checks, fakes, and the choice between the reference and a GPU kernel."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mx_kernels.plan import dispatch
from mx_kernels.spec import checks, formats, reference

_library = torch.library.Library("mx_kernels", "DEF")


def _define(body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers ``body`` for every device, and returns the operator. Bodies call their fake to check and allocate."""
    name = body.__name__.lstrip("_")
    _library.define(name + torch.library.infer_schema(body, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mx_kernels::{name}", fake, lib=_library)
    return getattr(torch.ops.mx_kernels, name).default


def _refuse_gradient(grad: Tensor, size: list[int], dtype: torch.dtype, operator: str) -> Tensor:
    raise RuntimeError(f"mx_kernels.{operator} is an inference operator and has no gradient")


_refuse = _define(_refuse_gradient, lambda grad, size, dtype, operator: grad.new_empty(size, dtype=dtype))


def _inference_operator(body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator whose backward raises when it runs rather than when it is traced, so a forward needs no no_grad."""
    operator, name = _define(body, fake), body.__name__.lstrip("_")

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        return tuple(_refuse(grads[0], *like, name) if needed else None for like, needed in wanted)

    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    return operator


def _kernels() -> ModuleType:
    return importlib.import_module("mx_kernels.backends.triton")


def _quantize_fake(x: Tensor, format: str, rounding: str, layout: str) -> tuple[Tensor, Tensor]:
    return formats.empty_quantized(x, checks.producer("x", x, format, rounding, layout), layout)


def _quantize(x: Tensor, format: str, rounding: str, layout: str) -> tuple[Tensor, Tensor]:
    element = checks.producer("x", x, format, rounding, layout)
    return (_kernels() if x.is_cuda else reference).quantize(x, element, rounding, layout)


def _check_act(gate: Tensor, up: Tensor, activation: str, limit: float | None, alpha: float) -> None:
    checks.alike("up", up, "gate", gate)
    formats.check_choice("activation", activation, formats.ACTIVATIONS)
    if limit is not None and not limit > 0:
        raise ValueError(f"limit={limit} is not positive")
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha={alpha} applies to silu only, not to activation={activation!r}")


def _act_mul_and_quant_fake(
    gate: Tensor,
    up: Tensor,
    format: str,
    rounding: str,
    layout: str,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> tuple[Tensor, Tensor]:
    element = checks.producer("gate", gate, format, rounding, layout)
    _check_act(gate, up, activation, limit, alpha)
    return formats.empty_quantized(gate, element, layout)


def _act_mul_and_quant(
    gate: Tensor,
    up: Tensor,
    format: str,
    rounding: str,
    layout: str,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> tuple[Tensor, Tensor]:
    element = checks.producer("gate", gate, format, rounding, layout)
    _check_act(gate, up, activation, limit, alpha)
    if gate.is_cuda:
        return _kernels().act_mul_and_quant(gate, up, element, rounding, layout, activation, limit, alpha, beta)
    return reference.quantize(reference.act_mul(gate, up, activation, limit, alpha, beta), element, rounding, layout)


def _rms_norm_and_quant_fake(
    x: Tensor, weight: Tensor, eps: float, format: str, rounding: str, layout: str
) -> tuple[Tensor, Tensor]:
    quantized = _quantize_fake(x, format, rounding, layout)
    checks.vector("weight", weight, x.shape[-1], "x", x)
    return quantized


def _rms_norm_and_quant(
    x: Tensor, weight: Tensor, eps: float, format: str, rounding: str, layout: str
) -> tuple[Tensor, Tensor]:
    element = checks.producer("x", x, format, rounding, layout)
    checks.vector("weight", weight, x.shape[-1], "x", x)
    if x.is_cuda:
        return _kernels().rms_norm_and_quant(x, weight, eps, element, rounding, layout)
    return reference.quantize(reference.rms_norm(x, weight, eps)[0], element, rounding, layout)


def _add_rms_norm_and_quant_fake(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, format: str, rounding: str, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    checks.alike("residual", residual, "x", x)
    return *_rms_norm_and_quant_fake(x, weight, eps, format, rounding, layout), x.new_empty(x.shape)


def _add_rms_norm_and_quant(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, format: str, rounding: str, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    element = checks.producer("x", x, format, rounding, layout)
    checks.alike("residual", residual, "x", x)
    checks.vector("weight", weight, x.shape[-1], "x", x)
    if x.is_cuda:
        return _kernels().add_rms_norm_and_quant(x, residual, weight, eps, element, rounding, layout)
    normed, total = reference.rms_norm(x, weight, eps, residual)
    return *reference.quantize(normed, element, rounding, layout), total


def _dequantize_fake(payload: Tensor, scales: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return payload.new_empty((*payload.shape[:-1], checks.quantized(payload, scales, layout)), dtype=dtype)


def _dequantize(payload: Tensor, scales: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    checks.quantized(payload, scales, layout)
    return reference.dequantize(payload, scales, layout, dtype)


def _gemm_fake(
    payload: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    layout: str,
    weight_layout: str,
    out_dtype: torch.dtype,
    backend: str,
    options: str,
) -> Tensor:
    n = checks.weight(weight, weight_scales, weight_layout, checks.quantized(payload, scales, layout))
    checks.same_device("weight", weight, "payload", payload)
    checks.float_dtype("out_dtype", out_dtype)
    if bias is not None:
        checks.vector("bias", bias, n, "payload", payload)
    return payload.new_empty((*payload.shape[:-1], n), dtype=out_dtype)


def _gemm(
    payload: Tensor,
    scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    layout: str,
    weight_layout: str,
    out_dtype: torch.dtype,
    backend: str,
    options: str,
) -> Tensor:
    """``backend`` is "auto", to choose by M on each call, or the backend that the lowering chose for every M.

    ``options`` holds settings that override the environment's, as ``options.from_json`` reads them.
    """
    out = _gemm_fake(payload, scales, weight, weight_scales, bias, layout, weight_layout, out_dtype, backend, options)
    dispatch.gemm(payload, scales, layout, weight, weight_scales, weight_layout, bias, out, backend, options)
    return out


quantize: Callable[..., reference.Quantized] = _inference_operator(_quantize, _quantize_fake)
act_mul_and_quant = _inference_operator(_act_mul_and_quant, _act_mul_and_quant_fake)
rms_norm_and_quant = _inference_operator(_rms_norm_and_quant, _rms_norm_and_quant_fake)
add_rms_norm_and_quant = _inference_operator(_add_rms_norm_and_quant, _add_rms_norm_and_quant_fake)
dequantize = _inference_operator(_dequantize, _dequantize_fake)
gemm = _inference_operator(_gemm, _gemm_fake)

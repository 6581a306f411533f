"""The ``torch.ops.mx_kernels`` operators: checks, fakes, and the choice between the reference and a GPU kernel."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mx_kernels.backends.hopper.layout import shifts_of
from mx_kernels.ops.weights import check_prepared, check_targets
from mx_kernels.plan import calls
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, reference
from mx_kernels.spec.formats import Format

_library = torch.library.Library("mx_kernels", "DEF")


def _define(body: Callable[..., Any], fake: Callable[..., Any], schema: str = "") -> Any:
    """Registers ``body`` for every device, and returns the operator. Its ``body`` skips the dispatcher."""
    name = body.__name__.lstrip("_")
    _library.define(
        name + (schema or torch.library.infer_schema(body, mutates_args=())), tags=(torch.Tag.pt2_compliant_tag,)
    )
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mx_kernels::{name}", fake, lib=_library)
    operator = getattr(torch.ops.mx_kernels, name).default
    operator.body = body
    return operator


def _refuse_gradient(grad: Tensor, size: list[int], dtype: torch.dtype, operator: str) -> Tensor:
    raise RuntimeError(f"mx_kernels.{operator} is an inference operator and has no gradient")


_refuse = _define(_refuse_gradient, lambda grad, size, dtype, operator: grad.new_empty(size, dtype=dtype))


def _inference_operator(body: Callable[..., Any], fake: Callable[..., Any], schema: str = "") -> Any:
    """An operator whose backward raises when it runs rather than when it is traced, so a forward needs no no_grad."""
    operator, name = _define(body, fake, schema), body.__name__.lstrip("_")

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        wanted = zip(ctx.inputs, ctx.needs_input_grad, strict=False)
        return tuple(
            [None] * len(needed) if isinstance(needed, list) else _refuse(grads[0], *like, name) if needed else None
            for like, needed in wanted
        )

    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    for backend in ("CPU", "CUDA"):
        _skip_idle_autograd(operator, name, body, backend)
    return operator


def _keys(*names: str) -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)) for name in names)
    return functools.reduce(torch._C.DispatchKeySet.__or__, keys).raw_repr()


_IDLE = _keys("CPU", "CUDA", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect")


def dispatcher_is_idle(*tensors: Tensor | None) -> bool:
    """Whether it would only call an operator's body: no tracer, mode, transform, subclass or gradient is involved."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for each in tensors:
        if isinstance(each, Tensor):
            keys |= torch._C._dispatch_keys(each).raw_repr()
        elif each is not None:
            return False
    return not keys & ~_IDLE and not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))


def _skip_idle_autograd(operator: Any, name: str, body: Callable[..., Any], backend: str) -> None:
    """Calls the body at once for plain tensors that need no gradient. PyTorch's own kernel would dispatch again."""
    plain, general = _keys(backend, f"Autograd{backend}"), torch.library.get_kernel(operator, f"Autograd{backend}")

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if keyset.raw_repr() != plain or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return general.call_boxed(keyset, *arguments)
        return body(*arguments)

    _library.impl(name, kernel, f"Autograd{backend}", with_keyset=True)


def bound_operator(bind: Callable[..., Callable[..., Any]], fake: Callable[..., Any], schema: str = "") -> Any:
    """An inference operator that is ``bind(*arguments)(*arguments)``, with its first tensor's device current.

    ``bind`` checks and decides. What it returns serves every call of the same signature, and ``sites`` keeps that.
    """

    @functools.wraps(fake)
    def body(*arguments: Any) -> Any:
        if (index := arguments[0].get_device()) >= 0 and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return bind(*arguments)(*arguments)
        return bind(*arguments)(*arguments)

    body.__name__ = fake.__name__.removesuffix("_fake")
    operator = _inference_operator(body, fake, schema)
    operator.bind, operator.sites = bind, calls.Sites(bind)
    return operator


def _kernels() -> ModuleType:
    return importlib.import_module("mx_kernels.backends.triton")


def described(x: Tensor | None) -> tuple[object, ...] | None:
    """What the checks and the choice of a kernel read of a tensor."""
    return None if x is None else (x.shape, x.dtype, x.device, x.stride())


def targets_for(weight_scales: Tensor, layout: str) -> list[Tensor]:
    """A producer's last argument, for a weight that reads ``layout``.

    A folded activation serves only the weight for which it was folded. For several, a producer stacks its results.
    """
    return [weight_scales] if layout == formats.FOLDED else []


def _checked(argument: str, x: Tensor, format: str, rounding: str, layout: str, targets: Sequence[Tensor]) -> Format:
    element = checks.producer(argument, x, format, rounding, layout)
    check_targets(targets, layout, argument, x)
    return element


def _reference_quantize(
    x: Tensor, format: str, rounding: str, layout: str, targets: Sequence[Tensor] = ()
) -> reference.Quantized:
    shifts: list[Any] = [shifts_of(each.contiguous(), x.shape[-1]) for each in targets] or [None]
    results = [reference.quantize(x, formats.get_format(format), rounding, layout, each) for each in shifts]
    payload, scales = (torch.stack(each) if len(each) > 1 else each[0] for each in zip(*results, strict=True))
    return payload, scales


def _quantize_fake(
    x: Tensor, format: str, rounding: str, layout: str, targets: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    return formats.empty_quantized(x, _checked("x", x, format, rounding, layout, targets), layout, len(targets))


def _bind_quantize(
    x: Tensor, format: str, rounding: str, layout: str, targets: Sequence[Tensor] = ()
) -> Callable[..., reference.Quantized]:
    signature = x.is_cuda and ("quantize", described(x), format, rounding, layout, *map(described, targets))
    if (call := calls.find(signature)) is None:
        element = _checked("x", x, format, rounding, layout, targets)
        if not x.is_cuda:
            return _reference_quantize
        call = calls.remember(signature, _kernels().quantizer(x, element, rounding, layout, targets))
    return call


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
    targets: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    element = _checked("gate", gate, format, rounding, layout, targets)
    _check_act(gate, up, activation, limit, alpha)
    return formats.empty_quantized(gate, element, layout, len(targets))


def _reference_act(gate: Tensor, up: Tensor, *rest: Any) -> reference.Quantized:
    return _reference_quantize(reference.act_mul(gate, up, *rest[3:7]), *rest[:3], *rest[7:])


def _bind_act_mul_and_quant(
    gate: Tensor,
    up: Tensor,
    format: str,
    rounding: str,
    layout: str,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    targets: Sequence[Tensor] = (),
) -> Callable[..., reference.Quantized]:
    gating, written = (activation, limit, alpha, beta), (format, rounding, layout)
    signature = gate.is_cuda and ("act", written, gating, *map(described, (gate, up, *targets)))
    if (call := calls.find(signature)) is None:
        element = _checked("gate", gate, *written, targets)
        _check_act(gate, up, activation, limit, alpha)
        if not gate.is_cuda:
            return _reference_act
        call = _kernels().act_mul_quantizer(gate, up, element, rounding, layout, gating, targets)
        calls.remember(signature, call)
    return call


def _reference_add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *rest: Any
) -> tuple[Tensor, ...]:
    normed, total = reference.rms_norm(x, weight, eps, residual)
    return *_reference_quantize(normed, *rest), total


def _reference_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _reference_add_norm(x, None, *rest)[:2]


def _bind_add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    format: str,
    rounding: str,
    layout: str,
    targets: Sequence[Tensor] = (),
) -> Callable[..., tuple[Tensor, ...]]:
    signature = x.is_cuda and ("norm", format, rounding, layout, *map(described, (x, residual, weight, *targets)))
    if (call := calls.find(signature)) is None:
        element = _checked("x", x, format, rounding, layout, targets)
        if residual is not None:
            checks.alike("residual", residual, "x", x)
        checks.vector("weight", weight, x.shape[-1], "x", x)
        if not x.is_cuda:
            return _reference_norm if residual is None else _reference_add_norm
        call = _kernels().norm_quantizer(x, residual, weight, element, rounding, layout, targets)
        calls.remember(signature, call)
    return call


def _bind_norm(x: Tensor, *rest: Any) -> Callable[..., tuple[Tensor, ...]]:
    return _bind_add_norm(x, None, *rest)


def _rms_norm_and_quant_fake(x: Tensor, weight: Tensor, eps: float, *rest: Any) -> tuple[Tensor, Tensor]:
    quantized = _quantize_fake(x, *rest)
    checks.vector("weight", weight, x.shape[-1], "x", x)
    return quantized


def _add_rms_norm_and_quant_fake(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    checks.alike("residual", residual, "x", x)
    return *_rms_norm_and_quant_fake(x, *rest), x.new_empty(x.shape)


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
    weight_format: str,
    weight_layout: str,
    out_dtype: torch.dtype,
    backend: str,
    options: str,
) -> Tensor:
    """``backend`` is "auto", to choose by M on each call, or the backend that the lowering chose for every M.

    ``options`` holds settings that override the environment's, as ``options.from_json`` reads them.
    """
    n = check_prepared(weight, weight_scales, weight_format, weight_layout, checks.quantized(payload, scales, layout))
    checks.same_device("weight", weight, "payload", payload)
    checks.float_dtype("out_dtype", out_dtype)
    if bias is not None:
        checks.vector("bias", bias, n, "payload", payload)
    return payload.new_empty((*payload.shape[:-1], n), dtype=out_dtype)


def _bind_gemm(*arguments: Any) -> Callable[..., Tensor]:
    tensors, rest = arguments[:5], arguments[5:]
    signature = *map(described, tensors), rest, settings.environment(rest[-1])
    if (call := calls.find(signature)) is None:
        out, (layout, weight_format, weight_layout, _, backend, options) = _gemm_fake(*arguments), rest
        problem = calls.problem(tensors[0], weight_format, weight_layout, out)
        call = calls.gemm(problem, tensors, layout, out, backend, settings.from_json(options))
        calls.remember(signature, call)
    return call


def _producer(
    bind: Callable[..., Any], fake: Callable[..., Any], inputs: str, settings: str = "", more_results: str = ""
) -> Any:
    """PyTorch cannot infer a schema with an optional list of tensors."""
    arguments = f"{inputs}, str format, str rounding, str layout{settings}, Tensor[]? targets=None"
    return bound_operator(bind, fake, f"({arguments}) -> (Tensor, Tensor{more_results})")


_GATING = ', str activation="silu", float? limit=None, float alpha=1.0, float beta=0.0'
quantize = _producer(_bind_quantize, _quantize_fake, "Tensor x")
act_mul_and_quant = _producer(_bind_act_mul_and_quant, _act_mul_and_quant_fake, "Tensor gate, Tensor up", _GATING)
rms_norm_and_quant = _producer(_bind_norm, _rms_norm_and_quant_fake, "Tensor x, Tensor weight, float eps")
add_rms_norm_and_quant = _producer(
    _bind_add_norm, _add_rms_norm_and_quant_fake, "Tensor x, Tensor residual, Tensor weight, float eps", "", ", Tensor"
)
dequantize = _inference_operator(_dequantize, _dequantize_fake)
gemm = bound_operator(_bind_gemm, _gemm_fake)

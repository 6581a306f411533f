"""A linear layer with an MX weight."""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mx_kernels import ops
from mx_kernels.build import machine
from mx_kernels.ops.weights import Weight, dequantize_weight, prepare_weight
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats

logger = logging.getLogger("mx_kernels")


@functools.cache
def _log_wider_activations(arch: str) -> None:
    logger.info(
        "MXFP4 weights take MXFP8 activations on %s, where 4-bit ones are no faster and far less accurate; "
        "ask for activations='mxfp4' to get W4A4",
        arch,
    )


class _LazyWeight(Tensor):
    """A layer's dequantized weight, or a view of it. Its values are computed on use, so reading its dtype is free."""

    compute: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> "_LazyWeight":
        weight: Any = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        weight.compute = compute
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise RuntimeError("MXLinear.weight is read-only; load new MX bytes with load_state_dict")
        values, keywords = tree_map_only(cls, lambda weight: weight.compute(), (args, kwargs))
        result = func(*values, **keywords)
        # A view stays read-only, since a write through it would be lost.
        return tree_map_only(Tensor, lambda x: cls(x, x.device, lambda: x), result) if func.is_view else result


class _NoGradient(torch.autograd.Function):
    """Ties an output to its input where an integer payload parts them, so that backward raises and skips nothing."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor) -> Tensor:
        ctx.size = x.shape
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ops.mx_kernels.refuse_gradient(grad, ctx.size, grad.dtype, "MXLinear")


class MXLinear(nn.Module):
    """Quantizes its input and multiplies it by an MX weight, in two operators that the fusion pass can rewrite.

    ``weight`` is an ``[N, K]`` float8_e4m3fn or ``[N, K / 2]`` uint8 payload and ``weight_scale`` its ``[N, K / 32]``
    E8M0 bytes; ``state_dict`` gives both back unchanged. ``activations`` defaults to the best format for the device,
    and ``rounding`` is their scale rule. ``dtype`` is that of the ``weight`` attribute: the output has the input's.
    """

    packed: Tensor
    packed_scales: Tensor

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        rounding: str = "rceil",
        dtype: torch.dtype = torch.bfloat16,
        **options: object,
    ) -> None:
        super().__init__()
        formats.check_choice("rounding", rounding, formats.ROUNDINGS)
        checks.float_dtype("dtype", dtype)
        self.weights = formats.format_of(weight, "weight").name
        self.rounding, self.dtype = rounding, dtype
        self.options = settings.encode(activations=activations, **options)
        self._hold(self._prepare(weight, weight_scale))
        if bias is not None:
            checks.vector("bias", bias, self.out_features, "weight", weight)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        weights: str = "mxfp8",
        activations: str | None = None,
        rounding: str = "rceil",
        **options: Any,
    ) -> Self:
        """Quantizes a layer on its own device, leaving it as it was. ``rounding`` applies to the weight too."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        formats.get_format(weights, "weights")
        checks.producer("linear.weight", linear.weight, weights, rounding, "row_major")
        payload, scales = ops.quantize(linear.weight.detach(), weights, rounding, "row_major")
        bias = None if linear.bias is None else linear.bias.detach().clone()
        layer = cls(
            payload, scales, bias, activations=activations, rounding=rounding, dtype=linear.weight.dtype, **options
        )
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {self.in_features}]")
        payload, scales = ops.quantize(x, self.activations, self.rounding, self.layout)
        operands = payload, scales, self.packed, self.packed_scales, self.bias
        out = ops.gemm(*operands, self.layout, self.layout, x.dtype, "auto", self.options)
        if torch.is_grad_enabled() and x.requires_grad and not payload.is_floating_point():
            return _NoGradient.apply(out, x)
        return out

    @property
    def weight(self) -> Tensor:
        """The ``[N, K]`` weight in ``dtype``, read-only, for model code that looks at it."""
        if torch.compiler.is_compiling():
            return self._dequantized()
        like = torch.empty(self.out_features, self.in_features, dtype=self.dtype, device="meta")
        return _LazyWeight(like, self.packed.device, self._dequantized)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"weights={self.weights}, activations={self.activations}"
        )

    def _dequantized(self) -> Tensor:
        return dequantize_weight(self.packed, self.packed_scales, self.layout, self.in_features, self.dtype)

    def _prepare(self, payload: Tensor, scales: Tensor) -> Weight:
        return prepare_weight(payload, scales, self.weights, **json.loads(self.options))

    def _hold(self, weight: Weight) -> None:
        self.register_buffer("packed", weight.data, persistent=False)
        self.register_buffer("packed_scales", weight.scales, persistent=False)
        self.out_features, self.in_features = weight.n, weight.k
        self.layout, self._residue = weight.layout, weight.residue
        arch, resolved = machine.device_arch(weight.data.device), settings.from_json(self.options)
        self.activations = dispatch.default_activations(arch, self.weights, resolved)
        if self.activations != self.weights and resolved.activations == "auto" and arch != "cpu":
            _log_wider_activations(arch)

    def _unpack(self) -> tuple[Tensor, Tensor]:
        n, k = self.out_features, self.in_features
        weight = Weight(self.packed, self.packed_scales, self.weights, self.layout, n, k, residue=self._residue)
        return weight.unpack()

    def _saved(self) -> tuple[Tensor, Tensor]:
        """The MX bytes. Those of a repacked weight are a copy, so they go to the host and the GPU keeps only one."""
        payload, scales = self._unpack()
        return (payload, scales) if self._residue is None else (payload.cpu(), scales.cpu())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts only the bias, and prepares the weight anew for another device."""
        target = fn(self.packed.new_empty(1, dtype=self.dtype))
        if target.device != self.packed.device:
            # Only to_empty leads away from the meta device.
            move = torch.zeros_like if self.packed.is_meta else Tensor.to
            payload, scales = (move(each, device=target.device) for each in self._unpack())
            self._hold(self._prepare(payload, scales))
        buffers, self._buffers = self._buffers, {}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers = buffers
        self.dtype = target.dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds the MX bytes, to be prepared for whichever device they arrive on."""
        payload, scales = self._unpack()
        buffers = {**self._buffers, "packed": payload.view(torch.uint8), "packed_scales": scales}
        return {**super().__getstate__(), "_buffers": buffers, "_residue": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._prepare(self.packed.view(formats.get_format(self.weights).dtype), self.packed_scales))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"], destination[f"{prefix}weight_scale"] = self._saved()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [f"{prefix}weight", f"{prefix}weight_scale"]
        absent = [key for key in keys if key not in state_dict]
        missing_keys += absent
        if len(absent) == 1:
            error_msgs.append(f"{absent[0]} is missing: an MXLinear loads its MX bytes and their scales together")
            return
        if not absent:
            try:
                self._load(keys, state_dict, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as problem:
                error_msgs.append(str(problem))
                return
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, keys: list[str], state_dict: dict[str, Any], assign: bool) -> None:
        payload, scales = state_dict[keys[0]], formats.scale_bytes_of(state_dict[keys[1]])
        format = formats.get_format(self.weights)
        checks.payload_dtype(payload, self.weights, keys[0])
        checks.shape(keys[0], payload, (self.out_features, self.in_features // format.per_byte))
        checks.quantized(payload, scales, "row_major", (keys[0], keys[1]))
        if assign:
            self._hold(self._prepare(payload, scales))
            return
        if self.packed.is_meta and not payload.is_meta:
            raise ValueError(f"{keys[0]} cannot be copied to a layer on the meta device; pass assign=True")
        weight = self._prepare(payload.to(self.packed.device, copy=True), scales.to(self.packed.device, copy=True))
        if weight.layout != self.layout:
            self._hold(weight)
            return
        # In place, as for a parameter, so that captured CUDA graphs read the new values.
        self.packed.copy_(weight.data)
        self.packed_scales.copy_(weight.scales)
        self._residue = weight.residue

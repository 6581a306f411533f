"""A linear layer with an MX, NVFP4 or FP8 weight."""

import functools
import json
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mx_kernels import ops
from mx_kernels.backends.cpu import dequantize_weight
from mx_kernels.build import machine
from mx_kernels.holder import Holder, Prepared, Tensors
from mx_kernels.ops.dense import dispatcher_is_idle, targets_for
from mx_kernels.ops.functional import quantize_weight
from mx_kernels.ops.weights import Weight, prepare_in_layout
from mx_kernels.plan import dispatch
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, fp8, nvfp4

logger = logging.getLogger("mx_kernels")

_READ_ONLY = "MXLinear.weight is read-only; load new MX bytes with load_state_dict"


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
        given = {each.name: value for each, value in zip(func._schema.arguments, args, strict=False)} | kwargs
        written = [given.get(each.name) for each in func._schema.arguments if each.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY)
        values, keywords = tree_map_only(cls, lambda weight: weight.compute(), (args, kwargs))
        result = func(*values, **keywords)
        # A view stays read-only, since a write through it would be lost.
        return tree_map_only(Tensor, lambda x: cls(x, x.device, lambda: x), result) if func.is_view else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    # What follows reads a tensor's memory without going through an operator.

    def data_ptr(self) -> int:
        raise RuntimeError("MXLinear.weight has no memory of its own; clone() gives its values")

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.compute().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __format__(self, specification: str) -> str:
        return format(self.compute(), specification)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)


class _NoGradient(torch.autograd.Function):
    """Ties an output to its input where an integer payload parts them, so that backward raises and skips nothing."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor) -> Tensor:
        ctx.size = x.shape
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ops.mx_kernels.refuse_gradient(grad, ctx.size, grad.dtype, "MXLinear")


class MXLinear(Holder):
    """Quantizes its input and multiplies it by an MX weight, in two operators that the fusion pass can rewrite.

    ``weight`` is an ``[N, K]`` float8_e4m3fn or ``[N, K / 2]`` uint8 payload and ``weight_scale`` its ``[N, K / 32]``
    E8M0 bytes; ``state_dict`` gives both back unchanged. ``activations`` defaults to the best format for the device,
    and ``rounding`` is their scale rule. ``dtype`` is that of the ``weight`` attribute: the output has the input's.

    An NVFP4 weight has ``[N, K / 16]`` e4m3 scales, and a ``global_scale`` that multiplies them: one, or one a row.
    An FP8 weight has float scales that multiply: one, one a row, or one for each ``block`` of rows and columns.
    """

    KEYS: ClassVar = {"packed": "weight", "packed_scales": "weight_scale", "global_scale": "global_scale"}
    packed: Tensor
    packed_scales: Tensor
    global_scale: Tensor
    in_features: int
    out_features: int
    activations: str

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor | float,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        rounding: str = "rceil",
        dtype: torch.dtype = torch.bfloat16,
        global_scale: Tensor | float | None = None,
        block: fp8.Block | None = None,
        **options: object,
    ) -> None:
        super().__init__()
        formats.check_choice("rounding", rounding, formats.ROUNDINGS)
        checks.float_dtype("dtype", dtype)
        self.weights = formats.format_of(weight, "weight").name
        standard: dict[str, Any] = {"packed": weight, "packed_scales": weight_scale}
        kind = getattr(weight_scale, "dtype", torch.float32)
        if block is not None or (self.weights == "mxfp8" and kind.itemsize > 1):
            self.weights, self.block = "fp8", None if block is None else fp8.check_block(block)
        if global_scale is not None or (self.weights, kind) == ("mxfp4", nvfp4.SCALE_DTYPE):
            self.weights, standard["global_scale"] = "nvfp4", nvfp4.check_global("global_scale", global_scale)
        self.rounding, self.dtype = rounding, dtype
        self.options = settings.encode(activations=activations, **options)
        self._hold(self._prepare(standard))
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
        *,
        global_scale: Tensor | float | None = None,
        **options: Any,
    ) -> Self:
        """Quantizes a layer on its own device, leaving it as it was. ``rounding`` applies to an MX weight too.

        NVFP4's ``global_scale`` follows from the weight's largest value, unless layers are to share a given one.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        checks.producer("linear.weight", linear.weight, "mxfp8", rounding, "row_major")
        overall = None
        if formats.weight_format(weights) == formats.NVFP4:
            own = nvfp4.global_scale_for([("linear.weight", linear.weight)])
            overall = own if global_scale is None else nvfp4.row_scales("global_scale", global_scale, 1)[0]
        elif global_scale is not None:
            raise ValueError(f"global_scale applies to weights='nvfp4' only, not to weights={weights!r}")
        payload, scales, *_ = quantize_weight(linear.weight.detach(), weights, rounding, overall)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        layer = cls(
            payload,
            scales,
            bias,
            activations=activations,
            rounding=rounding,
            dtype=linear.weight.dtype,
            global_scale=overall,
            **options,
        )
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x has shape {list(x.shape)}; expected [..., {self.in_features}]")
        weights, quantize, gemm = (*self._operands(), self.bias), ops.quantize, ops.gemm
        if dispatcher_is_idle(x, *weights):
            quantize, gemm = quantize.body, gemm.body
        payload, scales = quantize(
            x, self.activations, self.rounding, self.layout, targets_for(weights[1], self.layout)
        )
        out = gemm(payload, scales, *weights, self.layout, self.format, self.layout, x.dtype, "auto", self.options)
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
            f"weights={self.weights}, activations={self.activations}{f', block={self.block}' if self.block else ''}"
        )

    def _is_standard_nvfp4(self) -> bool:
        """So it is while the layer is offloaded, and its bytes arrive for each call."""
        return self.weights == "nvfp4" and self.packed.dim() == 2

    def _operands(self) -> tuple[Tensor, Tensor]:
        if self._is_standard_nvfp4():
            return nvfp4.prepared(self.packed, self.packed_scales, self.global_scale)
        if self._is_standard_fp8():
            return self.packed, self._prepare(self._unpack(), "row_major")[0]["packed_scales"]
        return self.packed, self.packed_scales

    def _dequantized(self) -> Tensor:
        return dequantize_weight(*self._operands(), self.format, self.layout, self.in_features, self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(_READ_ONLY)
        super().__setattr__(name, value)

    def _form(self) -> Tensors:
        values = torch.empty(self.out_features, self.in_features, device="meta")
        payload, scales = formats.empty_quantized(values, formats.gemm_format(self.weights), "row_major")
        overall = {"global_scale": self.global_scale.to("meta")} if self.weights == "nvfp4" else {}
        return {"packed": payload, "packed_scales": scales, **overall, **self._fp8_form()}

    def _unpack(self) -> Tensors:
        if self._is_standard_fp8():
            return {"packed": self.packed, "packed_scales": self.packed_scales}
        n, k = self.out_features, self.in_features
        weight = Weight(*self._operands(), self.format, self.layout, n, k, residue=self._residue)
        overall = [self.global_scale] if self.weights == "nvfp4" else []
        return dict(zip(self.KEYS, (*weight.unpack(), *overall), strict=False)) | self._fp8_scales()

    def _prepare(self, standard: Tensors, layout: str | None = None) -> Prepared:
        more, kept = self._prepare_fp8(standard, ["packed_scales"], layout) if self.weights == "fp8" else ({}, {})
        payload, scales, overall = standard["packed"], standard["packed_scales"], standard.get("global_scale")
        weight = prepare_in_layout(
            layout, payload, scales, self.weights, global_scale=overall, **more, **json.loads(self.options)
        )
        buffers = {"packed": weight.data, "packed_scales": weight.scales}
        if overall is not None:
            buffers["global_scale"] = overall.to(weight.data.device, torch.float32, copy=True).squeeze()
        attributes = {
            "out_features": weight.n,
            "in_features": weight.k,
            "layout": weight.layout,
            "format": weight.format,
        }
        if layout is None:
            arch, resolved = machine.device_arch(weight.data.device), settings.from_json(self.options)
            attributes["activations"] = activations = dispatch.default_activations(arch, weight.format, resolved)
            if (self.weights, activations) == ("mxfp4", "mxfp8") and resolved.activations == "auto" and arch != "cpu":
                _log_wider_activations(arch)
        return buffers, {**attributes, **kept, "_residue": weight.residue}

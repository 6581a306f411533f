"""Fails a load in which vLLM's weight loaders would cast a tensor to other values."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fusion_passes.integrations.vllm import compat
from fusion_passes.integrations.vllm.layers import fp8_scales
from mx_kernels.spec import checks, fp8
from mx_kernels.spec.formats import FP8

_E8M0 = torch.float8_e8m0fnu


def _exactly(given: Tensor, dtype: torch.dtype, what: str) -> Tensor:
    """``given`` in a dtype that holds all its values. E8M0's least value stands for zero."""
    if given.dtype == dtype or not checks.has_values(given):
        return given
    cast = given.to(dtype)
    if not given.is_floating_point() or not torch.allclose(cast.float(), given.float(), rtol=0, atol=2**-127):
        raise TypeError(f"{what} as {dtype}, which cannot hold these values of {given.dtype}")
    return cast


def _payload(layer: str, param: Tensor, given: Tensor) -> Tensor:
    if param.dtype != FP8.dtype:  # The model runs this layer in 16 bits, and takes its weight so too.
        return given
    return _exactly(given, param.dtype, f"the quantization config has {layer} quantized, with its weight stored")


def _scales(layer: str, param: Tensor, given: Tensor) -> Tensor:
    """Bytes are E8M0, whatever the parameter's dtype."""
    if given.dtype in (torch.uint8, _E8M0):
        return given
    if param.itemsize == 1:
        return _exactly(given, _E8M0, f"{layer} has powers of two for scales, stored").view(param.dtype)
    if given.dim() == 0 and param.dim() > 1 and param[0].numel() > 2:
        raise ValueError(f"{layer} takes a scale for each row or block")
    return fp8.check_scales(f"{layer}'s scale", _exactly(given, param.dtype, f"{layer} has its scales stored"))


def _checking(load: Callable[..., Any], check: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """A method stays one, since a reload binds it anew."""
    function, start = (load.__func__, 1) if isinstance(load, MethodType) else (load, 0)

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        if "loaded_weight" in kwargs:
            param = kwargs["param"] if "param" in kwargs else args[start]
            return function(*args, **kwargs | {"loaded_weight": check(param, kwargs["loaded_weight"])})
        return function(*args[: start + 1], check(*args[start : start + 2]), *args[start + 2 :], **kwargs)

    return MethodType(checking, load.__self__) if isinstance(load, MethodType) else checking


class ExactLoads:
    """Mixin for our methods. vLLM's loaders cast whatever they are given, such as e5m2, bytes or 16-bit weights."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        if layer.mx_format == "nvfp4" or compat.is_online(self):
            return
        for name, param in layer.named_parameters(recurse=False):
            is_scale = name.endswith(("weight_scale", fp8_scales.OF_BLOCKS))
            if (is_scale or param.dtype == FP8.dtype) and hasattr(param, "weight_loader"):
                check = functools.partial(_scales if is_scale else _payload, compat.name_of(layer))
                param.weight_loader = _checking(param.weight_loader, check)

"""Random weights of a trained model's size, in a checkpoint's formats.

vLLM's own dummy weights can give NaN, or send every token to the same experts, and either flatters a time.
"""

import re
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import mx_kernels as mx
from fusion_passes import schemes
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import BLOCK, NVFP4

DEVIATION = 0.02
_FP8 = torch.float8_e4m3fn
_FP8_DEVIATION = 100
"""The largest of a block is then near 448, as a quantizer leaves it."""
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", ".q_scale", ".k_scale", ".v_scale", ".prob_scale")


def _fill_mx(payload: Tensor, scales: Tensor) -> None:
    k = scales.shape[-1] * BLOCK
    format = "mxfp8" if payload.shape[-1] == k else "mxfp4"
    for targets in zip(payload, scales, strict=True) if scales.dim() == 3 else [(payload, scales)]:
        values = DEVIATION * torch.randn(len(targets[1]), k, dtype=torch.bfloat16, device=scales.device)
        for target, quantized in zip(targets, mx.quantize(values, format), strict=True):
            target.view(torch.uint8).copy_(quantized.view(torch.uint8))


def _fill_nvfp4(payload: Tensor, scales: Tensor) -> Tensor:
    """Returns the global scale. Quantizing by the reference is slow, so a few rows repeat."""
    rows = scales.shape[:-1]
    values = DEVIATION * torch.randn(min(rows.numel(), 1021), scales.shape[-1] * NVFP4.block, device=scales.device)
    *quantized, overall = nvfp4.quantize(values)
    picked = (torch.arange(rows.numel(), device=scales.device) % len(values)).view(rows)
    for target, few in zip((payload, scales), quantized, strict=True):
        target.view(torch.uint8).copy_(few.view(torch.uint8)[picked])
    return overall


def _fill_fp8(payload: Tensor, scales: Tensor, powers_of_two: bool) -> None:
    """Float scales differ, and are powers of two, for which there are faster kernels, only if the config says so."""
    for matrix in payload if payload.dim() == 3 else [payload]:
        matrix.copy_((_FP8_DEVIATION * torch.randn(matrix.shape, device=payload.device)).clamp_(-448, 448))
    scale = torch.tensor(DEVIATION / _FP8_DEVIATION)
    if scales.itemsize == 1:
        scales.view(torch.uint8).fill_(int(scale.to(torch.float8_e8m0fnu).view(torch.uint8)))
    elif powers_of_two:
        scales.fill_(scale.to(torch.float8_e8m0fnu).float())
    else:
        scales.uniform_(0.8 * scale.item(), 1.2 * scale.item())


def _fill_quantized(stem: str, scales: Tensor, tensors: dict[str, Tensor], powers_of_two: bool) -> None:
    """Other formats, such as INT4, keep vLLM's dummy values: the plugin leaves them to vLLM on both sides."""
    if (payload := tensors.get(stem, tensors.get(f"{stem}_packed"))) is None or payload.itemsize != 1:
        return
    by_row = scales.itemsize == 1 and scales.shape[:-1] == payload.shape[:-1]
    if by_row and scales.dtype == nvfp4.SCALE_DTYPE:
        overall = _fill_nvfp4(payload, scales)
        # compressed-tensors stores a divisor, and ModelOpt a multiplier.
        for name, value in ((f"{stem}_global_scale", 1 / overall), (f"{stem}_scale_2", overall)):
            if name in tensors:
                tensors[name].fill_(value)
    elif by_row and scales.shape[-1] * BLOCK == payload.shape[-1] * (1 if payload.dtype == _FP8 else 2):
        _fill_mx(payload, scales)
    elif payload.dtype == _FP8:
        _fill_fp8(payload, scales, powers_of_two)


def randomize(model: torch.nn.Module, skip: Collection[torch.nn.Module] = (), powers_of_two: bool = False) -> None:
    """Embeddings outweigh the layers' outputs, or every token would soon look alike to a router."""
    torch.manual_seed(0)
    skipped = {id(each) for layer in skip for each in layer.parameters(recurse=False)}
    tensors = {name: x.data for name, x in model.named_parameters() if not x.is_meta and id(x) not in skipped}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.*weight)_scale(_inv)?", name):
            _fill_quantized(found[1], tensor, tensors, powers_of_two)
        elif name.endswith(_ACTIVATION_SCALES):
            tensor.fill_(1)
        elif tensor.is_floating_point() and tensor.itemsize > 1 and name.endswith(("weight", "bias", "sinks")):
            tensor.normal_(*((1, 0.1) if "norm" in name else (0, 2) if "embed" in name else (0, DEVIATION)))


def use_random_weights(fill: Callable[[torch.nn.Module], None] | None = None) -> None:
    """Makes vLLM's dummy loader draw these weights in this process, or call ``fill`` on the model."""
    from vllm.model_executor.model_loader import dummy_loader

    load_dummy, draw_dummy = dummy_loader.DummyModelLoader.load_weights, dummy_loader.initialize_single_dummy_weight

    def draw(tensor: Tensor, **options: Any) -> None:
        draw_dummy(tensor, **options)
        if tensor.dim() > 1 and tensor.dtype in (torch.bfloat16, torch.float16):
            tensor.data.normal_(0, DEVIATION)

    def load(loader: Any, model: torch.nn.Module, config: Any) -> None:
        # A layer that is quantized as it loads has its kernel's layout by the time that the loader returns.
        online = [layer for layer in model.modules() if any(x.is_meta for x in layer.parameters(recurse=False))]
        with mock.patch.object(dummy_loader, "initialize_single_dummy_weight", draw):
            load_dummy(loader, model, config)
        if fill:
            return fill(model)
        declared = schemes.read(config.hf_config.to_dict()).schemes
        return randomize(model, online, any(each.powers_of_two for each in declared))

    dummy_loader.DummyModelLoader.load_weights = load

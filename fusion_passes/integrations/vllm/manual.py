"""Fuses the activation in models that vLLM does not compile, through the table that vLLM 0.35 has for that."""

import dataclasses
import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import activation as layers
from vllm.model_executor.layers.quantization.utils import quant_utils

from fusion_passes.integrations.vllm import hooks, linear, summary
from fusion_passes.integrations.vllm.graph_pass import VllmFusionPass
from mx_kernels import ops

TABLE_MODULE = "vllm.model_executor.layers.fusion.fused_act_quant"


def _silu_and_mul(x: Tensor, layer: Any) -> Any:
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

    gate, up = x.chunk(2, -1)
    format, layout = layer.mx_producer
    flat = [each.reshape(-1, each.shape[-1]) for each in (gate, up)] if layer.mx_flatten else (gate, up)
    payload, scales = ops.act_mul_and_quant(*flat, format, "rceil", layout)
    return QuantizedActivation(payload, scales, x.dtype, gate.shape, layer._input_quant_key)


@functools.cache
def _register() -> Any:
    """Adds the rows, and returns the key of our own layouts. Models that write MX activations themselves look for
    vLLM's key, so ours differs from it.
    """
    theirs = quant_utils.kMxfp8Dynamic
    ours = dataclasses.replace(theirs, scale2=quant_utils.kDynamicTokenScale)
    table, conditions = (hooks.find(f"{TABLE_MODULE}:_FUSED_ACT_QUANT{suffix}") for suffix in ("", "_SUPPORT"))
    for key in ((layers.SiluAndMul, each) for each in (theirs, ours)):
        if key not in table:
            table[key], conditions[key] = _silu_and_mul, lambda act, x, layer: hasattr(layer, "mx_producer")
    return ours


def _mark(layer: Any, kernel: Any) -> bool:
    """Tells the table what a layer's kernel reads, if it takes a quantized input."""
    own_key = _register()
    if linear.is_ours(kernel):
        layer._input_quant_key, layer.mx_producer = own_key, (kernel.activations, layer.mx_layout)
    elif kernel.input_quant_key() == quant_utils.kMxfp8Dynamic:
        if not getattr(kernel, "supports_quantized_input", bool)(layer):
            return False
        layout = "swizzle_128x4" if type(kernel).__name__.startswith("FlashInfer") else "row_major"
        layer._input_quant_key, layer.mx_producer = kernel.input_quant_key(), ("mxfp8", layout)
    else:
        return False
    layer.mx_flatten = not linear.is_ours(kernel)
    return True


def offer(model: nn.Module, fusion: VllmFusionPass) -> bool:
    """Returns whether any layer can take it. Not every model consults the table, so the first run gives the count."""
    if "act" in fusion.options.disable or importlib.util.find_spec(TABLE_MODULE) is None:
        return False
    candidates = [pair for name, pair in linear.mx_layers(model).items() if name.endswith(".down_proj")]
    marked = [layer for layer, kernel in candidates if _mark(layer, kernel)]
    fused: list[bool] = []

    def count(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        handles.pop(layer).remove()
        fused.append(not isinstance(inputs[0], torch.Tensor))
        if layer is marked[-1] and any(fused):
            skipped = len(candidates) - sum(fused)
            line = f"fused {sum(fused)} activation and 0 norm sites, skipped {skipped}"
            summary.announce(fusion, f"{line}; through vLLM's manual fusion table, since {fusion.obstacle}")
        elif layer is marked[-1]:
            summary.nothing_fused(fusion)

    handles = {layer: layer.register_forward_pre_hook(count) for layer in marked}
    return bool(marked)

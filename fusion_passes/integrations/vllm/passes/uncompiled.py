"""Fuses the activation of MLPs that lie outside any compiled graph, through vLLM's manual fusion table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers import activation as layers
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils import quant_utils

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import linear
from fusion_passes.schemes import GATES
from mx_kernels import ops
from mx_kernels.ops.dense import targets_for

_GATES = {(getattr(layers, gate.layer[0]), gate.layer[1]): gate for gate in GATES.values() if gate.layer}
"""By the class of vLLM's activation layer, and its ``approximate``."""


def gating_of(act: nn.Module) -> tuple[Any, ...] | None:
    """A layer's arguments of ``act_mul_and_quant``, if it is an activation that has any."""
    gate = _GATES.get((type(act), getattr(act, "approximate", None)))
    limit, alpha, beta = (getattr(act, name, None) for name in ("swiglu_limit", "alpha", "beta"))
    return gate.given(limit=limit, alpha=alpha, beta=beta)[:4] if gate else None


@dataclasses.dataclass(frozen=True)
class _Producer:
    """Computes the activation ``act`` in the form that one layer's kernel reads."""

    act: nn.Module
    layer: Any
    arguments: tuple[Any, ...]
    flatten: bool
    key: Any

    def __call__(self, x: Tensor) -> Any:
        gate, up = x.chunk(2, -1)
        flat = [each.reshape(-1, each.shape[-1]) for each in (gate, up)] if self.flatten else (gate, up)
        targets = targets_for(self.layer.weight_scale, self.arguments[2])  # Offloading swaps the layer's tensors.
        quantized = ops.act_mul_and_quant(*flat, *self.arguments, targets)
        return QuantizedActivation(*quantized, x.dtype, gate.shape, self.key)


def _is_marked(act: nn.Module, x: Tensor, layer: Any) -> bool:
    return hasattr(layer, "mx_producer") and layer.mx_producer.act is act


@functools.cache
def _register() -> Any:
    """Adds the rows, and returns the key of our own layouts. Models that write MX activations themselves look for
    vLLM's key, so ours differs from it.
    """
    theirs = quant_utils.kMxfp8Dynamic
    ours = dataclasses.replace(theirs, scale2=quant_utils.kDynamicTokenScale)
    table, conditions = compat.manual_table()
    for key in ((act, each) for act, _ in _GATES for each in (theirs, ours)):
        if key not in table:
            table[key], conditions[key] = lambda x, layer: layer.mx_producer(x), _is_marked
    return ours


def _mark(mlp: nn.Module, layer: Any, kernel: Any) -> bool:
    """Tells the table what a layer's kernel reads, if it takes a quantized input in a layout that we know."""
    own_key, is_ours = _register(), isinstance(kernel, linear.Kernel)
    act, gating = next(((each, found) for each in mlp.modules() if (found := gating_of(each))), (None, ()))
    if act is None or compat.reads_16_bit_input(layer) or (is_ours and kernel.padding):
        return False
    if is_ours:
        key, format, layout = own_key, kernel.activations, layer.mx_layout
    else:
        key, format, layout = kernel.input_quant_key(), "mxfp8", compat.INPUT_LAYOUTS.get(type(kernel).__name__)
        takes_it = getattr(kernel, "supports_quantized_input", bool)(layer)
        if layout is None or key != quant_utils.kMxfp8Dynamic or not takes_it:
            return False
    layer.mx_producer = _Producer(act, layer, (format, "rceil", layout, *gating), not is_ours, key)
    compat.mark_input(layer, key)
    if is_ours and compat.feeds_down_directly(mlp):
        act.forward = layer.mx_producer
    return True


def is_offered(model: nn.Module) -> bool:
    return any(hasattr(layer, "mx_producer") for layer in model.modules())


def offer(model: nn.Module, load: state.Load, report: Callable[[nn.Module, int, int], None]) -> None:
    """Not every model consults the table, so ``report`` gets the counts of fused and skipped sites on the first run."""
    if "act" in load.options.disable or load.config.lora_config:
        return
    within = compat.shared_experts(model) if compat.is_traced(load.config, model) else [model]
    reached = {module for each in within for module in each.modules()}
    candidates = [
        (model.get_submodule(name.removesuffix(".down_proj")), layer, kernel)
        for name, (layer, kernel) in linear.mx_layers(model).items()
        if name.endswith(".down_proj") and layer in reached
    ]
    marked = [layer for mlp, layer, kernel in candidates if _mark(mlp, layer, kernel)]
    fused: list[bool] = []

    def count(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        handles.pop(layer).remove()
        fused.append(not isinstance(inputs[0], Tensor))
        if layer is marked[-1]:
            report(model, sum(fused), len(candidates) - sum(fused))

    handles = {layer: layer.register_forward_pre_hook(count) for layer in marked}

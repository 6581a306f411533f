"""NVFP4 checkpoints on Hopper: takes over their linear layers, and reads the scales of those and of experts.

vLLM's selector admits no outside kernel for some NVFP4 layers, and its methods keep one global scale of the several
in a fused projection. So a layer is taken over once it is built, and its tensors are read as they were loaded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels.linear import NvFp4LinearKernel
from vllm.model_executor.layers.linear import LinearBase

from fusion_passes.integrations.vllm import choice, compat, hooks, linear
from fusion_passes.integrations.vllm.graph_pass import installed
from fusion_passes.schemes import Refusal
from mx_kernels.spec import checks, nvfp4
from mx_kernels.spec.formats import NVFP4

MULTIPLIER, DIVISOR = "weight_scale_2", "weight_global_scale"
"""The global scale of ModelOpt, and that of compressed-tensors."""
_ROLES = {
    "weight": "payload",
    "weight_packed": "payload",
    "weight_scale": "scales",
    MULTIPLIER: "global",
    DIVISOR: "global",
}


def scales(layer: Any, matrix: str, is_dummy: bool) -> tuple[Tensor, Tensor]:
    """A matrix's block scales, and global scales that multiply. ``matrix`` begins the names of its parameters."""
    kind = MULTIPLIER if hasattr(layer, matrix + MULTIPLIER) else DIVISOR
    payload, blocks, overall = (getattr(layer, matrix + each).data for each in ("weight", "weight_scale", kind))
    if is_dummy:  # vLLM fills these with both signs.
        blocks = (blocks.view(torch.uint8) & 0x7F).clamp(max=0x7E).view(nvfp4.SCALE_DTYPE)
        overall = overall.abs().nan_to_num(1).clamp(*nvfp4.GLOBAL_RANGE)
    name = f"{getattr(layer, 'layer_name', None) or layer.prefix}.{matrix}"
    if overall.isnan().any():
        raise ValueError(f"{name}{kind}{overall.isnan().nonzero()[0].tolist()} is missing from the checkpoint, or NaN")
    nvfp4.check(payload, blocks, (f"{name}weight", f"{name}weight_scale"))
    overall = nvfp4.check_global(name + kind, overall)
    return blocks, overall if kind == MULTIPLIER else overall.reciprocal()


class MxFusionNvfp4LinearKernel(linear.Kernel, NvFp4LinearKernel):
    format = "nvfp4"

    def as_loaded(self, layer: Any) -> dict[str, Any]:
        if hasattr(layer, "weight_packed"):
            layer.register_parameter("weight", layer.weight_packed)
        blocks, overall = scales(layer, "", self.engine.has_dummy_weights and not hasattr(layer, "mx_layout"))
        return {"payload": layer.weight.data, "scales": blocks, "global_scale": overall, "widths": layer.logical_widths}


def _refusal(engine: choice.Engine, layer: Any, source: Any) -> Refusal | None:
    if not isinstance(layer, LinearBase):
        return Refusal("it is an output head", is_fallback=False)
    if (name := type(source).__name__) not in compat.NVFP4_SOURCES:
        return Refusal(f"{name} is not a source of NVFP4 weights that we read", is_fallback=False)
    k = layer.input_size_per_partition
    return engine.dense_refusal(layer, NVFP4.name, compat.is_weight_only(source), (k,))


def _our_layers(model: nn.Module) -> list[nn.Module]:
    """Linear layers and layers of experts."""
    found = ((layer, compat.kernel_of(layer)) for layer in model.modules())
    return [
        layer
        for layer, kernel in found
        if isinstance(kernel, MxFusionNvfp4LinearKernel) or getattr(kernel, "mx_format", None) == NVFP4.name
    ]


def _create_model(original: Callable[..., nn.Module], vllm_config: Any, *args: Any, **kwargs: Any) -> nn.Module:
    model = original(vllm_config, *args, **kwargs)
    if installed(vllm_config) is None:
        return model
    engine = choice.engine_of(vllm_config)
    for name, (layer, theirs) in linear.mx_layers(model).items():
        if not isinstance(theirs, NvFp4LinearKernel):
            continue
        if refusal := _refusal(engine, layer, source := compat.source_of(layer)):
            engine.accept(refusal, name)
            layer.mx_refusal = refusal
            continue
        with set_current_vllm_config(vllm_config):
            source.kernel = MxFusionNvfp4LinearKernel(theirs.config)
        source.process_weights_after_loading = source.kernel.process_weights_after_loading
    for layer in _our_layers(model):
        for name, parameter in layer.named_parameters(recurse=False):
            if name.endswith((MULTIPLIER, DIVISOR)):
                parameter.data.fill_(torch.nan)  # vLLM does not notice a scale that the checkpoint lacks.
    return model


def _checked(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """vLLM would cast block scales of another dtype, and for another shape cut them or fail with no name."""
    matrices: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors:
        stem, _, last = name.rpartition(".")
        if role := _ROLES.get(last):
            (seen := matrices[stem])[role] = name, tensor.dtype, torch.empty(tensor.shape, device="meta")
            if seen.keys() >= {"payload", "scales"} and seen["payload"][1] == NVFP4.dtype:
                (scales_name, dtype, blocks), (*rows, width) = seen["scales"], seen["payload"][2].shape
                if dtype == nvfp4.SCALE_DTYPE:
                    checks.shape(scales_name, blocks, (*rows, width * NVFP4.per_byte // NVFP4.block))
                elif "global" in seen:
                    raise TypeError(f"{scales_name} has dtype {dtype}; NVFP4's block scales are {nvfp4.SCALE_DTYPE}")
        yield name, tensor


def _read_checkpoint(original: Callable[..., Any], loader: Any, model_config: Any, model: nn.Module) -> Any:
    tensors = original(loader, model_config, model)
    return _checked(tensors) if _our_layers(model) else tensors


def register() -> None:
    hooks.wrap(compat.CREATE_MODEL, _create_model)
    hooks.wrap(compat.READ_CHECKPOINT, _read_checkpoint)

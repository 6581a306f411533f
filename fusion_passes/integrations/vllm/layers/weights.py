"""Keeps prepared weights where the checkpoint's were, so that vLLM can offload and reload them, but not export them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs

from fusion_passes.integrations.vllm import compat, state
from mx_kernels.backends import settle
from mx_kernels.spec.formats import round_up

_PAGE_BYTES, _LARGE_BYTES, _SHARED_BYTES = 2 << 20, 10 << 20, 512 << 20


def prepared_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers and layers of experts that run on our kernels."""
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "mx_layout")}


def store(parameter: nn.Parameter, prepared: Tensor) -> None:
    """Keeps the ``Parameter``, and so its names. Its old storage is freed, unless a direct reload will fill it again.

    Then the address is kept too, since captured graphs read it. It changes only if the first weights do not fit.
    """
    prepared = prepared.contiguous()
    storage, start = parameter.untyped_storage(), parameter.storage_offset() * parameter.element_size()
    if compat.is_reloaded_in_place(parameter) and start + prepared.nbytes <= storage.nbytes():
        view = prepared.new_empty(0).set_(storage, start // prepared.element_size(), prepared.shape, prepared.stride())
        prepared = view.copy_(prepared)
    elif prepared.untyped_storage().data_ptr() != storage.data_ptr():
        vars(parameter).pop(compat.OFFLOADED, None)
    parameter.data = prepared
    settle(prepared.device)


def _share_memory(parameters: list[nn.Parameter]) -> None:
    sizes = [round_up(each.nbytes, 512) for each in parameters]
    memory = torch.empty(sum(sizes), dtype=torch.uint8, device=parameters[0].device)
    for parameter, part in zip(parameters, memory.split(sizes), strict=True):
        parameter.data = part[: parameter.nbytes].view(parameter.dtype).view(parameter.shape).copy_(parameter)
    settle(memory.device)
    torch.cuda.empty_cache()


def close_gaps(model: nn.Module, load: state.Load) -> None:
    """Moves dense weights into a few shared allocations, since PyTorch rounds each large one up to 2 MiB.

    Scales make a prepared weight slightly more than a round size, so that would waste up to 2% of a model. Sleep mode's
    allocator frees nothing during a load, so there the copies would double the weights.
    """
    if compat.offloads(load.config) or load.config.model_config.enable_cumem_allocator:
        return
    found = (layer.weight for layer in prepared_layers(model).values() if hasattr(layer, "weight"))
    group: list[nn.Parameter] = []
    for weight in dict.fromkeys(found):
        if weight.nbytes > _LARGE_BYTES and weight.nbytes % _PAGE_BYTES and not compat.is_reloaded_in_place(weight):
            group.append(weight)
        if sum(each.nbytes for each in group) >= _SHARED_BYTES:
            _share_memory(group)
            group = []
    if group:
        _share_memory(group)


def direct_reload_enabled(original: Callable[[], bool]) -> bool:
    """Where we prepare weights, only if the user has asked for direct reloads or for a transfer of weights.

    Other engines reload layer by layer, which needs no room for the checkpoint's bytes.
    """
    load = state.current_load()
    if load and envs.VLLM_RELOAD_MODE == "auto" and load.config.weight_transfer_config is None:
        return not (load.state.prepares_weights or load.options.quantize) and original()
    return original()


def refuse_export(what: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    models = (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
    if any(map(prepared_layers, models)):
        raise RuntimeError(
            f"mx-fusion has rearranged this model's weights, so {what} of it could not be loaded again. "
            "Serve the original checkpoint, or save from an engine without +act_mul_and_quant in custom_ops."
        )
    return original(*args, **kwargs)

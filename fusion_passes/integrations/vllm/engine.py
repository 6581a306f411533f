"""Switches the plugin on for a configuration, and follows its model through loading."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import CompilationMode

from fusion_passes.backend import SLOT
from fusion_passes.integrations import vllm as plugin
from fusion_passes.integrations.vllm import compat, hooks
from mx_kernels.ops import router

logger = logging.getLogger("fusion_passes")


def _log_through_vllm() -> None:
    theirs = logging.getLogger("vllm")
    for ours in (logger, logging.getLogger("mx_kernels")):
        if theirs.handlers and not ours.handlers:
            ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(ours.level or theirs.level)


@functools.cache
def _activate() -> None:
    """Runs once in each process. Operators are registered here, since a warm start never calls the pass."""
    _log_through_vllm()
    if ".".join(hooks.version().split(".")[:2]) not in hooks.TESTED_VERSIONS:
        tested = " and ".join(hooks.TESTED_VERSIONS)
        logger.warning("mx-fusion is tested with vLLM %s, and this is %s", tested, hooks.version())
    for name in compat.REQUIRED:
        hooks.find(name)

    from fusion_passes.integrations.vllm import linear, nvfp4, summary

    hooks.wrap(plugin.WORKER_HOOK, plugin.start_worker)
    hooks.wrap(compat.LOAD_MODEL, _load_model)
    hooks.wrap(compat.COMPILE_PIECE, summary.count_piece)
    hooks.wrap(compat.WATCH_COMPILATION, summary.watch_compilation)
    for what, saver in compat.SAVERS.items():
        hooks.wrap(saver, functools.partial(_save_model, what))
    linear.register()
    nvfp4.register()


def switch_on(config: Any) -> None:
    """Puts the pass in the configuration, which carries its settings to every worker and into the cache key."""
    _activate()

    from fusion_passes.integrations.vllm import rotary
    from fusion_passes.integrations.vllm.graph_pass import VllmFusionPass, installed

    rotary.register(config)
    compilation = config.compilation_config
    compilation.enabled_custom_ops[plugin.OPERATION] = 1
    if config.model_config and config.model_config.is_moe:
        # If Inductor pads a router's GEMM, vLLM's top-k kernel reads the strided logits as contiguous ones.
        compilation.inductor_compile_config.setdefault("shape_padding", False)
    if installed(config) is None:
        earlier = compilation.inductor_compile_config.get(SLOT)
        is_our_name = hooks.name_of(getattr(earlier, "callable", None)) == plugin.PASS_NAME
        compilation.inductor_compile_config[SLOT] = VllmFusionPass(
            earlier=None if is_our_name else earlier,
            piecewise=compilation.mode == CompilationMode.VLLM_COMPILE,
            choose_backends=compat.linear_backend(config, "mxfp8") == "auto" and not envs.VLLM_BATCH_INVARIANT,
            batch_invariant=envs.VLLM_BATCH_INVARIANT or None,
        )


def _is_traced(config: Any, model: nn.Module) -> bool:
    whole = config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE
    return whole or not all(getattr(module, "do_not_compile", True) for module in model.modules())


def _why_not_compiled(config: Any, model: nn.Module) -> str | None:
    compilation = config.compilation_config
    if compilation.mode != CompilationMode.VLLM_COMPILE:
        cause = "--enforce-eager" if config.model_config.enforce_eager else f"mode {compilation.mode.name}"
        return f"vLLM's compilation is off ({cause})"
    if compilation.backend != "inductor":
        return f"the compilation backend is {compilation.backend!r}, not Inductor"
    return None if _is_traced(config, model) else f"vLLM does not compile {type(model).__name__}"


def _load_model(
    original: Callable[..., nn.Module], loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> Any:
    from fusion_passes.integrations.vllm import choice, linear, manual, prefetch, rotary, summary
    from fusion_passes.integrations.vllm.graph_pass import installed

    if (fusion := installed(vllm_config)) is None:
        return original(loader, vllm_config, model_config, *args, **kwargs)
    linear.register_for(model_config)
    prefetch.register()
    if model_config.is_moe:
        from fusion_passes.integrations.vllm import moe

        moe.register()
    model = original(loader, vllm_config, model_config, *args, **kwargs)
    if model_config.is_moe:
        moe.agree(model, torch.device(vllm_config.device_config.device))
    is_draft = bool(fusion.layouts)
    if fusion.options.quantize and not is_draft:
        from fusion_passes.integrations.vllm import remaining

        remaining.quantize(model, fusion.options.quantize, vllm_config, fusion.options.strict)
    fusion.layouts.append(linear.layouts(model))
    rotary.offer(model, vllm_config)
    fusion.joins_rotary = rotary.is_offered(vllm_config)
    if is_draft:
        return model
    if model_config.is_moe:
        moe.report(model, fusion)
        fusion.joins_routers = bool(moe.our_layers(model)) and router.is_wanted(fusion.options)
    fusion.obstacle = linear.report(model, choice.engine_of(vllm_config))
    if not linear.mx_layers(model):
        summary.nothing_fused(fusion)
        return model
    if reason := _why_not_compiled(vllm_config, model):
        fusion.obstacle = fusion.obstacle or reason
    if _is_traced(vllm_config, model):
        within, because = compat.shared_experts(model), "shared experts run outside the graph"
    else:
        within, because = [model], str(fusion.obstacle)
    if not manual.offer(model, fusion, vllm_config, within, because) and reason:
        summary.nothing_fused(fusion)
    return model


def _save_model(what: str, original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """vLLM would load the saved tensors into parameters of the checkpoint's shapes, and prepare them again."""
    if any(hasattr(layer, "mx_layout") for layer in model.modules()):
        raise RuntimeError(
            f"mx-fusion has rearranged this model's weights, so {what} of it could not be loaded again. "
            "Serve the original checkpoint, or save from an engine without +act_mul_and_quant in custom_ops."
        )
    original(model, *args, **kwargs)

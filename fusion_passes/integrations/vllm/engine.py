"""Switches the plugin on for a configuration, and takes each model through the steps that follow its loading."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import CompilationMode

from fusion_passes.backend import SLOT
from fusion_passes.integrations.vllm import compat, passes, prebuild, state, summary
from fusion_passes.integrations.vllm.layers import loaded, moe_method, quantize_at_load, weights
from fusion_passes.integrations.vllm.passes import rope, uncompiled
from fusion_passes.integrations.vllm.passes.graph_pass import VllmFusionPass

logger = logging.getLogger("fusion_passes")


def _log_through_vllm() -> None:
    """A process may build a configuration before it sets up vLLM's logging, so each load does this again."""
    theirs = logging.getLogger("vllm")
    for ours in (logger, logging.getLogger("mx_kernels")):
        if theirs.handlers and not ours.handlers:
            ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(ours.level or theirs.level)


@functools.cache
def _check_version() -> None:
    if not compat.is_supported(version := compat.version()):
        logger.warning("mx-fusion supports vLLM %s, and this is %s", " and ".join(compat.VERSIONS), version)


def switch_on(config: Any, graph_setting: str | None) -> None:
    """Puts the pass in the configuration, which carries its settings to every worker and into the cache key."""
    _log_through_vllm()
    _check_version()
    rope.add_cut(config)
    compilation = config.compilation_config
    if config.model_config and config.model_config.is_moe:
        # If Inductor pads a router's GEMM, vLLM's top-k kernel reads the strided logits as contiguous ones.
        pads = compilation.inductor_compile_config.setdefault("shape_padding", False)
        if pads and (experts := config.model_config.get_num_experts()) % 8:
            raise ValueError(
                f"shape_padding may pad the logits of a router for {experts} experts, which vLLM then misreads; "
                "remove it from inductor_compile_config"
            )
    if state.of(config) is None:
        compilation.inductor_compile_config[SLOT] = ours = VllmFusionPass(
            earlier=compilation.inductor_compile_config.get(SLOT),
            piecewise=compilation.mode == CompilationMode.VLLM_COMPILE,
            choose_backends=compat.linear_backend(config, "mxfp8") == "auto" and not envs.VLLM_BATCH_INVARIANT,
            batch_invariant=envs.VLLM_BATCH_INVARIANT or None,
        )
        ours.state.graph_setting = graph_setting


def create_model(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    model = original(*args, **kwargs)
    if load := state.current_load():
        loaded.watch(model, load)
        prebuild.begin(model, load)
    return model


def load_model(
    original: Callable[..., nn.Module], loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any
) -> nn.Module:
    _log_through_vllm()
    is_draft = compat.is_draft(vllm_config, model_config) or bool(getattr(state.of(vllm_config), "models", None))
    load = state.Load(vllm_config, model_config, loader.load_config.load_format, is_draft)
    with state.loading(load):
        model = original(loader, vllm_config, model_config, *args, **kwargs)
    moe_method.agree_on_layouts(model, load.device)
    quantized = {} if is_draft else quantize_at_load.quantize(model, load)
    weights.close_gaps(model, load)
    uncompiled.offer(model, load, functools.partial(summary.count_uncompiled, load))
    layouts = {name: (each.mx_kernel_format, each.mx_layout) for name, each in weights.prepared_layers(model).items()}
    load.state.models.append(state.Model(layouts, passes.offer(model, load)))
    summary.report(model, load, quantized)
    return model

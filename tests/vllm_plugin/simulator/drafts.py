"""Loads a draft model after its target, as vLLM's speculative decoding does."""

from dataclasses import replace

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from fusion_passes.integrations.vllm import compat
from tests.vllm_plugin import cases, draft_cases
from tests.vllm_plugin.simulator import engine, moe


def load(target, draft, folder, x=None):
    """The result, whose log is that of the draft's load, and the kernels of the draft's projections.

    With no ``draft``, it is the target's MTP layer. The result's output is that of the draft's MLP for ``x``.
    """
    if draft:
        cases.write(draft, folder / "draft")
    flags = {"enforce_eager": True} | draft_cases.speculation("eagle3" if draft else "mtp", folder / "draft")
    with moe.watching(), engine.loaded(replace(target, engine=flags), folder) as (_, config, result):
        result.log.clear()
        with set_current_vllm_config(config):
            model = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        layers = dict(model.named_modules())
        if x is not None:
            with torch.inference_mode():
                result.outputs[len(x)] = next(each for name, each in layers.items() if name.endswith(".mlp"))(x)
    projections = (layer for name, layer in layers.items() if name.endswith("_proj") and hasattr(layer, "quant_method"))
    return result, {type(compat.kernel_of(layer)).__name__ for layer in projections}

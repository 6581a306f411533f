"""Loads a draft model after its target, as vLLM's speculative decoding does."""

from dataclasses import replace

from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from fusion_passes.integrations.vllm import compat
from tests.vllm_plugin import cases
from tests.vllm_plugin.simulator import engine, moe


def load(target, draft, folder):
    """The result, whose log is that of the draft's load, and the kernels of the draft's projections."""
    cases.write(draft, folder / "draft")
    drafts = {"method": "eagle3", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    case = replace(target, engine={"enforce_eager": True, "speculative_config": drafts})
    with moe.watching(), engine.loaded(case, folder) as (_, config, result), set_current_vllm_config(config):
        result.log.clear()
        model = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
    layers = (layer for name, layer in model.named_modules() if name.endswith("_proj"))
    return result, {type(compat.kernel_of(layer)).__name__ for layer in layers}

"""Loads a draft model after its target, as vLLM's speculative decoding does."""

from dataclasses import replace

import torch
from vllm.compilation.backends import set_model_tag
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from fusion_passes.integrations.vllm import compat
from tests.vllm_plugin import cases, draft_cases
from tests.vllm_plugin.simulator import engine, moe, rotation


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


def run_compiled(method, folder, m=33):
    """The result, how many layers took the rotary kernel, and the draft's hidden states, compiled and eager."""
    cases.write(draft_cases.Eagle3(), folder / "draft")
    flags, calls = draft_cases.speculation(method, folder / "draft"), []
    case = draft_cases.Target(has_mtp=method == "mtp", custom_ops=(cases.TOGGLE,), engine=flags)
    states = torch.randn(engine.LARGEST, cases.HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()

    def propose(m, **context):
        with set_forward_context(None, config, num_tokens=m, **context), torch.inference_mode():
            hidden = draft(input_ids=cases.tokens(m), positions=torch.arange(m), hidden_states=states[:m].clone())
        return (hidden[0] if isinstance(hidden, tuple) else hidden).float()

    with rotation.standing_in(calls), engine.loaded(case, folder) as (model, config, result):
        with set_current_vllm_config(config), set_model_tag("eagle_head"):
            draft = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
        engine.forward(model, config, engine.LARGEST), propose(engine.LARGEST)
        return result, calls.count("fused"), propose(m), propose(m, skip_compiled=True)

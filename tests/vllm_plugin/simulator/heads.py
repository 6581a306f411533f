"""Runs a model's output head, which the other cases leave out."""

import torch

from tests.vllm_plugin.simulator import engine, moe, reloads


def logits(case, x, folder, then=None, directly=False):
    """Also gives the embedding. ``then`` is a case whose weights are reloaded first."""
    with moe.watching(), engine.loaded(case, folder) as (model, config, result):
        if then:
            reloads._reload(model, config, then.checkpoint()[1], directly)
        with torch.inference_mode():
            return result, model.compute_logits(x), model.get_parameter(_embedding(model)).data.clone()


def _embedding(model):
    return next(name for name, _ in model.named_parameters() if "embed" in name)

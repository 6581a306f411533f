"""Runs a model's output head, which the other cases leave out."""

from unittest import mock

import torch
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM

from tests.vllm_plugin.simulator import engine, moe, reloads


def logits(case, x, folder, then=None, directly=False):
    """Also gives the embedding. ``then`` is a case whose weights are reloaded first."""
    with moe.watching(), engine.loaded(case, folder) as (model, config, result):
        if then:
            reloads._reload(model, config, then.checkpoint()[1], directly)
        with torch.inference_mode():
            return result, model.compute_logits(x), model.get_parameter(_embedding(model)).data.clone()


def _by_name(self, x):
    return torch.addmm(x.new_zeros(1), x, self.lm_head.weight.t(), beta=0.0)


def _by_alias(self, x):
    head = self.lm_head
    return x @ head.weight.T


def _in_another_method(self, x, tokens):
    return x @ self.lm_head.weight[tokens].T


def logits_of_a_model_that_reads_the_weight(case, x, folder, how):
    methods = {
        "by name": ("compute_logits", _by_name),
        "by an alias": ("compute_logits", _by_alias),
        "in another method": ("some_logits", _in_another_method),
    }
    with mock.patch.object(GptOssForCausalLM, *methods[how], create=True):
        return logits(case, x, folder)[:2]


def _embedding(model):
    return next(name for name, _ in model.named_parameters() if "embed" in name)

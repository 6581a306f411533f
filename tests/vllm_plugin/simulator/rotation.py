"""Runs a compiled model whose attention has FlashAttention's cache, with a CPU body for the rotary kernel."""

import contextlib
from unittest import mock

import torch
from vllm.model_executor.layers.attention import Attention

from fusion_passes.integrations.vllm import compat
from tests.runtime import rotary_cases
from tests.vllm_plugin.simulator import engine, kernels, moe

PAGES, PAGE, TOKENS = 4, 16, 33


@contextlib.contextmanager
def standing_in(calls):
    """``calls`` receives the name of whatever writes a cache."""
    from fusion_passes.integrations.vllm import rotary

    def fused(*arguments):
        calls.append("fused")
        rotary_cases.reference(*arguments)

    def write(impl, layer, key, value, cache, slots):
        calls.append("write")
        rotary_cases.write(key, value, cache, slots)

    with (
        mock.patch.object(compat, "is_flash_attention", lambda attention: True),
        mock.patch.object(kernels.CausalAttention, "do_kv_cache_update", write, create=True),
        mock.patch.object(rotary, "Rotary", lambda *tensors: fused),
    ):
        yield


def run(case, folder):
    """The result, the writers, and the hidden states and caches of the compiled model and then of the eager one."""
    calls, found = [], []
    with moe.watching(), standing_in(calls), engine.loaded(case, folder) as (model, config, result):
        layers = [each for each in model.modules() if isinstance(each, Attention)]
        engine.forward(model, config, engine.LARGEST)
        calls.clear()
        slots = dict.fromkeys((each.layer_name for each in layers), torch.arange(TOKENS - 1).flip(0) * 2)
        for is_eager in (False, True):
            for each in layers:
                each.kv_cache = torch.zeros(PAGES, each.num_kv_heads, PAGE, 2 * each.head_size, dtype=torch.bfloat16)
            hidden, _ = engine.forward(model, config, TOKENS, slot_mapping=slots, skip_compiled=is_eager)
            found.append((hidden, *(each.kv_cache.float() for each in layers)))
    return result, calls[: len(layers)], *found

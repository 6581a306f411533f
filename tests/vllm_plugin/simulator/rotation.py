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
    from fusion_passes.integrations.vllm.passes import rope

    def fused(*arguments):
        calls.append("fused")
        rotary_cases.reference(*arguments)

    def write(impl, layer, key, value, cache, slots):
        calls.append("write")
        if cache.dtype == torch.uint8:
            key, value = rotary_cases.e4m3(key, layer._k_scale), rotary_cases.e4m3(value, layer._v_scale)
        rotary_cases.write(key, value, cache, slots)

    with (
        mock.patch.object(compat, "is_flash_attention", lambda attention: True),
        mock.patch.object(kernels.CausalAttention, "do_kv_cache_update", write, create=True),
        mock.patch.object(kernels.CausalAttention, "supports_quant_query_input", True),
        mock.patch.object(rope, "Rotary", lambda *tensors: fused),
    ):
        yield


def _spelt_out(heads, cos, sin, sign=1):
    x, half = heads[None].transpose(1, 2), heads.shape[-1] // 2
    turned = torch.cat((-x[..., half:], x[..., :half]) if sign > 0 else (x[..., half:], -x[..., :half]), dim=-1)
    return (x * cos.unsqueeze(1) + turned * sin.unsqueeze(1)).transpose(1, 2).reshape(heads.shape)


def _normed(query, key, gains, change):
    norm, eps = torch.ops.vllm_ir.rms_norm, 1e-5 if "epsilon" in change else 1e-6
    if "all heads" in change:
        return (
            norm(each.flatten(1), gain, 1e-6, None).view(each.shape)
            for each, gain in zip((query, key), gains, strict=True)
        )
    if "only queries" not in change:
        key = norm(key, gains[1] + 1 if "computed gain" in change else gains[1], eps, None)
    return norm(query, gains[0], 1e-6, 32 if "variance" in change else None), key


def fused_calls(change):
    """Each call that the rewrite makes in one layer's graph, as the number of norms that it takes on.

    ``change`` names what is unusual about the layer.
    """
    from vllm.utils.torch_utils import _encode_layer_name

    from fusion_passes.integrations.vllm.passes import rope_patterns

    size, name, counts = 96 if change == "odd head size" else 64, _encode_layer_name("layer"), []

    def layer(x, cos, sin, table, positions, scale, *gains):
        qkv = x if change == "the caller's tensor" else x + 1
        query, key, value = (qkv.repeat(1, 1, 2)[..., ::2] if change == "strided" else qkv).split([4, 2, 2], 1)
        value = key if change == "keys are values" else value
        if "norms" in change:
            query, key = _normed(query, key, gains, change)
        if "table" in change:
            order = positions + 1 if change == "table, computed positions" else positions
            query, key = torch.ops.vllm_ir.rotary_embedding(order, query, key, size, table, "pairs" not in change)
        else:
            query = _spelt_out(query, cos, sin, -1 if change == "turned the other way" else 1)
            key = _spelt_out(key, *((sin, cos) if change == "keys have other angles" else (cos, sin)))
        output, rotated = x.new_empty(query.shape), query
        if "fp8" in change:
            limit = 240.0 if change == "fp8, another limit" else 448.0
            scaled = query.to(torch.float32) * scale.to(torch.float32).reciprocal()
            query = scaled.clamp(-limit, limit).to(torch.float8_e4m3fn)
        written = torch.ops.vllm.unified_kv_cache_update(key, value, name)
        torch.ops.vllm.unified_attention_with_output(query, key, value, output, name, kv_cache_dummy_dep=written)
        return output, {
            "qkv is read later": qkv,
            "table, norms, qkv is read later": qkv,
            "keys are read later": key,
            "fp8, queries are read later": rotated,
        }.get(change)

    def backend(module, inputs):
        made = rope_patterns.rewrite(module.graph, fused := torch.ops.mx_fusion.rotate_and_cache)
        counts.extend(2 * ("eps" in each.kwargs) for each in module.graph.nodes if each.target is fused)
        assert made == len(counts)
        module.graph.lint()
        return lambda *given: [None] * len(module.graph.output_node().args[0])

    angles = torch.ones(2, 1, 1 if change == "one angle for all" else 5, size, dtype=torch.bfloat16)
    table = torch.ones(9, size // 2 if change == "table, part of a head" else size)
    scale = torch.ones(4, 1) if change == "fp8, a scale for each head" else torch.ones(())
    gains = [torch.ones(size * (heads if "all heads" in change else 1), dtype=torch.bfloat16) for heads in (4, 2)]
    torch._dynamo.reset()
    run = torch.compile(layer, backend=backend, fullgraph=True, dynamic=False)
    run(torch.ones(5, 8, size, dtype=torch.bfloat16), *map(torch.clone, angles), table, torch.arange(5), scale, *gains)
    return counts


def _cached(layer):
    return (layer.kv_cache.view(torch.float8_e4m3fn) if compat.has_fp8_cache(layer) else layer.kv_cache).float()


def run(case, folder):
    """The result, the writers, and the hidden states and caches of the compiled model and then of the eager one."""
    calls, found = [], []
    with moe.watching(), standing_in(calls), engine.loaded(case, folder) as (model, config, result):
        layers = [each for each in model.modules() if isinstance(each, Attention)]
        for each in filter(compat.has_fp8_cache, layers):
            for scale, size in zip((each._q_scale, each._k_scale, each._v_scale), (0.03, 0.011, 0.007), strict=True):
                scale.fill_(size)
        engine.forward(model, config, engine.LARGEST)
        calls.clear()
        slots = dict.fromkeys((each.layer_name for each in layers), torch.arange(TOKENS - 1).flip(0) * 2)
        for is_eager in (False, True):
            for each in layers:
                dtype = torch.uint8 if compat.has_fp8_cache(each) else torch.bfloat16
                each.kv_cache = torch.zeros(PAGES, each.num_kv_heads, PAGE, 2 * each.head_size, dtype=dtype)
            hidden, _ = engine.forward(model, config, TOKENS, slot_mapping=slots, skip_compiled=is_eager)
            found.append((hidden, *map(_cached, layers)))
    return result, calls[: len(layers)], *found

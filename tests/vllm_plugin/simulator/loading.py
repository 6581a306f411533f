"""Loads a folder with stock vLLM, short of the repacking that needs a GPU."""

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import base_loader, get_model
from vllm.platforms import current_platform

import mx_kernels as mx
from mx_kernels.spec import nvfp4


def _latent_attention(layer, *args, **kwargs):
    """Holds what the layer is given, with no kernel: none has a stand-in."""
    torch.nn.Module.__init__(layer)
    vars(layer).update(impl=mock.Mock(), layer_name=kwargs.get("prefix"), kv_cache_dtype="auto")
    layer.kv_b_proj = kwargs["kv_b_proj"]
    layer.use_shardq = layer.use_pcp = False


@contextlib.contextmanager
def _loaded(folder, draft=False):
    """Memory that no tensor was loaded into holds NaN, or the largest integer."""
    speculation = {"method": "mtp", "num_speculative_tokens": 1} if draft else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1"))
        stack.enter_context(mock.patch.object(base_loader, "process_weights_after_loading"))
        stack.enter_context(mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock))
        stack.enter_context(mock.patch.object(type(current_platform), "current_device", lambda _: "cpu", create=True))
        stack.enter_context(mock.patch.object(mla_attention.MLAAttention, "__init__", _latent_attention))
        stack.callback(torch.set_default_dtype, torch.float32)
        stack.callback(torch.use_deterministic_algorithms, False)
        arguments = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            max_model_len=64,
            enforce_eager=True,
            speculative_config=speculation,
        )
        stack.enter_context(set_current_vllm_config(config := arguments.create_engine_config()))
        torch.use_deterministic_algorithms(True)
        _ROPE_DICT.clear()
        own = config.speculative_config.draft_model_config if draft else None
        yield get_model(vllm_config=config, model_config=own), config


def mx_bytes(folder):
    """The parameters that hold payloads or scales, as arrays."""
    with _loaded(folder) as (model, _):
        return {name: x.data.view(torch.uint8).numpy() for name, x in model.named_parameters() if x.itemsize == 1}


def cache_scales(folder):
    """Each layer's scale for its keys, and that for its values."""
    with _loaded(folder) as (model, _):
        return [x.item() for name, x in model.named_parameters() if name.endswith((".k_scale", ".v_scale"))]


def _fp8_values(layer, stem, elements, scales):
    """A scale for each block of 128 x 128, for each row, or for each projection."""
    if scales.dim() < elements.dim():
        parts = getattr(layer, "logical_widths", None) or elements.shape[1] // (1 + (stem == "w13_weight"))
        by_row = scales.view(*elements.shape[:-2], -1).repeat_interleave(torch.tensor(parts), -1)
        return elements * by_row[..., None]
    rows = 1 if scales.shape[-2] == elements.shape[-2] else 128
    return elements * scales.repeat_interleave(rows, -2).repeat_interleave(elements.shape[-1] // scales.shape[-1], -1)


def _values(layer, stem):
    """What a matrix's bytes stand for, by the format's definition."""
    payload = getattr(layer, f"{stem}_packed" if hasattr(layer, f"{stem}_packed") else stem).data
    scales, divisors = getattr(layer, f"{stem}_scale").data, getattr(layer, f"{stem}_global_scale", None)
    if scales.itemsize > 1:
        return _fp8_values(layer, stem, payload.float(), scales.float())
    if divisors is None:
        return mx.dequantize(payload, scales, "mxfp4" if payload.dtype == torch.uint8 else "mxfp8", dtype=torch.float32)
    divisors = divisors.data.view(*payload.shape[:-2], -1).amax(-1, keepdim=True)  # vLLM keeps one for a layer.
    return nvfp4.dequantize(payload, scales, 1 / divisors)


def _weights(model):
    found = {name: each.data for name, each in model.named_parameters(remove_duplicate=False) if each.itemsize > 1}
    for name, layer in model.named_modules(remove_duplicate=False):
        for stem in ("weight", "w13_weight", "w2_weight"):
            if f"{stem}_scale" in layer._parameters:
                found[f"{name}.{stem}"] = _values(layer, stem)
    return found


def _agree(found, expected):
    """To bfloat16's rounding, which NVFP4's values need."""
    if found is None or found.shape != expected.shape:
        return False
    return torch.allclose(found.float(), expected.float(), rtol=2.0**-7, atol=0, equal_nan=True)


def differences(folders, plain, draft=False):
    """How many layers vLLM holds quantized for each folder, and the parameters that differ from those of ``plain``."""
    with _loaded(plain, draft) as (model, _):
        expected, counts, wrong = _weights(model), [], []
    for folder in folders:
        with _loaded(folder, draft) as (model, _):
            found = _weights(model)
        counts.append(sum(name.endswith("weight_scale") for name in dict(model.named_parameters())))
        wrong += (name for name, each in expected.items() if not _agree(found.get(name), each))
    return counts, wrong


def _multiply(weight, layer, x, bias=None):
    return F.linear(x, weight.to(x.dtype), bias)


def logits(folder, tokens):
    """Those of a dense model, with a plain product of the values that vLLM loaded in place of each kernel."""
    with _loaded(folder) as (model, config), torch.inference_mode():
        weights = _weights(model)
        for name, layer in model.named_modules():
            if isinstance(layer, LinearBase) or name.endswith("lm_head"):
                layer.quant_method.apply = functools.partial(_multiply, weights[f"{name}.weight"])
        with set_forward_context(None, config, num_tokens=len(tokens)):
            hidden = model(input_ids=torch.tensor(tokens), positions=torch.arange(len(tokens)))
        return model.compute_logits(hidden).float().numpy()

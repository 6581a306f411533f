"""Joins a layer's rotary embedding to the write of its KV cache, so that one kernel lies between qkv and attention.

vLLM cuts its graph between the two, so the rewrite is made on Dynamo's graph, before the cut.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import LayerNameType, direct_register_custom_op

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import weights
from fusion_passes.integrations.vllm.passes import rope_patterns
from fusion_passes.schemes import Refusal
from mx_kernels.backends.triton.rotary import HEAD_SIZES, Fp8, Norms, Rotary

logger = logging.getLogger("fusion_passes")

OPERATOR = "mx_fusion::rotate_and_cache"
_library = torch.library.Library("mx_fusion", "FRAGMENT")
_context, _name = map(compat.find, (compat.ATTENTION_CONTEXT, compat.LAYER_NAME))


def _rotate_and_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    name: LayerNameType,
    quantized: Tensor | None = None,
    query_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """With an FP8 cache, attention reads its queries from ``quantized``. With gains, heads are normed first."""
    _, layer, cache, slots = _context(_name(name))
    fp8 = None if quantized is None or query_scale is None else Fp8(quantized, query_scale, *compat.cache_scales(layer))
    norms = None if query_gain is None or key_gain is None else Norms(query_gain, key_gain, eps)
    layer.mx_rotary(query, key, value, cos, sin, positions, cache, slots, fp8, norms)


direct_register_custom_op(
    "rotate_and_cache", _rotate_and_cache, ["query", "key", "quantized"], lambda *_: None, _library
)


def _attention_layers(config: Any) -> list[Any]:
    return [each for each in config.compilation_config.static_forward_context.values() if isinstance(each, Attention)]


class _OnDemand:
    """Whether a layer was fused, and its angles' dtype, are known only at a call: a warm start rewrites nothing."""

    def __init__(self, announce: Callable[[], None], is_fp8: bool) -> None:
        self.announce, self.is_fp8 = announce, is_fp8
        self.kernel: Rotary | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, cos: Tensor, *rest: Any) -> None:
        if self.kernel is None:
            if self.is_fp8 != (rest[-2] is not None):
                raise RuntimeError("queries and KV cache differ in dtype; set MX_FUSION_DISABLE=rotary")
            self.kernel = Rotary(query, key, cos, self.is_fp8, rest[-1] is not None)
            self.announce()
        self.kernel(query, key, value, cos, *rest)


def _is_cut(config: Any) -> bool:
    return OPERATOR in (config.compilation_config.splitting_ops or ())


def _is_offered(config: Any) -> bool:
    """A graph is given its layers' names only as it runs, so each layer in any graph must take the kernel."""
    return all(
        hasattr(each, "mx_rotary") or getattr(each, "mx_is_in_no_graph", False) for each in _attention_layers(config)
    )


def concerns(model: nn.Module, load: state.Load) -> bool:
    """Models with weights of ours, and their draft models."""
    return bool(weights.prepared_layers(model)) or load.state.is_on("rotary")


def offer(model: nn.Module, load: state.Load) -> Refusal | None:
    """Gives ``mx_rotary`` to each attention layer, if all can use it."""
    layers = [each for each in model.modules() if isinstance(each, Attention)]
    is_traced = compat.is_traced(load.config, model)
    if load.arch != "sm_90":
        return Refusal(f"the GPU is {load.arch}, not sm_90", False)
    if not layers:
        return Refusal("the model has its own kind of attention", False)
    for layer in layers:
        layer.mx_is_in_no_graph = not is_traced
    refusal = compat.why_not_compiled(load.config, model)
    if not refusal and not _is_cut(load.config):
        refusal = Refusal("the graph is not cut at the cache's write", False, "keep vLLM's usual splitting_ops")
    if refusal := refusal or next(filter(None, map(compat.why_not_plain_cache, layers)), None):
        return refusal
    announce = functools.cache(lambda: logger.info("mx-fusion: one kernel rotates and writes the KV cache"))
    for layer in layers:
        layer.mx_rotary = _OnDemand(announce, compat.has_fp8_cache(layer))
    return None


def compile_model(original: Callable[..., Any], backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    config, graph = backend.vllm_config, module.graph
    if (engine := state.of(config)) and engine.is_on("rotary") and (calls := len(rope_patterns.attention_calls(graph))):
        is_offered = _is_offered(config)
        if fused := is_offered and rope_patterns.rewrite(graph, torch.ops.mx_fusion.rotate_and_cache):
            module.recompile()
        if fused < calls:
            sizes = ", ".join(map(str, HEAD_SIZES))
            reason = f"it takes only heads of {sizes} elements that are rotated whole, in halves"
            reason = reason if is_offered else "the draft model or its target has attention that it cannot serve"
            logger.info("mx-fusion: off: the rotary fusion in %d of %d layers, since %s", calls - fused, calls, reason)
    return original(backend, module, *args, **kwargs)


def add_cut(config: Any) -> None:
    """Has vLLM cut its graph at our operator, where it would at the write. Inside Inductor's graph it would copy."""
    compilation = config.compilation_config
    cuts = compilation.splitting_ops or []
    if compat.WRITE_CACHE.replace(".", "::") in cuts and not compilation.use_inductor_graph_partition:
        cuts.extend({OPERATOR} - {*cuts})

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

from fusion_passes.integrations.vllm import choice, compat, hooks, rotations
from mx_kernels.backends.triton.rotary import Rotary

logger = logging.getLogger("fusion_passes")

OPERATOR = "mx_fusion::rotate_and_cache"
_library = torch.library.Library("mx_fusion", "FRAGMENT")
_context, _name = map(hooks.find, (compat.ATTENTION_CONTEXT, compat.LAYER_NAME))


def _rotate_and_cache(
    query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, name: LayerNameType
) -> None:
    _, layer, cache, slots = _context(_name(name))
    layer.mx_rotary(query, key, value, cos, sin, positions, cache, slots)


direct_register_custom_op("rotate_and_cache", _rotate_and_cache, ["query", "key"], lambda *_: None, _library)


def _attention_layers(config: Any) -> list[Any]:
    return [each for each in config.compilation_config.static_forward_context.values() if isinstance(each, Attention)]


class _OnDemand:
    """Whether a layer was fused, and its angles' dtype, are known only at a call: a warm start rewrites nothing."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.announce = announce
        self.kernel: Rotary | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, cos: Tensor, *rest: Any) -> None:
        if self.kernel is None:
            self.kernel = Rotary(query, key, cos)
            self.announce()
        self.kernel(query, key, value, cos, *rest)


def offer(model: nn.Module, config: Any) -> None:
    """Gives ``mx_rotary`` to the layers that could use it, in a model with weights of ours and in its draft model."""
    engine, layers = choice.engine_of(config), _attention_layers(config)
    is_ours = any(hasattr(each, "mx_layout") for each in model.modules())
    is_wanted = engine.arch == "sm_90" and "rotary" not in engine.options.disable
    if not is_wanted or not (is_ours or any(hasattr(each, "mx_rotary") for each in layers)):
        return
    announce = functools.cache(lambda: logger.info("mx-fusion: one kernel rotates and writes the KV cache"))
    for layer in filter(compat.has_plain_cache, layers):
        layer.mx_rotary = _OnDemand(announce)


def is_offered(config: Any) -> bool:
    """A graph is given its layers' names only as it runs, so every layer must be able to take the kernel."""
    return all(hasattr(each, "mx_rotary") for each in _attention_layers(config))


def _compile(original: Callable[..., Any], backend: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    config = backend.vllm_config
    is_cut = OPERATOR in (config.compilation_config.splitting_ops or ())
    if is_cut and is_offered(config) and rotations.rewrite(module.graph, torch.ops.mx_fusion.rotate_and_cache):
        module.recompile()
    return original(backend, module, *args, **kwargs)


def register(config: Any) -> None:
    """Has vLLM cut its graph at our operator, where it would at the write. Inside Inductor's graph it would copy."""
    compilation = config.compilation_config
    cuts = compilation.splitting_ops or []
    if compat.WRITE_CACHE.replace(".", "::") in cuts and not compilation.use_inductor_graph_partition:
        cuts.extend({OPERATOR} - {*cuts})
        hooks.wrap(compat.COMPILE_MODEL, _compile)

"""``MX_FUSION_QUANTIZE``: puts in MXFP8 the attention projections and the head that a checkpoint leaves in 16 bits."""

import dis
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import linear, loaded, weights
from mx_kernels.ops import dense

PROJECTIONS = ("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj")
"""Those of plain attention. Latent attention reads some of its weights directly."""


class MxFusionQuantizeMethod(QuantizeMethodBase):
    """Takes over a layer that has been loaded in 16 bits. A reload delivers 16 bits again."""

    def __init__(self, load: state.Load) -> None:
        self.kernel = linear.MxFusionMxfp8LinearKernel(None, load)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("this method takes over a layer that has its weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded.check(layer)
        payload, scales = dense.quantize(layer.weight.data, "mxfp8", "even", "row_major")
        weight = self.kernel.prepare(layer, payload, scales)
        weights.store(layer.weight, weight.data)
        if hasattr(layer, "weight_scale"):  # a direct reload, under graphs that read this address
            layer.weight_scale.data.copy_(weight.scales)
        else:
            layer.weight_scale = nn.Parameter(weight.scales, requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernel.apply_weights(layer, x, bias)


def _layers(model: nn.Module, kind: str) -> Iterator[tuple[str, Any]]:
    """Each with the name by which its parent knows it."""
    for parent in model.modules():
        has_attention = any(isinstance(each, Attention) for each in parent.children())
        for name, each in parent.named_children():
            is_projection = has_attention and name in PROJECTIONS and isinstance(each, LinearBase)
            if isinstance(each, ParallelLMHead) if kind == "head" else is_projection:
                yield name, each


def _weights_read_in(code: CodeType) -> set[str]:
    """Each ``name`` for which some code reads ``name.weight``."""
    pairs = itertools.pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    owners = [first.argval for first, then in pairs if (then.opname, then.argval) == ("LOAD_ATTR", "weight")]
    inner = (_weights_read_in(each) for each in code.co_consts if isinstance(each, CodeType))
    # Since Python 3.13, one instruction may load two variables.
    return {each[-1] if isinstance(each, tuple) else each for each in owners}.union(*inner)


def _readers(model: nn.Module) -> dict[str, str]:
    """The layers whose weights the model's own methods read as it runs, each with one such method."""
    classes = {base for each in model.modules() for base in type(each).__mro__} - {LogitsProcessor}
    methods = (
        (f"{each.__name__}.{name}", inspect.unwrap(method))
        for each in sorted(classes, key=str)
        for name, method in vars(each).items()
        if inspect.isfunction(method) and name not in ("__init__", "load_weights", "tie_weights")
    )
    return {layer: name for name, method in methods for layer in _weights_read_in(method.__code__)}


def _head_is_only_applied(model: Any, head: Any) -> bool:
    """Computes logits while the head has no weight, to see that the model reaches it through its method alone."""
    x = head.weight.new_zeros(1, head.weight.shape[1])
    method = mock.Mock(**{"apply.return_value": x.new_zeros(1, len(head.weight))})
    with mock.patch.object(head, "quant_method", method), mock.patch.dict(head._parameters), torch.inference_mode():
        del head._parameters["weight"]
        try:
            model.compute_logits(x)
        except (AttributeError, RuntimeError, TypeError):  # It wants the weight, or an input that we cannot make.
            return False
    return method.apply.called


def _why_not(load: state.Load, layer: Any, is_tied: bool, reader: str | None) -> str | None:
    if refusal := schemes.quantize_refusal(layer.weight.shape[1], is_tied):
        return refusal.reason
    if reader:
        return f"{reader} reads the weight itself"
    if not isinstance(layer, ParallelLMHead):
        return None
    if load.model_config.head_dtype != layer.weight.dtype:
        return f"head_dtype is {load.model_config.head_dtype}"
    if load.config.speculative_config and load.config.speculative_config.method not in compat.DRAFTS_WITH_NO_MODEL:
        return "a draft model may share the weight"
    return None


def candidates(model: nn.Module, load: state.Load) -> Iterator[tuple[str, Any, str | None]]:
    """Each 16-bit layer of a kind that was asked for, with that kind and any reason against it. It reads no weight."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    readers = functools.cache(lambda: _readers(model))
    for kind in load.options.quantize:
        for name, layer in _layers(model, kind):
            if type(layer.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
                yield kind, layer, _why_not(load, layer, uses[id(layer.weight)] > 1, readers().get(name))


def quantize(model: nn.Module, load: state.Load) -> Counter[tuple[str, str | None]]:
    """Counts the layers by their kind and by why they stay in 16 bits, which is None for those that it quantizes."""
    outcomes = Counter[tuple[str, str | None]]()
    for kind, layer, reason in candidates(model, load):
        if reason is None and kind == "head" and not _head_is_only_applied(model, layer):
            reason = f"{type(model).__name__} reads the weight itself"
        outcomes[kind, reason] += 1
        if reason is None:
            with compat.find(compat.ON_DEVICE)(layer, load.device):
                layer.mx_format, layer.quant_method = "mxfp8", MxFusionQuantizeMethod(load)
                layer.quant_method.process_weights_after_loading(layer)
    for kind in load.options.quantize:
        # Under pipeline parallelism, only the last rank has a head.
        if not any(_layers(model, kind)) and (
            kind != "head" or load.config.parallel_config.pipeline_parallel_size == 1
        ):
            outcomes[kind, f"{type(model).__name__} has no such layer that it can take"] = 1
    return outcomes

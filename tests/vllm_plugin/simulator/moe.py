"""Runs a mixture-of-experts case, with a CPU body for vLLM's router."""

import contextlib
import os
from unittest import mock

from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from fusion_passes.integrations.vllm import experts
from mx_kernels.ops import moe as ops
from mx_kernels.spec import experts as reference
from tests import vendors
from tests.vllm_plugin import cases, moe_cases
from tests.vllm_plugin.simulator import engine


def _topk_softmax(weights, ids, token_expert_indices, logits, renormalize=False, *rest, **more):
    shares, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(shares / shares.sum(-1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


def run(case, folder):
    """The result's ``weight_bytes`` are those of the experts, and its calls include ``fused_experts``."""
    layers, create, fused_experts = [], RoutedExperts.__init__, reference.fused_experts

    def watch(layer, *args, **kwargs):
        create(layer, *args, **kwargs)
        layers.append(layer)
        if not isinstance(layer.quant_method, experts._Method):  # vLLM's repacking needs a GPU.
            layer.quant_method.process_weights_after_loading = lambda layer: None

    def record(x, *rest):
        vendors.calls.append(("fused_experts", len(x)))
        return fused_experts(x, *rest)

    described, layer_of = set(), ops.layer_of

    def describe(*arguments):
        described.add(layer := layer_of(*arguments))
        return layer

    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (cases, "write", moe_cases.write),
            (_custom_ops, "topk_softmax", _topk_softmax),
            (RoutedExperts, "__init__", watch),
            (reference, "fused_experts", record),
            (ops, "layer_of", describe),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(mock.patch.dict(os.environ, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1"))
        result = engine.run(case, folder)
    result.weight_bytes = sum(each.untyped_storage().nbytes() for layer in layers for each in layer.parameters())
    result.expert_layers = described
    return result

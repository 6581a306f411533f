"""Runs a mixture-of-experts case, with CPU bodies for vLLM's routers."""

import contextlib
import functools
import os
from unittest import mock

from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models import qwen3_moe

from mx_kernels.ops import moe as ops
from mx_kernels.spec import experts as reference
from tests import vendors
from tests.vllm_plugin.results import Routed
from tests.vllm_plugin.simulator import engine


def _topk_softmax(weights, ids, token_expert_indices, logits, renormalize=False, *rest, **more):
    shares, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(shares / shares.sum(-1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


def is_ours(layer):
    return getattr(getattr(layer.quant_method, "experts_cls", None), "__name__", None) == "MxFusionExperts"


@contextlib.contextmanager
def watching():
    """Gives the expert layers that are built, their calls, and what ``fused_experts`` would build kernels for."""
    layers, routed, described = [], [], set()
    create, forward = RoutedExperts.__init__, RoutedExperts.forward_modular
    fused_experts, layer_of = reference.fused_experts, ops.layer_of

    @functools.wraps(create)
    def watch(layer, *args, **kwargs):
        create(layer, *args, **kwargs)
        layers.append(layer)
        if not is_ours(layer):  # vLLM's repacking needs a GPU.
            layer.quant_method.process_weights_after_loading = lambda layer: None

    def route(layer, x, topk_weights, topk_ids, **shared):
        output = forward(layer, x, topk_weights, topk_ids, **shared)
        routed.append(Routed(layers.index(layer), *(each.clone() for each in (x, topk_ids, topk_weights, output))))
        return output

    def record(x, *rest):
        vendors.calls.append(("fused_experts", len(x)))
        return fused_experts(x, *rest)

    def note(x, *arguments, **more):
        layer = layer_of(x, *arguments, **more)
        described.update([layer] if len(x) else [])  # The log's line comes from a call with no tokens.
        return layer

    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (_custom_ops, "topk_softmax", _topk_softmax),
            (RoutedExperts, "__init__", watch),
            (RoutedExperts, "forward_modular", route),
            (reference, "fused_experts", record),
            (ops, "layer_of", note),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(mock.patch.dict(os.environ, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1"))
        yield layers, routed, described


def describe(result, layers, described):
    """The result's ``weight_bytes`` become those of the experts."""
    result.weight_bytes = sum(each.untyped_storage().nbytes() for layer in layers for each in layer.parameters())
    result.methods = {type(layer.quant_method).__name__ for layer in layers}
    result.expert_layers, result.expert_layouts = described, [layer.mx_layout for layer in layers if is_ours(layer)]


def run(case, folder):
    """The result's calls include ``fused_experts``."""
    with watching() as (layers, routed, described):
        result = engine.run(case, folder)
    describe(result, layers, described)
    result.routed = routed
    return result


def count_choices(case, folder):
    """The result, and how often experts were chosen by us."""
    with mock.patch.object(reference, "choose", wraps=reference.choose) as choose:
        return run(case, folder), choose.call_count


class _ReadsItsRouter(qwen3_moe.Qwen3MoeSparseMoeBlock):
    def forward(self, hidden_states):
        return self.experts(hidden_states=hidden_states, router_logits=self.experts.gate(hidden_states)[0])


def run_in_another_block(case, folder):
    """Qwen3, with a block that looks for its router in the runner."""
    with mock.patch.object(qwen3_moe, "Qwen3MoeSparseMoeBlock", _ReadsItsRouter):
        return run(case, folder)

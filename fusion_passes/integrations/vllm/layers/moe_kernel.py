"""``fused_experts`` as one of vLLM's modular experts, which stand between its steps that exchange tokens."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from fusion_passes import schemes
from mx_kernels.ops.experts import Experts
from mx_kernels.ops.moe import BoundExperts
from mx_kernels.spec.experts import Adapters, Gating

PARAMETERS = {
    "w13_weight": "gate_up",
    "w13_weight_scale": "gate_up_scales",
    "w2_weight": "down",
    "w2_weight_scale": "down_scales",
    "w13_bias": "gate_up_bias",
    "w2_bias": "down_bias",
}
"""vLLM's names for a layer's tensors, and ours."""
_LORA_ORDER = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
"""The results of ``apply_w13_lora``, as ``apply_w2_lora`` names them."""


def is_interleaved(layer: Any) -> bool:
    """Whether the rows of gate and up alternate, as gpt-oss's do."""
    gate = schemes.GATES.get(layer.moe_config.activation.value)
    return gate is not None and gate.interleaved


def gate_of(layer: Any) -> Gating:
    moe = layer.moe_config
    up = moe.activation_situ_linear_beta
    situ = moe.activation_situ_beta, up if up and up > 0 else None
    clamp = {"limit": layer.swiglu_limit, "alpha": layer.swiglu_alpha, "beta": layer.swiglu_beta}
    return schemes.GATES[layer.activation.value].given(situ=situ, **clamp)


class MxFusionExperts(LoRAExpertsMixin, FusedMoEExpertsModular):
    """Takes 16-bit tokens with global ids, and returns each token's weighted sum over this rank's experts."""

    def __init__(self, layer: Any, quant_config: Any, prepared: Experts, is_offloaded: bool) -> None:
        super().__init__(layer.moe_config, quant_config)
        self.layer, self.gating, self.gated = layer, gate_of(layer), prepared.gated
        self.format, self.form = prepared.format, (prepared.hidden, prepared.intermediate, prepared.options)
        self.is_offloaded = is_offloaded
        self.bound: dict[bool, BoundExperts] = {}
        shapes = {"w1": (prepared.width, prepared.hidden), "w2": (prepared.hidden, prepared.intermediate)}
        self.shapes = {name: torch.empty(len(prepared.down), *each, device="meta") for name, each in shapes.items()}
        """vLLM chooses its LoRA kernels' tiles by the shapes of plain weights."""

    def experts(self) -> Experts:
        held = self.layer._parameters
        tensors = held["w13_weight"], held["w13_weight_scale"], held["w2_weight"], held["w2_weight_scale"], None
        biases = held.get("w13_bias"), held.get("w2_bias")
        return Experts(*tensors, self.format, self.layer.mx_layout, *self.form, *biases, self.gated)

    def run(
        self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, on_input: bool
    ) -> None:
        """A reload keeps the layer's parameters, so they are bound once. Offloading swaps them at each call."""
        if (bound := self.bound.get(on_input)) is None:
            bound = BoundExperts(self.experts(), on_input, self.gating)
            if not self.is_offloaded:
                self.bound[on_input] = bound
        if self._lora_context is None:
            bound(out, x, ids, weights, expert_map)
        else:
            bound.adapted(out, x, ids, weights, expert_map, self._adapters(x, ids, weights, expert_map))

    def _adapters(self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Adapters:
        """vLLM's kernels know each token's adapter, and leave the rows of the other tokens as they are."""
        context, sizes = self._lora_context, {"num_tokens": len(x), "top_k_num": ids.shape[1], **self.shapes}
        added = x.new_zeros(ids.numel(), self.shapes["w1"].shape[1])
        routing = {"topk_ids": ids, "topk_weights": weights, "expert_map": expert_map}
        order = self.apply_w13_lora(context, y=added, x=x.contiguous(), **routing, **sizes)

        def add_down(inner: Tensor, factors: Tensor, parts: Tensor) -> None:
            named = dict(zip(_LORA_ORDER, order, strict=True))
            self.apply_w2_lora(context, y=parts, x=inner, topk_weights=factors, **named, **sizes)

        return Adapters(added, is_interleaved(self.layer), add_down)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if apply_router_weight_on_input:  # The step before this has applied it.
            topk_weights = topk_weights.new_ones(topk_weights.shape)
        self.run(output, hidden_states, topk_ids, topk_weights, expert_map, False)

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        return (
            len(w1),
            len(a1),
            (1 + self.gated) * self.moe_config.intermediate_size_per_partition,
            a1.shape[1],
            topk_ids.shape[1],
        )

    def workspace_shapes(
        self,
        m: int,
        n: int,
        k: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: Any,
        activation: Any,
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (m, k)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    @staticmethod
    def activation_format() -> Any:
        """Tokens in rows, where those with no expert may hold anything."""
        return FusedMoEActivationFormat.PaddedStandard

    # vLLM requires these for its own lists of kernels. This class is on none: ``choose`` decides where it runs.
    _supports_current_device = _supports_no_act_and_mul = _supports_batch_invariance = staticmethod(lambda: True)
    _supports_quant_scheme = staticmethod(lambda weight_key, activation_key: True)
    _supports_activation = staticmethod(lambda activation: activation.value in schemes.GATES)
    _supports_parallel_config = staticmethod(lambda parallel: True)

"""Runs vLLM's MX mixture-of-experts layers on ``fused_experts``.

vLLM's own quantization method still creates and loads the weights, and its router still chooses the experts. Routing
lies inside an opaque operator, so none of this needs the graph pass.
"""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none

import mx_kernels as mx
from fusion_passes.integrations.vllm import hooks, linear, summary
from fusion_passes.integrations.vllm.graph_pass import VllmFusionPass, installed
from mx_kernels.ops.experts import Experts, problem_of
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options

logger = logging.getLogger("fusion_passes")

LAYER = "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts"
FORMATS = {
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "Mxfp8OnlineMoEMethod": "mxfp8",
    "QuarkW8A8Mxfp8MoEMethod": "mxfp8",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "QuarkOCP_MX_MoEMethod": "mxfp4",
}
"""The methods that load row-major MX weights with the gate's rows first. A subclass may not, so names must match."""
_PARAMETERS = ("w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale")
_MethodBase: Any = hooks.find("vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase")


class _Method(_MethodBase):
    """Comes before one of vLLM's methods, in a subclass of it."""

    mx_format: ClassVar[str]
    mx_online: ClassVar[bool]
    mx_arch: str
    mx_options: Options
    is_monolithic = supports_pre_processed_weights = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.mx_online:  # It quantizes, and then calls _setup_kernel.
            return super().process_weights_after_loading(layer)
        for name in ("w13_weight", "w2_weight"):
            if hasattr(layer, f"{name}_packed"):
                setattr(layer, name, layer._parameters.pop(f"{name}_packed"))
        self._setup_kernel(layer, layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale)

    def _setup_kernel(self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *_: Any) -> None:
        """Replaces this rank's experts with their prepared form. The originals are freed."""
        options, format = self.mx_options, self.mx_format
        torch.cuda.empty_cache()  # as for a linear layer
        experts = mx.prepare_experts(
            w13.data, w13_scale.data, w2.data, w2_scale.data, format, **dataclasses.asdict(options)
        )
        tensors = experts.gate_up, experts.gate_up_scales, experts.down, experts.down_scales
        for name, tensor in zip(_PARAMETERS, tensors, strict=True):
            setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
        form = format, experts.layout, experts.hidden, experts.intermediate
        self.mx_form = *form, experts.options
        self.mx_buckets = dispatch.buckets(problem_of(self.mx_arch, *form, layer.params_dtype, options), options)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """Since this has no modular kernel, vLLM's runner sees to shared experts and to the sum over ranks."""
        gate_up, gate_up_scales, down, down_scales = (getattr(layer, name) for name in _PARAMETERS)
        plain = layer.activation.value == "silu"
        return mx.fused_experts(
            x,
            Experts(gate_up, gate_up_scales, down, down_scales, None, *self.mx_form),
            topk_ids,
            topk_weights,
            expert_map=layer.expert_map,
            weight_on_input=layer.apply_router_weight_on_input,
            limit=layer.swiglu_limit,
            alpha=1.0 if plain or layer.swiglu_alpha is None else layer.swiglu_alpha,
            beta=0.0 if plain or layer.swiglu_beta is None else layer.swiglu_beta,
        )


@functools.cache
def _subclass(theirs: type) -> type:
    """It keeps their name, by which vLLM's weight loader tells the methods apart."""
    name = theirs.__name__
    return type(name, (_Method, theirs), {"mx_format": FORMATS[name], "mx_online": "Online" in name})


def _is_weight_only(config: Any, method: Any) -> bool:
    name = type(method).__name__
    if name == "Mxfp4MoEMethod":
        declared = config.model_config.model_arch_config.quantization_config or {}
        return not getattr(method, "activation_key", None) and "activation_scheme" not in declared
    if name == "QuarkOCP_MX_MoEMethod":
        return method.input_dtype is None
    return linear._is_weight_only(config, FORMATS[name])


def _refusal(config: Any, method: Any) -> str | None:
    (arch, options), moe, name = linear._settings(config), method.moe, type(method).__name__
    parallel = moe.moe_parallel_config
    if name not in FORMATS or getattr(method, "weight_dtype", "mxfp4") != "mxfp4":
        return f"{name} is not a source of MXFP8 or MXFP4 experts that we read"
    reasons = {
        "MX_FUSION_DISABLE names moe": "moe" in options.disable,
        f"the GPU is {arch}, not sm_90": arch != "sm_90",
        f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
        "CuTeDSL is forced, and has no grouped GEMM": options.gemm_backend == "cutedsl",
        f"the activation is {moe.activation.value}": moe.activation.value not in ("silu", "swigluoai_uninterleave"),
        "the experts have biases": moe.has_bias,
        "LoRA is enabled": moe.is_lora_enabled,
        "expert load balancing is enabled": parallel.enable_eplb,
        "ranks exchange tokens": moe.dp_size > 1 or parallel.use_all2all_kernels,
        linear.WEIGHT_ONLY: options.activations == "auto" and _is_weight_only(config, method),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    method, config = original(*args, **kwargs), get_current_vllm_config_or_none()
    if installed(config) is None:
        return method
    if refusal := _refusal(config, method):
        method.mx_refusal = refusal
        return method
    theirs: Any = type(method)
    ours: Any = object.__new__(_subclass(theirs))
    vars(ours).update(vars(method))
    ours.mx_arch, ours.mx_options = linear._settings(config)
    return ours


def register() -> None:
    hooks.wrap(f"{LAYER}._get_quant_method", _choose)


def _describe(method: Any) -> str:
    if not isinstance(method, _Method):
        return f"keep vLLM's kernel, since {getattr(method, 'mx_refusal', 'the model chose it')}"
    buckets = method.mx_buckets
    low = f"{buckets.low.name} up to {buckets.low_m_max} tokens an expert, then " if buckets.low_m_max else ""
    return f"run fused_experts on {low}{buckets.high.name}"


def report(model: nn.Module, fusion: VllmFusionPass) -> None:
    """Logs what runs the expert layers. If ours does, the plugin has had an effect even if no site fuses."""
    methods = [layer.quant_method for layer in model.modules() if isinstance(layer, hooks.find(LAYER))]
    line = "; ".join(f"{count} MoE layers {what}" for what, count in Counter(map(_describe, methods)).items())
    if any(isinstance(method, _Method) for method in methods):
        summary.announce(fusion, line)
    elif methods:
        logger.info("mx-fusion: %s", line)

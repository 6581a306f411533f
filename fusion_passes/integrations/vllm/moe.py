"""Gives vLLM's MX and NVFP4 mixture-of-experts layers our experts in place of its own.

vLLM's quantization method still creates and loads the weights, and its router still chooses the experts. Routing
lies inside an opaque operator, so none of this needs the graph pass.
"""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_ep_group

from fusion_passes import schemes
from fusion_passes.integrations.vllm import choice, compat, hooks, nvfp4, parameters, summary
from fusion_passes.integrations.vllm.experts import INTERLEAVED, PARAMETERS, MxFusionExperts, gate_of
from fusion_passes.integrations.vllm.graph_pass import VllmFusionPass
from fusion_passes.schemes import Refusal
from mx_kernels.backends.hopper.experts import mixed_width
from mx_kernels.ops.experts import Experts, mx_layout, prepare_in_layout
from mx_kernels.ops.moe import layer_of
from mx_kernels.plan import dispatch
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import BLOCK, FOLDED, MIXED, round_up

logger = logging.getLogger("fusion_passes")

_MethodBase: Any = hooks.find(compat.METHOD_BASE)


class _Method(_MethodBase):
    """Comes before one of vLLM's methods, in a subclass of it."""

    mx_format: ClassVar[str]
    mx_online: ClassVar[bool]
    mx_engine: choice.Engine
    mx_scheme: schemes.Scheme
    mx_experts: Any = None
    supports_eplb = True
    is_monolithic = supports_pre_processed_weights = skip_forward_padding = has_unpadded_output = False
    accepts_quantized_input = False

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """Leaves out the padding that vLLM's kernel needs, and keeps that of the exchange between ranks."""
        sizes = hidden_size, round_up(intermediate_size_per_partition, BLOCK)
        return _MethodBase.maybe_roundup_sizes(self, *sizes, act_dtype, moe_parallel_config)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """As vLLM sees it, the experts take tokens that are not quantized."""
        return hooks.find(compat.QUANT_CONFIG).make(weight_dtype=self.mx_format)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.mx_online:  # It quantizes, and then calls _setup_kernel.
            return super().process_weights_after_loading(layer)
        for name in ("w13_weight", "w2_weight"):
            if hasattr(layer, f"{name}_packed"):
                layer.register_parameter(name, getattr(layer, f"{name}_packed"))
        self._prepare(layer)

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, w13_extra: Any, w2_extra: Any
    ) -> None:
        """The extras are the layer's own biases for MXFP4, and None for MXFP8."""
        biases = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        for name, tensor in zip(PARAMETERS, (w13, w13_scale, w2, w2_scale, *biases), strict=True):
            hooks.find(compat.REPLACE_PARAMETER)(layer, name, tensor)
        self._prepare(layer)

    def _prepared(self, layer: Any) -> Experts:
        """The first weights choose the layout. Later ones must keep it, for the graphs that were captured."""
        engine, activation = self.mx_engine, layer.activation.value
        held = {ours: getattr(layer, theirs, None) for theirs, ours in PARAMETERS.items()}
        given: dict[str, Any] = {name: each.data for name, each in held.items() if each is not None}
        given |= {
            "format": self.mx_format,
            "interleaved": activation == INTERLEAVED,
            "gated": schemes.GATES[activation][1],
        }
        is_dummy = self.mx_experts is None and engine.has_dummy_weights
        for ours, theirs in (("gate_up", "w13_"), ("down", "w2_")) if self.mx_format == "nvfp4" else ():
            given[f"{ours}_scales"], given[f"{ours}_global_scales"] = nvfp4.scales(layer, theirs, is_dummy)
        if is_dummy:
            with parameters.ignoring_errors(engine.options) as options:
                return prepare_in_layout(mx_layout(engine.arch, engine.options), **given, **options)
        return prepare_in_layout(getattr(layer, "mx_layout", None), **given, **dataclasses.asdict(engine.options))

    def _prepare(self, layer: Any) -> None:
        """Replaces this rank's experts with their prepared form."""
        torch.cuda.empty_cache()  # as for a linear layer
        engine = self.mx_engine
        experts = dataclasses.replace(self._prepared(layer), options=engine.options.to_json())
        for theirs, ours in PARAMETERS.items():
            if (tensor := getattr(experts, ours)) is not None:
                parameters.store(getattr(layer, theirs), tensor)
        layer.mx_layout = experts.layout
        if self.mx_experts is not None:
            return
        like = experts.gate_up.new_empty((0, layer.moe_config.experts_per_token), dtype=layer.params_dtype)
        problem = layer_of(like, experts, like.int(), like.float(), layer.expert_map, gating=Gating(**gate_of(layer)))
        self.mx_buckets = dispatch.buckets(problem, engine.options)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.mx_experts = MxFusionExperts(layer, self.moe_quant_config, experts)
        exchange = compat.make_exchange(layer, self.moe_quant_config)
        self.moe_kernel = hooks.find(compat.MODULAR_KERNEL).FusedMoEKernel(exchange, self.mx_experts)
        self.mx_exchanges = type(exchange) is not hooks.find(compat.NO_EXCHANGE)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """Where tokens stay on their rank, vLLM's modular kernel would only add host time, and in 0.26 a copy."""
        expert_map, on_input = layer.expert_map, layer.apply_router_weight_on_input
        if self.mx_exchanges:
            given = x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.activation
            rest = layer.global_num_experts, expert_map, on_input, shared_experts, shared_experts_input
            return self.moe_kernel.apply(*given, *rest)
        self.mx_experts.run(out := x.new_empty(x.shape), x, topk_ids, topk_weights, expert_map, on_input)
        return out


@functools.cache
def _subclass(theirs: type) -> type:
    """It keeps their name, by which vLLM's weight loader tells the methods apart."""
    name = theirs.__name__
    return type(name, (_Method, theirs), {"mx_format": compat.EXPERT_METHODS[name], "mx_online": "Online" in name})


def _unsupported(engine: choice.Engine, layer: Any, method: Any) -> Refusal | None:
    """What only a running vLLM knows of a layer. Whatever is not on one of our lists keeps vLLM's kernel."""
    moe, dispatcher = layer.moe_config, compat.dispatcher(layer.moe_config)
    unknown, inputs = compat.unknown_expert_settings(layer), getattr(method, "input_dtype", None)
    reasons = {
        f"{type(layer).__name__} is not a class of layer that we know": type(layer).__name__
        not in compat.EXPERT_LAYERS,
        f"the layer sets {' and '.join(unknown)}, which we do not know": bool(unknown),
        f"the checkpoint has {inputs} activations": inputs not in (None, "mxfp4", "mxfp8"),
        "LoRA is enabled, and needs the 16-bit rows between the two GEMMs": moe.is_lora_enabled,
        f"--all2all-backend {dispatcher} does not deliver rows of tokens": dispatcher
        not in (None, *compat.DISPATCHERS),
        "elastic expert parallelism is enabled": engine.config.parallel_config.enable_elastic_ep,
    }
    return next((Refusal(reason, is_fallback=True) for reason, holds in reasons.items() if holds), None)


def _scheme(engine: choice.Engine, layer: Any, format: str) -> schemes.Scheme:
    parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return engine.quantization.experts(layer.layer_name, format, [part for part in parts if part])


def _refusal(engine: choice.Engine, layer: Any, method: Any) -> Refusal | None:
    name, moe = type(method).__name__, layer.moe_config
    format = compat.EXPERT_METHODS.get(name)
    if format is None or not getattr(method, "weight_dtype", format).endswith(format):
        is_mx = format is None and "mx" in name.lower() and engine.arch == "sm_90"
        return Refusal(f"{name} is not a source of MX or NVFP4 experts that we read", is_fallback=is_mx)
    requested = compat.requested_activations(engine.config, layer, layer.layer_name, "moe")
    scheme, shard = _scheme(engine, layer, format), moe.intermediate_size_per_partition
    if moe.activation.value == INTERLEAVED and "Online" not in name and format != "nvfp4":
        shard = round_up(shard, BLOCK)  # gpt-oss's loader shards in whole blocks.
    by_rule = schemes.experts_refusal(
        engine.scheme_as_asked(scheme, requested, format == "nvfp4" and compat.is_weight_only(method)),
        engine.arch,
        engine.options,
        activation=moe.activation.value,
        backend=moe.moe_backend,
        wants_16_bit=requested == "16-bit",
        sizes=(moe.hidden_dim, shard),
    )
    return (
        engine.against(requested, format) or by_rule or engine.against_loader() or _unsupported(engine, layer, method)
    )


def _choose(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    method = original(layer, *args, **kwargs)
    if (engine := choice.current()) is None:
        return method
    if refusal := _refusal(engine, layer, method):
        engine.accept(refusal, layer.layer_name)
        method.mx_refusal = refusal
        return method
    ours: Any = object.__new__(_subclass(type(method)))  # type: ignore[arg-type]
    vars(ours).update(vars(method), experts_cls=MxFusionExperts, mx_engine=engine)
    ours.mx_scheme = _scheme(engine, layer, ours.mx_format)
    return ours


def register() -> None:
    hooks.wrap(compat.CHOOSE_METHOD, _choose)


def _layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, hooks.find(compat.EXPERTS_LAYER))]


def our_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in _layers(model) if isinstance(layer.quant_method, _Method)]


def agree(model: nn.Module, device: torch.device) -> None:
    """Gives a layer the mixed layout on every rank if it has that on one, so that experts can move between ranks.

    This comes after loading, since ranks that quantize as they load reach their layers at different times.
    """
    if not (layers := our_layers(model)) or (group := get_ep_group()).world_size == 1:
        return
    mixed = torch.tensor([layer.mx_layout == MIXED for layer in layers], dtype=torch.int32, device="cpu")
    torch.distributed.all_reduce(mixed, group=group.cpu_group)
    for layer, is_mixed in zip(layers, mixed.tolist(), strict=True):
        if is_mixed and layer.mx_layout == FOLDED:
            experts, layer.mx_layout = layer.quant_method.mx_experts.experts(), MIXED
            shapes = (experts.width, experts.hidden), (experts.hidden, experts.intermediate)
            with hooks.find(compat.ON_DEVICE)(layer, device):
                for scales, (n, k) in zip((layer.w13_weight_scale, layer.w2_weight_scale), shapes, strict=True):
                    parameters.store(scales, F.pad(scales.data, (0, mixed_width(n, k) - n)))


def _describe(method: _Method) -> str:
    exact = ", and on triton for experts that fold badly" if method.mx_experts.layer.mx_layout == MIXED else ""
    return f"run fused_experts on {method.mx_buckets.for_experts()}{exact}"


def report(model: nn.Module, fusion: VllmFusionPass) -> None:
    """Logs what runs the expert layers. If ours does, the plugin has had an effect even if no site fuses."""
    methods = [layer.quant_method for layer in _layers(model)]
    ours = [method for method in methods if isinstance(method, _Method)]
    replaced = Refusal("the model chose it", is_fallback=False)
    choice.report("MoE", (getattr(method, "mx_refusal", replaced) for method in methods if method not in ours))
    for what, count in Counter(map(_describe, ours)).items():
        summary.announce(fusion, f"{count} MoE layers {what}")
    for method in [method for method in ours if method.mx_scheme.activations != "quantized"][:1]:
        logger.info(
            "mx-fusion: the experts' activations become %s, which the checkpoint does not ask for; "
            "MX_FUSION_DISABLE=moe keeps them in 16 bits",
            method.mx_engine.activations(method.mx_format).upper(),
        )

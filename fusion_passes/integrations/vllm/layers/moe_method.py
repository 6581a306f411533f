"""Gives vLLM's MX, NVFP4 and FP8 mixture-of-experts layers our experts in place of its own.

vLLM's quantization method still creates and loads the weights, and its router still chooses the experts. Routing
lies inside an opaque operator, so none of this needs the graph pass.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import fp8_scales, loaded, nvfp4_scales, weights
from fusion_passes.integrations.vllm.layers.moe_kernel import PARAMETERS, MxFusionExperts, gate_of, is_interleaved
from mx_kernels.backends.hopper.experts import mixed_width
from mx_kernels.ops.experts import Experts, mx_layout, prepare_in_layout
from mx_kernels.ops.moe import layer_of
from mx_kernels.plan import dispatch
from mx_kernels.spec.formats import BLOCK, FOLDED, MIXED, gemm_format, round_up


class Mixin(FusedMoEMethodBase):
    """Overrides a vLLM MoE method's weight processing and forward pass."""

    mx_format: str
    mx_load: state.Load
    mx_scheme: schemes.Scheme
    mx_experts: Any = None
    supports_eplb = True
    is_monolithic = supports_pre_processed_weights = skip_forward_padding = has_unpadded_output = False
    accepts_quantized_input = False

    def activations(self) -> str:
        return dispatch.default_activations(self.mx_load.arch, self.mx_format, self.mx_load.options)

    def describe(self) -> str:
        exact = ", and on triton for experts that fold badly" if self.mx_experts.layer.mx_layout == MIXED else ""
        lora = ", with vLLM's LoRA kernels" * self.moe.is_lora_enabled
        return f"run fused_experts on {self.mx_buckets.for_experts()}{exact}{lora}"

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, act_dtype: Any, moe_parallel_config: Any
    ) -> tuple[int, int]:
        """Leaves out the padding that vLLM's kernel needs, and keeps that of the exchange between ranks."""
        block = self.mx_scheme.block if compat.is_online(self) else None  # No block may span both gate and up.
        sizes = hidden_size, round_up(intermediate_size_per_partition, block[0] if block else BLOCK)
        return FusedMoEMethodBase.maybe_roundup_sizes(self, *sizes, act_dtype, moe_parallel_config)

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if self.mx_format == "fp8":
            fp8_scales.decode_bytes(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """As vLLM sees it, the experts take tokens that are not quantized."""
        return compat.find(compat.QUANT_CONFIG).make(
            weight_dtype="mxfp8" if self.mx_format == "fp8" else self.mx_format
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded.check(layer)
        if compat.is_online(self):  # It quantizes, and then calls _setup_kernel.
            return super().process_weights_after_loading(layer)
        for name in ("w13_weight", "w2_weight"):
            if hasattr(layer, f"{name}_packed"):
                layer.register_parameter(name, getattr(layer, f"{name}_packed"))
        self._prepare(layer)

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *extras: Any, **more: Any
    ) -> None:
        """The extras are the layer's own biases for MXFP4, and None for the other formats."""
        biases = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        for name, tensor in zip(PARAMETERS, (w13, w13_scale, w2, w2_scale, *biases), strict=True):
            name = name.replace("weight_scale", fp8_scales.OF_BLOCKS) if self.mx_scheme.block else name
            compat.find(compat.REPLACE_PARAMETER)(layer, name, tensor)
        self._prepare(layer)

    def _prepared(self, layer: Any) -> Experts:
        """The first weights choose the layout. Later ones must keep it, for the graphs that were captured."""
        load = self.mx_load
        held = {ours: getattr(layer, theirs, None) for theirs, ours in PARAMETERS.items()}
        given: dict[str, Any] = {name: each.data for name, each in held.items() if each is not None}
        given |= {"format": self.mx_format, "interleaved": is_interleaved(layer), "gated": gate_of(layer).gated}
        is_dummy = self.mx_experts is None and load.has_dummy_weights
        for ours, theirs in (("gate_up", "w13_"), ("down", "w2_")) if self.mx_format == "nvfp4" else ():
            names = ours, f"{ours}_scales", f"{ours}_global_scales"
            given.update(zip(names, nvfp4_scales.read(layer, theirs, is_dummy), strict=True))
        if self.mx_format == "fp8":
            given |= fp8_scales.of_experts(layer, self.mx_scheme, given, is_dummy)
        layout = mx_layout(load.arch, load.options) if is_dummy else getattr(layer, "mx_layout", None)
        return prepare_in_layout(layout, **given, dummy=is_dummy, **dataclasses.asdict(load.options))

    def _prepare(self, layer: Any) -> None:
        """Replaces this rank's experts with their prepared form."""
        torch.cuda.empty_cache()  # as for a linear layer
        load = self.mx_load
        experts = dataclasses.replace(self._prepared(layer), options=load.options.to_json())
        for theirs, ours in PARAMETERS.items():
            if (tensor := getattr(experts, ours)) is not None:
                weights.store(getattr(layer, theirs), tensor)
        layer.mx_kernel_format, layer.mx_layout = experts.format, experts.layout
        if self.mx_experts is not None:
            return
        like = experts.gate_up.new_empty((0, layer.moe_config.experts_per_token), dtype=layer.params_dtype)
        problem = layer_of(like, experts, like.int(), like.float(), layer.expert_map, gating=gate_of(layer))
        problem = dataclasses.replace(problem, adapted=layer.moe_config.is_lora_enabled)
        self.mx_buckets = dispatch.buckets(problem, load.options)
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.mx_experts = MxFusionExperts(layer, self.moe_quant_config, experts, compat.offloads(load.config))
        exchange = compat.make_exchange(layer, self.moe_quant_config)
        self.moe_kernel = FusedMoEKernel(exchange, self.mx_experts)
        self.mx_exchanges = type(exchange) is not compat.find(compat.NO_EXCHANGE)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """Where tokens stay on their rank, vLLM's modular kernel would only add host time."""
        expert_map, on_input = layer.expert_map, layer.apply_router_weight_on_input
        if self.mx_exchanges:
            given = x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, layer.activation
            rest = layer.global_num_experts, expert_map, on_input, shared_experts, shared_experts_input
            return self.moe_kernel.apply(*given, *rest)
        self.mx_experts.run(out := x.new_empty(x.shape), x, topk_ids, topk_weights, expert_map, on_input)
        return out


def layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, compat.find(compat.EXPERTS_LAYER))]


def our_runners(model: nn.Module) -> list[Any]:
    """The modules that route tokens to our experts."""
    ours = set(our_layers(model))
    return [each for each in model.modules() if getattr(each, "routed_experts", None) in ours]


def our_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in layers(model) if isinstance(layer.quant_method, Mixin)]


def agree_on_layouts(model: nn.Module, device: torch.device) -> None:
    """Gives a layer the mixed layout on every rank if it has that on one, so that experts can move between ranks.

    This comes after loading, since ranks that quantize as they load reach their layers at different times.
    """
    if not (ours := our_layers(model)) or (group := get_ep_group()).world_size == 1:
        return
    mixed = torch.tensor([layer.mx_layout == MIXED for layer in ours], dtype=torch.int32, device="cpu")
    torch.distributed.all_reduce(mixed, group=group.cpu_group)
    for layer, is_mixed in zip(ours, mixed.tolist(), strict=True):
        if is_mixed and layer.mx_layout == FOLDED:
            experts, layer.mx_layout = layer.quant_method.mx_experts.experts(), MIXED
            shapes = (experts.width, experts.hidden), (experts.hidden, experts.intermediate)
            with compat.find(compat.ON_DEVICE)(layer, device):
                for scales, (n, k) in zip((layer.w13_weight_scale, layer.w2_weight_scale), shapes, strict=True):
                    room = mixed_width(n, k, gemm_format(experts.format)) - scales.shape[1]
                    weights.store(scales, F.pad(scales.data, (0, room)))

"""``MX_FUSION_QUANTIZE``: puts in MXFP8 the attention projections and the head that a checkpoint leaves in 16 bits."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels.linear import Mxfp8LinearKernel
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat, hooks, linear, parameters
from mx_kernels.ops import dense

logger = logging.getLogger("fusion_passes")

PROJECTIONS = ("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj")
"""Those of plain attention. Latent attention reads some of its weights directly."""


class MxFusionRequestedKernel(linear.Kernel, Mxfp8LinearKernel):
    """The user asked for it, so the checkpoint's scheme has no say."""

    format = "mxfp8"


class MxFusionQuantizeMethod(QuantizeMethodBase):
    """Takes over a layer that has been loaded in 16 bits. A reload delivers 16 bits again."""

    def __init__(self) -> None:
        self.kernel = MxFusionRequestedKernel(None)

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("this method takes over a layer that has its weights")

    def process_weights_after_loading(self, layer: Any) -> None:
        payload, scales = dense.quantize(layer.weight.data, "mxfp8", "even", "row_major")
        weight = self.kernel.prepare(layer, payload, scales)
        parameters.store(layer.weight, weight.data)
        if hasattr(layer, "weight_scale"):  # a direct reload, under graphs that read this address
            layer.weight_scale.data.copy_(weight.scales)
        else:
            layer.weight_scale = nn.Parameter(weight.scales, requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernel.apply_weights(layer, x, bias)


def _layers(model: nn.Module, kind: str) -> Iterator[Any]:
    for module in model.modules():
        if kind == "head" and isinstance(module, ParallelLMHead):
            yield module
        elif kind == "attention" and any(isinstance(each, Attention) for each in module.children()):
            named = module.named_children()
            yield from (each for name, each in named if name in PROJECTIONS and isinstance(each, LinearBase))


def _why_not(layer: Any, uses: Counter[int], config: Any) -> str | None:
    if refusal := schemes.quantize_refusal(layer.weight.shape[1], uses[id(layer.weight)] > 1):
        return refusal.reason
    if isinstance(layer, ParallelLMHead) and config.model_config.head_dtype != layer.weight.dtype:
        return f"head_dtype is {config.model_config.head_dtype}"
    if isinstance(layer, ParallelLMHead) and config.speculative_config:
        return "a draft model may share the weight"
    return None


def quantize(model: nn.Module, kinds: tuple[str, ...], config: Any, strict: bool) -> None:
    """Layers that are quantized already stay as they are."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    device = torch.device(config.device_config.device)
    for kind in kinds:
        layers, outcomes = list(_layers(model, kind)), Counter[str | None]()
        for layer in layers:
            if type(layer.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
                outcomes[reason := _why_not(layer, uses, config)] += 1
                if reason is None:
                    with set_current_vllm_config(config), hooks.find(compat.ON_DEVICE)(layer, device):
                        layer.quant_method = MxFusionQuantizeMethod()
                        layer.quant_method.process_weights_after_loading(layer)
        if count := outcomes.pop(None, 0):
            logger.info("mx-fusion: %d %s layers are now MXFP8, as MX_FUSION_QUANTIZE asks", count, kind)
        # Under pipeline parallelism, only the last rank has a head.
        if not layers and (kind != "head" or config.parallel_config.pipeline_parallel_size == 1):
            outcomes[f"{type(model).__name__} has no such layer that it can take"] = 1
        for reason in outcomes:
            if strict:
                raise RuntimeError(f"strict mode: MX_FUSION_QUANTIZE={kind} is not applied, since {reason}")
            logger.warning("mx-fusion: MX_FUSION_QUANTIZE=%s is not applied, since %s", kind, reason)

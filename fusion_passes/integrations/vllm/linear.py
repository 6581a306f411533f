"""Our linear kernels, which vLLM's selector finds first. They serve Hopper, and any GPU where they are forced."""

import dataclasses
import logging
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, Mxfp8LinearKernel, NvFp4LinearKernel
from vllm.model_executor.layers.quantization.utils import quant_utils

from fusion_passes.integrations.vllm import choice, compat, hooks, parameters
from fusion_passes.schemes import WEIGHT_ONLY, Refusal
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.ops.weights import Weight, prepare_in_layout, prepare_weight
from mx_kernels.plan import dispatch
from mx_kernels.spec.formats import weight_format

logger = logging.getLogger("fusion_passes")

_QUANTIZING = ("MxFusion", "FlashInfer", "Aiter", "Rocm")
"""How the names of kernels that quantize their input begin."""
_building: weakref.WeakSet[Any] = weakref.WeakSet()
"""The linear layer that was begun last. vLLM's selector does not say for which layer it asks."""


def _create_linear(original: Callable[..., None], layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    _building.clear()
    _building.add(layer)
    original(layer, *args, **kwargs)


def _refusal(format: str, declares_16_bit: bool = False) -> Refusal | None:
    """Why the layer that is being built keeps vLLM's kernel. The layer remembers that, for the log."""
    if (engine := choice.current()) is None:
        return Refusal("+act_mul_and_quant is not in custom_ops", is_fallback=False)
    refusal = engine.dense_refusal(layer := next(iter(_building), None), format, declares_16_bit)
    if refusal and layer is not None:
        engine.accept(refusal, layer.prefix)
        layer.mx_refusal = refusal
    return refusal


def _v41_prefers_bf16(original: Callable[[], bool]) -> bool:
    """Under tensor parallelism, DeepSeek V4.1 would throw away the kernel that the selector chose."""
    return original() and _refusal("mxfp8") is not None


class Kernel:
    """Quantizes in the layout that the GEMM reads, then multiplies: two operators, for the pass to rewrite."""

    format: ClassVar[str]

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.engine = choice.engine_of(get_current_vllm_config())
        self.activations, self.settings = self.engine.activations(self.format), self.engine.options.to_json()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return True

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        engine = choice.engine_of(get_current_vllm_config())
        return quant_utils.kMxfp8Dynamic if engine.activations(cls.format) == "mxfp8" else quant_utils.kMxfp4Dynamic

    def _in_layout(self, layer: Any, payload: Tensor, scales: Tensor, **more: Any) -> Weight:
        """The first weight chooses the layout. Later ones must keep it, for the graphs that were compiled."""
        engine, given = self.engine, {"payload": payload, "scales": scales, "format": self.format, **more}
        if hasattr(layer, "mx_layout"):
            return prepare_in_layout(layer.mx_layout, **given, **dataclasses.asdict(engine.options))
        if not engine.has_dummy_weights:
            return prepare_weight(**given, **dataclasses.asdict(engine.options))
        k = scales.shape[1] * weight_format(self.format).block
        problem = engine.arch, self.format, self.activations, len(payload), k
        layout = dispatch.weight_layout(*problem, engine.options, machine.missing)
        with parameters.ignoring_errors(engine.options) as options:
            return prepare_in_layout(layout, **given, **options)

    def prepare(self, layer: Any, payload: Tensor, scales: Tensor, **more: Any) -> Weight:
        # While vLLM loads, large cached blocks are not split, so a weight would keep all of one that was left over.
        torch.cuda.empty_cache()
        weight = self._in_layout(layer, payload, scales, **more)
        layer.mx_layout = weight.layout
        dtype = getattr(layer, "params_dtype", torch.bfloat16)
        problem = Problem(self.engine.arch, self.format, self.activations, weight.n, weight.k, weight.layout, dtype)
        dispatch.buckets(problem, self.engine.options)  # reports a fallback now, at load
        return weight

    def as_loaded(self, layer: Any) -> dict[str, Any]:
        return {"payload": layer.weight.data, "scales": layer.weight_scale.data.view(torch.uint8)}

    def process_weights_after_loading(self, layer: Any) -> None:
        """Replaces this rank's shard with its prepared form."""
        weight = self.prepare(layer, **self.as_loaded(layer))
        parameters.store(layer.weight, weight.data)
        parameters.store(layer.weight_scale, weight.scales)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """``x`` is already quantized where it comes from vLLM's manual fusion table.

        Only a trace needs the two operators. An eager call runs one body, with no trip through the dispatcher.
        """
        layout, traced = layer.mx_layout, torch.compiler.is_compiling()
        weights = layer.weight, layer.weight_scale, bias
        if not isinstance(x, Tensor):
            quantized, dtype = (x.data, x.scale), x.orig_dtype
        elif traced:
            quantized, dtype = ops.quantize(x, self.activations, "rceil", layout), x.dtype
        else:
            return ops.linear.body(x, *weights, self.activations, "rceil", layout, layout, self.settings)
        gemm = ops.gemm if traced else ops.gemm.body
        return gemm(*quantized, *weights, layout, layout, dtype, "auto", self.settings)


class _Selected(Kernel):
    """Answers vLLM's selector for the layer that is being built."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        refusal = _refusal(cls.format)
        return refusal is None, refusal.reason if refusal else None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        refusal = _refusal(cls.format, declares_16_bit=compat.declares_16_bit(config))
        return refusal is None, refusal.reason if refusal else None


class MxFusionMxfp8LinearKernel(_Selected, Mxfp8LinearKernel):
    format = "mxfp8"


class MxFusionMxfp4LinearKernel(_Selected, MxFp4LinearKernel):
    format = "mxfp4"


def register() -> None:
    for kernel in (MxFusionMxfp8LinearKernel, MxFusionMxfp4LinearKernel):
        compat.kernel_table(kernel.format).insert(0, kernel)
    hooks.wrap(compat.CREATE_LINEAR, _create_linear)


def register_for(model_config: Any) -> None:
    if model_config.hf_text_config.model_type.startswith("deepseek_v41"):
        hooks.wrap(compat.V41_PREFERS_BF16, _v41_prefers_bf16)


def mx_layers(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each dense MX or NVFP4 layer, with what runs it."""
    found = ((name, layer, compat.kernel_of(layer)) for name, layer in model.named_modules())
    return {
        name: (layer, kernel)
        for name, layer, kernel in found
        if isinstance(kernel, Mxfp8LinearKernel | MxFp4LinearKernel | NvFp4LinearKernel)
        or (getattr(kernel, "weight_dtype", None) == "mxfp4" and hasattr(layer, "weight"))
    }


def is_ours(kernel: Any) -> bool:
    return isinstance(kernel, Kernel)


def layouts(model: nn.Module) -> dict[str, str]:
    return {name: layer.mx_layout for name, (layer, kernel) in mx_layers(model).items() if is_ours(kernel)}


def _quantizes(kernel: Any) -> bool:
    """Whether its input becomes MXFP8 or MXFP4."""
    if isinstance(kernel, NvFp4LinearKernel):
        return is_ours(kernel)
    return type(kernel).__name__.startswith(_QUANTIZING) or not getattr(kernel, "emulate", True)


def _why_not_ours(engine: choice.Engine, layer: Any, kernel: Any) -> Refusal:
    """With a pinned backend, and for 0.26's Quark, vLLM never asks our kernel."""
    format = "mxfp8" if isinstance(kernel, Mxfp8LinearKernel) else "mxfp4"
    refusal = getattr(layer, "mx_refusal", None) or engine.dense_refusal(layer, format)
    return refusal or Refusal(f"vLLM chose {type(kernel).__name__} without asking ours", is_fallback=False)


def report(model: nn.Module, engine: choice.Engine) -> str | None:
    """Logs the layers that are not ours, and any change to the activations' format.

    Returns what stands in the way if nothing fuses.
    """
    if not (layers := list(mx_layers(model).values())):
        return "the model has no dense MXFP8, MXFP4 or NVFP4 layers"
    widened = {kernel.format for _, kernel in layers if is_ours(kernel) and kernel.activations == "mxfp8"}
    if "mxfp4" in widened:
        logger.info("mx-fusion: MXFP4 weights take MXFP8 activations; MX_FUSION_ACTIVATIONS=mxfp4 gives W4A4")
    if "nvfp4" in widened:
        logger.info("mx-fusion: NVFP4 weights take MXFP8 activations, so the checkpoint's input scales are not used")
    refused = [(kernel, _why_not_ours(engine, layer, kernel)) for layer, kernel in layers if not is_ours(kernel)]
    narrowed = {type(kernel).__name__ for kernel, why in refused if _quantizes(kernel) and why.reason == WEIGHT_ONLY}
    for name in narrowed:
        logger.warning("mx-fusion: the checkpoint is weight-only, but vLLM's %s quantizes its activations", name)
    kinds = ["NVFP4" if isinstance(kernel, NvFp4LinearKernel) else "MX" for kernel, _ in refused]
    for kind in dict.fromkeys(kinds):
        pairs = (pair for pair, own in zip(refused, kinds, strict=True) if own == kind)
        choice.report(f"dense {kind}", (refusal for kernel, refusal in pairs if not _quantizes(kernel)))
    if any(_quantizes(kernel) for _, kernel in layers):
        return None
    names = sorted({type(kernel).__name__ for kernel, _ in refused})
    return f"the {kinds[0]} layers run on vLLM's {' and '.join(names)}, since {refused[0][1]}"

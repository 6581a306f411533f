"""Our linear kernels, which vLLM's selector finds first. They serve Hopper, and any GPU where they are forced."""

import dataclasses
import logging
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, Mxfp8LinearKernel
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform

import mx_kernels as mx
from fusion_passes.integrations.vllm import hooks
from fusion_passes.integrations.vllm.graph_pass import installed
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options

logger = logging.getLogger("fusion_passes")

WEIGHT_ONLY = "the checkpoint is weight-only; set MX_FUSION_ACTIVATIONS=mxfp8 to quantize its activations"


def _settings(config: Any) -> tuple[str, Options]:
    fusion = installed(config)
    assert fusion is not None
    return machine.device_arch(torch.device(config.device_config.device)), fusion.options


def _is_weight_only(config: Any, format: str) -> bool:
    """vLLM treats a compressed-tensors MX checkpoint alike whether or not it quantizes activations."""
    groups = (config.model_config.model_arch_config.quantization_config or {}).get("config_groups") or {}
    return any(
        (group.get("weights") or {}).get("num_bits") == int(format[-1]) and not group.get("input_activations")
        for group in groups.values()
        if isinstance(group, dict)
    )


def _refusal(config: Any, format: str) -> str | None:
    if installed(config) is None:
        return "+act_mul_and_quant is not in custom_ops"
    arch, options = _settings(config)
    if options.activations == "auto" and _is_weight_only(config, format):
        return WEIGHT_ONLY
    forced = options.gemm_backend != "auto" or options.activations not in ("auto", format)
    return None if arch == "sm_90" or forced else f"vLLM keeps its own GEMM on {arch}"


class _Kernel:
    """Quantizes in the layout that the GEMM reads, then multiplies: two operators, for the pass to rewrite."""

    format: ClassVar[str]

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.arch, self.options = _settings(get_current_vllm_config_or_none())
        self.activations = dispatch.default_activations(self.arch, self.format, self.options)
        self.settings = self.options.to_json()

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        reason = _refusal(get_current_vllm_config_or_none(), cls.format)
        return reason is None, reason

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        asked = _settings(get_current_vllm_config_or_none())[1].activations != "auto"
        return (True, None) if asked or getattr(config, "activation_quant_key", True) else (False, WEIGHT_ONLY)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def _supports_quant_scheme(cls, weight_key: Any, activation_key: Any) -> bool:
        return True

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> Any:
        arch, options = _settings(get_current_vllm_config_or_none())
        wide = dispatch.default_activations(arch, cls.format, options) == "mxfp8"
        return quant_utils.kMxfp8Dynamic if wide else quant_utils.kMxfp4Dynamic

    def process_weights_after_loading(self, layer: Any) -> None:
        """Replaces this rank's shard with its prepared form. The original is freed."""
        # While vLLM loads, large cached blocks are not split, so a weight would keep all of one that was left over.
        torch.cuda.empty_cache()
        scales = layer.weight_scale.data.view(torch.uint8)
        weight = mx.prepare_weight(layer.weight.data, scales, self.format, **dataclasses.asdict(self.options))
        if getattr(layer, "weight_packed", None) is layer.weight:  # vLLM 0.35 keeps the checkpoint's name for it too
            del layer.weight_packed
        layer.weight = nn.Parameter(weight.data, requires_grad=False)
        layer.weight_scale = nn.Parameter(weight.scales, requires_grad=False)
        layer.mx_layout = weight.layout
        dtype = getattr(layer, "params_dtype", torch.bfloat16)
        problem = Problem(self.arch, self.format, self.activations, weight.n, weight.k, weight.layout, dtype)
        dispatch.buckets(problem, self.options)  # reports a fallback now, at load

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """``x`` is already quantized where it comes from vLLM's manual fusion table."""
        layout = layer.mx_layout
        if isinstance(x, Tensor):
            (payload, scales), dtype = ops.quantize(x, self.activations, "rceil", layout), x.dtype
        else:
            payload, scales, dtype = x.data, x.scale, x.orig_dtype
        weight = layer.weight, layer.weight_scale
        return ops.gemm(payload, scales, *weight, bias, layout, layout, dtype, "auto", self.settings)


class MxFusionMxfp8LinearKernel(_Kernel, Mxfp8LinearKernel):
    format = "mxfp8"


class MxFusionMxfp4LinearKernel(_Kernel, MxFp4LinearKernel):
    format = "mxfp4"


def register() -> None:
    """vLLM's public ``register_linear_kernel`` would put ours last, behind kernels that accept everything."""
    for kernel in (MxFusionMxfp8LinearKernel, MxFusionMxfp4LinearKernel):
        table = hooks.find(f"vllm.model_executor.kernels.linear:_POSSIBLE_{kernel.format.upper()}_KERNELS")
        table.setdefault(current_platform._enum, []).insert(0, kernel)


def mx_layers(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each dense MX layer, with what runs it: a kernel, or vLLM 0.26's Quark scheme, which has none."""
    found = {}
    for name, layer in model.named_modules():
        holder = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        kernel = getattr(holder, "kernel", None) or getattr(holder, "ocp_mx_linear", None)
        if isinstance(kernel, Mxfp8LinearKernel | MxFp4LinearKernel):
            found[name] = layer, kernel
        elif kernel is None and getattr(holder, "weight_dtype", None) == "mxfp4" and hasattr(layer, "weight"):
            found[name] = layer, holder
    return found


def is_ours(kernel: Any) -> bool:
    return isinstance(kernel, _Kernel)


def layouts(model: nn.Module) -> dict[str, str]:
    return {name: layer.mx_layout for name, (layer, kernel) in mx_layers(model).items() if is_ours(kernel)}


def obstacle(model: nn.Module, config: Any) -> str | None:
    """What stands in the way if nothing fuses. Also logs an activation format that is not the checkpoint's."""
    kernels = [kernel for _, kernel in mx_layers(model).values()]
    if not kernels:
        return "the model has no dense MXFP8 or MXFP4 layers"
    if any(is_ours(kernel) and kernel.format != kernel.activations == "mxfp8" for kernel in kernels):
        logger.info("mx-fusion: MXFP4 weights take MXFP8 activations; MX_FUSION_ACTIVATIONS=mxfp4 gives W4A4")
    names = sorted({type(kernel).__name__ for kernel in kernels})
    quantizing = ("MxFusion", "FlashInfer", "Aiter", "Rocm")
    if any(name.startswith(quantizing) for name in names) or not getattr(kernels[0], "emulate", True):
        return None
    refusal = _refusal(config, "mxfp8" if isinstance(kernels[0], Mxfp8LinearKernel) else "mxfp4")
    return f"the MX layers run on vLLM's {' and '.join(names)}" + (f", since {refusal}" if refusal else "")

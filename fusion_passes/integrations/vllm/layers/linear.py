"""Our linear kernels. They serve Hopper, and any GPU where they are forced."""

import dataclasses
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, Mxfp8LinearKernel, NvFp4LinearKernel

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import fp8_scales, loaded, nvfp4_scales, weights
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.ops.dense import targets_for
from mx_kernels.ops.weights import Weight, prepare_in_layout
from mx_kernels.plan import dispatch
from mx_kernels.spec.formats import FORMATS, NVFP4

_BASES = {"mxfp8": Mxfp8LinearKernel, "mxfp4": MxFp4LinearKernel, "nvfp4": NvFp4LinearKernel}
_QUANTIZING = ("MxFusion", "FlashInfer", "Aiter", "Rocm", "Torch")
"""How the names of kernels that quantize their input begin."""


class Kernel:
    """Quantizes in the layout that the GEMM reads, then multiplies: two operators, for the pass to rewrite."""

    format: ClassVar[str]
    padding = 0
    """The columns of zeros that bring K to a multiple of 32."""

    def __init__(self, config: Any, load: state.Load) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.load, self.settings = load, load.options.to_json()
        self.activations = dispatch.default_activations(load.arch, self.format, load.options)

    # vLLM requires these two for its own lists of kernels. These classes are on none: ``choose`` decides.
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def is_dummy(self, layer: Any) -> bool:
        return self.load.has_dummy_weights and not hasattr(layer, "mx_layout")

    def prepare(self, layer: Any, payload: Tensor, scales: Tensor, **more: Any) -> Weight:
        """The first weight chooses the layout. Later ones must keep it, for the graphs that were compiled."""
        # While vLLM loads, large cached blocks are not split, so a weight would keep all of one that was left over.
        torch.cuda.empty_cache()
        more |= {"dummy": self.is_dummy(layer), **dataclasses.asdict(self.load.options)}
        weight = prepare_in_layout(getattr(layer, "mx_layout", None), payload, scales, self.format, **more)
        layer.mx_kernel_format, layer.mx_layout = weight.format, weight.layout
        dtype = getattr(layer, "params_dtype", torch.bfloat16)
        problem = Problem(self.load.arch, weight.format, self.activations, weight.n, weight.k, weight.layout, dtype)
        dispatch.buckets(problem, self.load.options)  # reports a fallback now, at load
        return weight

    def as_loaded(self, layer: Any) -> dict[str, Any]:
        return {"payload": layer.weight.data, "scales": layer.weight_scale.data.view(torch.uint8)}

    def process_weights_after_loading(self, layer: Any) -> None:
        """Replaces this rank's shard with its prepared form."""
        weight = self.prepare(layer, **self.as_loaded(layer))
        weights.store(layer.weight, weight.data)
        weights.store(layer.weight_scale, weight.scales)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """``x`` is already quantized where it comes from vLLM's manual fusion table.

        Only a trace needs the two operators. An eager call runs one body, with no trip through the dispatcher.
        """
        format, layout, traced = layer.mx_kernel_format, layer.mx_layout, torch.compiler.is_compiling()
        held = layer.weight, layer.weight_scale, bias
        if self.padding:
            x = F.pad(x, (0, self.padding))
        if not isinstance(x, Tensor):
            quantized, dtype = (x.data, x.scale), x.orig_dtype
        elif traced:
            targets = targets_for(layer.weight_scale, layout)
            quantized, dtype = ops.quantize(x, self.activations, "rceil", layout, targets), x.dtype
        else:
            return ops.linear.body(x, *held, self.activations, "rceil", layout, format, layout, "auto", self.settings)
        gemm = ops.gemm if traced else ops.gemm.body
        return gemm(*quantized, *held, layout, format, layout, dtype, "auto", self.settings)


class MxFusionMxfp8LinearKernel(Kernel, Mxfp8LinearKernel):
    format = "mxfp8"


class MxFusionMxfp4LinearKernel(Kernel, MxFp4LinearKernel):
    format = "mxfp4"


class MxFusionNvfp4LinearKernel(Kernel, NvFp4LinearKernel):
    format = "nvfp4"

    def as_loaded(self, layer: Any) -> dict[str, Any]:
        if hasattr(layer, "weight_packed"):
            layer.register_parameter("weight", layer.weight_packed)
        payload, blocks, overall = nvfp4_scales.read(layer, "", self.is_dummy(layer))
        self.padding = payload.shape[1] * NVFP4.per_byte - layer.input_size_per_partition
        return {"payload": payload, "scales": blocks, "global_scale": overall, "widths": layer.logical_widths}


class _Fp8Base:
    """What vLLM asks of an FP8 kernel. Its own base classes differ between versions, and quantize the input."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def input_quant_key(self) -> None:
        return None


class MxFusionFp8LinearKernel(Kernel, _Fp8Base):
    format = "fp8"

    def __init__(self, load: state.Load, scheme: schemes.Scheme, is_transposed: bool) -> None:
        super().__init__(None, load)
        self.scheme, self.is_transposed = scheme, is_transposed

    def as_loaded(self, layer: Any) -> dict[str, Any]:
        payload = layer.weight.data.t() if self.is_transposed else layer.weight.data
        return {"payload": payload, **fp8_scales.of_linear(layer, self.scheme, self.is_dummy(layer))}


_KERNELS = {
    each.format: each for each in (MxFusionMxfp8LinearKernel, MxFusionMxfp4LinearKernel, MxFusionNvfp4LinearKernel)
}


class Mixin:
    """Puts our kernel in one of vLLM's linear methods or schemes, in place of the one that it selects."""

    mx_format: str
    mx_load: state.Load
    mx_scheme: schemes.Scheme
    supports_pre_processed_weights = False

    def _kernel(self, theirs: Any) -> Kernel:
        return _KERNELS[self.mx_format](theirs.config, self.mx_load)

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        holder = compat.kernel_attribute(self)
        setattr(self, holder, self._kernel(getattr(self, holder)))
        compat.mark_input(layer, None)  # Otherwise vLLM's producers would write the layout that its kernel reads.

    def process_weights_after_loading(self, layer: Any) -> None:
        loaded.check(layer)
        # vLLM's methods keep only one of the NVFP4 global scales or FP8 scales of a fused projection.
        is_theirs = self.mx_format in FORMATS or compat.is_online(self)
        processor: Any = super() if is_theirs else compat.kernel_of(layer)
        processor.process_weights_after_loading(layer)


class Fp8Mixin(Mixin):
    def _kernel(self, theirs: Any) -> Kernel:
        """A method that quantizes at load hands over a transposed weight, unless it has blocks."""
        compat.hide_weights(self)
        is_transposed = compat.is_online(self) and not self.mx_scheme.block
        self.mx_kernel = MxFusionFp8LinearKernel(self.mx_load, self.mx_scheme, is_transposed)
        return self.mx_kernel

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        fp8_scales.decode_bytes(layer)

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        """In batch-invariant mode, vLLM's own would multiply the layer's tensors itself."""
        return self.mx_kernel.apply_weights(layer, x, bias)


def format_of(kernel: Any) -> str | None:
    if isinstance(kernel, Kernel):
        return kernel.format
    return next((format for format, base in _BASES.items() if isinstance(kernel, base)), None)


def mx_layers(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each dense layer of ours with its kernel, and each MX or NVFP4 layer that has one of vLLM's."""
    found = ((name, layer, compat.kernel_of(layer)) for name, layer in model.named_modules())
    return {name: (layer, kernel) for name, layer, kernel in found if format_of(kernel)}


def quantizes(kernel: Any) -> bool:
    """Whether a kernel's input becomes MXFP8 or MXFP4."""
    return isinstance(kernel, Kernel) or (
        format_of(kernel) in FORMATS and type(kernel).__name__.startswith(_QUANTIZING)
    )

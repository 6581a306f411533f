"""Puts a transformers experts module on ``fused_experts``, as an entry in its registry of implementations."""

import copy
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mx_kernels.backends.hopper.experts import gate_first
from mx_kernels.holder import Holder, Prepared, Tensors
from mx_kernels.models import selection
from mx_kernels.models.fp8 import Fp8, Held
from mx_kernels.models.gates import gating_of
from mx_kernels.ops.experts import MAX_EXPERTS, MAX_WIDTH, Experts, prepare_in_layout
from mx_kernels.ops.functional import Stored, quantize_weight
from mx_kernels.ops.moe import fused_experts
from mx_kernels.plan import options as settings
from mx_kernels.spec import formats, fp8, nvfp4
from mx_kernels.spec.experts import Gating

IMPLEMENTATION = "mx_fusion"
_MATRICES, _SUFFIXES = ("gate_up", "down"), ("", "_scales", "_global_scales")


class MXExperts(Holder):
    """A layer's MX experts. The standard form is ``prepare_experts``' arguments, with the gate's rows first.

    NVFP4's global scales are ``[E, 2]`` for the gate and up, and otherwise ``[E, 1]``. FP8's scales are floats.
    """

    KEYS: ClassVar = {
        "gate_up": "gate_up_proj",
        "gate_up_scales": "gate_up_proj_scale",
        "down": "down_proj",
        "down_scales": "down_proj_scale",
        "gate_up_global_scales": "gate_up_proj_global_scale",
        "down_global_scales": "down_proj_global_scale",
        "gate_up_bias": "gate_up_proj_bias",
        "down_bias": "down_proj_bias",
    }
    gate_up: Tensor
    gate_up_scales: Tensor
    down: Tensor
    down_scales: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    hidden: int
    intermediate: int

    def __init__(
        self, standard: Tensors, gating: Gating, dtype: torch.dtype, block: fp8.Block | None = None, **options: object
    ) -> None:
        super().__init__()
        self.weights = (
            "nvfp4" if "down_global_scales" in standard else formats.format_of(standard["gate_up"], "gate_up").name
        )
        if self.weights == "mxfp8" and standard["down_scales"].itemsize > 1:
            self.weights, self.block = "fp8", block
        self.gating, self.gated, self.dtype = gating._asdict(), gating.gated, dtype
        self.options = settings.encode(**options)
        for name in _MATRICES:  # accelerate fails on a buffer of None that is not persistent.
            self.register_buffer(f"{name}_bias", None)
        self._hold(self._prepare(standard))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        first, second = (self.gate_up, self.gate_up_scales), (self.down, self.down_scales)
        if self.down_scales.dtype == nvfp4.SCALE_DTYPE:  # The layer is offloaded, and its standard bytes have arrived.
            first, second = (nvfp4.prepared(*(getattr(self, name + end) for end in _SUFFIXES)) for name in _MATRICES)
        elif self._is_standard_fp8():
            prepared, _ = self._prepare(self._unpack(), "row_major")
            first, second = ((prepared[name], prepared[f"{name}_scales"]) for name in _MATRICES)
        experts = Experts(
            *(*first, *second, None),
            *(self.format, self.layout, self.hidden, self.intermediate, self.options),
            *(self.gate_up_bias, self.down_bias, self.gated),
        )
        return fused_experts(x, experts, ids, weights, **self.gating)

    def extra_repr(self) -> str:
        sizes = f"experts={len(self.down)}, hidden={self.hidden}, intermediate={self.intermediate}"
        return f"{sizes}, weights={self.weights}, activation={self.gating['activation']}"

    def _form(self) -> Tensors:
        form, width = {}, (1 + self.gated) * self.intermediate
        for name, n, k in (("gate_up", width, self.hidden), ("down", self.hidden, self.intermediate)):
            values = torch.empty(len(self.down), n, k, dtype=torch.float32, device="meta")
            form[name], form[f"{name}_scales"] = formats.empty_quantized(
                values, formats.gemm_format(self.weights), "row_major"
            )
            if self.weights == "nvfp4":
                form[f"{name}_global_scales"] = values.new_empty(len(values), 1 + (self.gated and name == "gate_up"))
            if getattr(self, f"{name}_bias") is not None:
                form[f"{name}_bias"] = values.new_empty(values.shape[:2])
        return form | self._fp8_form()

    def _unpack(self) -> Tensors:
        form = self._form()
        standard = {name: getattr(self, name) for name in form} | (self._residue or {}) | self._fp8_scales()
        for name in _MATRICES if standard["down"].dim() == 2 else ():  # NVFP4's row-major form
            _, n, width = form[name].shape
            standard[name], standard[f"{name}_scales"] = nvfp4.split(standard[name], n, 2 * width)
        return standard

    def _prepare(self, standard: Tensors, layout: str | None = None) -> Prepared:
        layout = "row_major" if standard["down"].is_meta else layout
        arguments = standard | json.loads(self.options)
        attributes: dict[str, Any] = {}
        if self.weights == "fp8":
            scales = [f"{name}_scales" for name in _MATRICES]
            more, attributes = self._prepare_fp8(standard, scales, layout)
            arguments |= more | {name: standard[name].to(standard["down"].device) for name in scales}
        experts = prepare_in_layout(layout, format=self.weights, gated=self.gated, **arguments)
        attributes |= {name: getattr(experts, name) for name in ("hidden", "intermediate", "layout", "format")}
        repacked = () if experts.layout == "row_major" else ("gate_up", "gate_up_scales", "down", "down_scales")
        attributes["_residue"] = {name: standard[name].cpu() for name in repacked} or None
        return {
            name: x.float() if "global" in name else getattr(experts, name) for name, x in standard.items()
        }, attributes

    def _hold(self, prepared: Prepared) -> None:
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

        ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _forward)  # Here, for a process that only opens a pickle.
        super()._hold(prepared)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not hasattr(module, "mx"):
        raise RuntimeError(f"these experts are not MX: {IMPLEMENTATION!r} is set by quantize_model and load_model only")
    return module.mx(hidden_states, top_k_index, top_k_weights)


def refusal(module: Any) -> str | None:
    """Why ``fused_experts`` could not stand in for an experts module, or None."""
    if reason := selection.unfit_experts(module):
        return reason
    (count, _, hidden), (*_, intermediate) = selection.projections(module).values()
    if count > MAX_EXPERTS or max(hidden, intermediate) > MAX_WIDTH:
        return f"it has {count} experts of {hidden} x {intermediate}; the limits are {MAX_EXPERTS} and {MAX_WIDTH}"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalizes each expert's output, which fused_experts does not"
    if "forward" in vars(module):
        return "its forward has been replaced, as offloading does"
    return None if gating_of(module) else "its gate is not one that fused_experts has"


def interleave(rows: Tensor) -> Tensor:
    """Undoes ``gate_first``."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def quantize(layer: str, module: Any, weights: str, rounding: str) -> dict[str, Stored]:
    """The bytes of each of a module's two stacks, as ``[E, N, K]``. In NVFP4 each matrix has a global scale."""
    quantized: dict[str, Stored] = {}
    for name in selection.projections(module):
        stack = getattr(module, name).detach()
        stack = stack.mT if module.is_transposed else stack
        payload, scales = formats.empty_quantized(stack, formats.weight_format(weights), "row_major")
        overall = [nvfp4.global_scale_for([(f"{layer}.{name}", each)]) for each in stack if weights == "nvfp4"]
        for expert, matrix in enumerate(stack):
            own = overall[expert] if overall else None
            payload[expert], scales[expert], *_ = quantize_weight(matrix.contiguous(), weights, rounding, own)
        quantized[name] = (payload, scales, torch.stack(overall)[:, None]) if overall else (payload, scales)
    return quantized


def attach(module: Any, quantized: Mapping[str, Held], **options: object) -> None:
    """Replaces a module's parameters by MX bytes, whose rows are in the module's order."""
    standard: Tensors = {}
    gating = gating_of(module)
    assert gating is not None
    names = list(selection.projections(module))
    for ours, name in zip(_MATRICES, names, strict=True):
        tensors = {ours + end: each for end, each in zip(_SUFFIXES, quantized[name], strict=False)}
        if name == "gate_up_proj" and "gate_up_global_scales" in tensors:
            tensors["gate_up_global_scales"] = tensors["gate_up_global_scales"].expand(-1, 2).contiguous()
        if module.has_bias:
            tensors[f"{ours}_bias"] = getattr(module, f"{name}_bias").detach()
        alternates = ours == "gate_up" and module.has_gate and not module.is_concatenated
        standard |= {key: gate_first(each) if alternates else each for key, each in tensors.items()}
    block = down.scaling.block if isinstance(down := quantized["down_proj"], Fp8) else None
    module.mx = MXExperts(standard, gating, module.down_proj.dtype, block, **options).train(module.training)
    for name in names + [f"{each}_bias" for each in names if module.has_bias]:
        delattr(module, name)
    # All layers share the model's config, and others may not be MX.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = IMPLEMENTATION


def detached(module: Any) -> dict[str, Any]:
    """What ``attach`` took, by the name of the parameter that it replaced."""
    standard = module.mx._saved()
    taken: dict[str, Any] = {}
    if module.has_gate and not module.is_concatenated:
        standard |= {name: interleave(each) for name, each in standard.items() if name.startswith("gate_up")}
    for ours, name in (("gate_up", "gate_up_proj" if module.has_gate else "up_proj"), ("down", "down_proj")):
        held = tuple(standard[ours + end] for end in _SUFFIXES if ours + end in standard)
        taken[name] = Fp8.of(held[0], held[1], module.mx.block) if module.mx.weights == "fp8" else held
        if module.has_bias:
            taken[f"{name}_bias"] = standard[f"{ours}_bias"].to(module.mx.dtype)
    return taken

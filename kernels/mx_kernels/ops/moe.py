"""The ``torch.ops.mx_kernels.fused_experts`` operator, and the public function that calls it."""

import torch
from torch import Tensor

from mx_kernels.backends import aligned
from mx_kernels.backends.experts import Layer, Routing
from mx_kernels.build import machine
from mx_kernels.ops import dense
from mx_kernels.ops.experts import ELEMENTS, Experts, problem_of
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats
from mx_kernels.spec import experts as reference
from mx_kernels.spec.formats import BLOCK, FOLDED

MAX_PAIRS = 1 << 24


def _check_indices(argument: str, indices: Tensor, x: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{argument} has dtype {indices.dtype}; expected torch.int32 or torch.int64")
    checks.same_device(argument, indices, "x", x)


def _check_routing(x: Tensor, routing: Routing) -> None:
    ids, weights, expert_map = routing
    _check_indices("topk_ids", ids, x)
    if ids.dim() != 2 or ids.shape[1] == 0:
        raise ValueError(f"topk_ids has shape {list(ids.shape)}; expected [tokens, top_k] with top_k of 1 or more")
    checks.shape("topk_ids", ids, (x.shape[0], ids.shape[1]))
    if isinstance(pairs := ids.numel(), int) and pairs > MAX_PAIRS:
        raise ValueError(f"topk_ids has {pairs} entries; the limit is {MAX_PAIRS}")
    checks.float_dtype("topk_weights", weights.dtype)
    checks.same_device("topk_weights", weights, "x", x)
    checks.shape("topk_weights", weights, tuple(ids.shape))
    if expert_map is not None:
        _check_indices("expert_map", expert_map, x)
        if expert_map.dim() != 1 or len(expert_map) == 0:
            raise ValueError(f"expert_map has shape {list(expert_map.shape)}; expected [global experts]")


def _check_experts(x: Tensor, experts: Experts) -> None:
    checks.float_dtype("x", x.dtype)
    if x.dim() != 2 or x.shape[1] != experts.hidden:
        raise ValueError(f"x has shape {list(x.shape)}; expected [tokens, {experts.hidden}]")
    formats.check_choice("format", experts.format, ELEMENTS)
    formats.check_choice("layout", experts.layout, (FOLDED,) if experts.format == "fp8" else (FOLDED, "row_major"))
    element, count, folded = ELEMENTS[experts.format], len(experts.gate_up), experts.layout == FOLDED
    for name, data, scales, n, k in (
        ("gate_up", experts.gate_up, experts.gate_up_scales, 2 * experts.intermediate, experts.hidden),
        ("down", experts.down, experts.down_scales, experts.hidden, experts.intermediate),
    ):
        checks.same_device(name, data, "x", x)
        checks.same_device(f"{name}_scales", scales, "x", x)
        checks.payload_dtype(data, element.name, name)
        if scales.dtype != (dtype := formats.scale_dtype(experts.layout)):
            raise TypeError(f"{name}_scales has dtype {scales.dtype}; expected {dtype}")
        checks.shape(
            name, data, (count, *(checks.tiled_shape(element, n, k) if folded else (n, k // element.per_byte)))
        )
        along_n = scales.shape[-1] if scales.shape[-1] in (1, 2) else n
        checks.shape(f"{name}_scales", scales, (count, along_n) if folded else (count, n, k // BLOCK))
    if experts.activation_scales is not None:
        checks.vector("activation_scales", experts.activation_scales, 2, "x", x)


def layer_of(x: Tensor, routing: Routing, experts: Experts, weight_on_input: bool, gating: reference.Gating) -> Layer:
    arch, options, expert_map = machine.device_arch(x.device), settings.from_json(experts.options), routing.expert_map
    return Layer(
        problem_of(arch, experts.format, experts.layout, experts.hidden, experts.intermediate, x.dtype, options),
        len(experts.gate_up),
        0 if expert_map is None else len(expert_map),
        routing.ids.shape[1],
        (experts.gate_up_scales.shape[1], experts.down_scales.shape[1]),
        experts.activation_scales is not None,
        weight_on_input,
        gating,
        (routing.ids.dtype, routing.weights.dtype, (routing.ids if expert_map is None else expert_map).dtype),
    )


def _fused_experts_fake(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, *rest: object
) -> Tensor:
    *fields, _, activation, limit, alpha, _ = rest
    _check_experts(x, Experts(*fields))  # type: ignore[arg-type]
    _check_routing(x, Routing(topk_ids, topk_weights, expert_map))
    dense._check_act(x, x, activation, limit, alpha)  # type: ignore[arg-type]
    return x.new_empty(x.shape)


def _fused_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    gate_up: Tensor,
    gate_up_scales: Tensor,
    down: Tensor,
    down_scales: Tensor,
    activation_scales: Tensor | None,
    format: str,
    layout: str,
    hidden: int,
    intermediate: int,
    options: str,
    weight_on_input: bool,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
) -> Tensor:
    """The arguments from ``gate_up`` to ``options`` are the fields of ``Experts``."""
    fields = (
        *(aligned(each) for each in (gate_up, gate_up_scales, down, down_scales)),
        None if activation_scales is None else aligned(activation_scales.float()),
        *(format, layout, hidden, intermediate, options),
    )
    gating = (activation, limit, alpha, beta)
    out = _fused_experts_fake(x, topk_ids, topk_weights, expert_map, *fields, weight_on_input, *gating)
    experts = Experts(*fields)  # type: ignore[arg-type]
    routing = Routing(
        topk_ids.contiguous(), topk_weights.contiguous(), None if expert_map is None else expert_map.contiguous()
    )
    layer = layer_of(x, routing, experts, weight_on_input, gating)
    if not runs_kernels(x):
        quantization = layer.problem.activations, experts.activation_scales
        return reference.fused_experts(
            x, topk_ids, topk_weights, experts.values, layer.experts, *quantization, expert_map, weight_on_input, gating
        )

    from mx_kernels.plan.pipeline import pipeline

    run = pipeline(layer, settings.from_json(options), x.device)
    if len(x):
        with torch.cuda.device(x.get_device()):
            run(aligned(x), routing, experts, out)
    return out


def runs_kernels(x: Tensor) -> bool:
    return x.is_cuda


operator = dense._inference_operator(_fused_experts, _fused_experts_fake)


def fused_experts(
    x: Tensor,
    experts: Experts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """Sends each row of ``x`` through the gated MLPs that ``topk_ids`` names, and adds the weighted results.

    ``expert_map`` gives the local index of each global expert, or -1. An id with no local expert adds nothing.
    ``weight_on_input`` multiplies an expert's input by the router's weight, and not its output. The last four
    arguments are those of ``act_mul_and_quant``.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"experts is a {type(experts).__name__}; pass the result of mx_kernels.prepare_experts")
    return operator(
        *(x, topk_ids, topk_weights, expert_map),
        *(experts.gate_up, experts.gate_up_scales, experts.down, experts.down_scales, experts.activation_scales),
        *(experts.format, experts.layout, experts.hidden, experts.intermediate, experts.options),
        *(weight_on_input, activation, limit, alpha, beta),
    )

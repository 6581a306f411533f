"""The operator that runs a layer of experts, and the public function that calls it."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mx_kernels.backends import aligned, on_device
from mx_kernels.backends.experts import Call, Layer
from mx_kernels.backends.hopper import experts as storage
from mx_kernels.backends.hopper.layout import scales_size, tiled_shape
from mx_kernels.build import machine
from mx_kernels.ops import dense
from mx_kernels.ops.experts import LAYOUTS, Experts, problem_of
from mx_kernels.plan import calls, dispatch
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, fp8, nvfp4
from mx_kernels.spec import experts as reference
from mx_kernels.spec.experts import SITU, Adapters, Gating
from mx_kernels.spec.formats import BLOCK, FOLDED, MIXED, NVFP4

MAX_PAIRS = 1 << 24
_like = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


def _check_indices(argument: str, indices: Tensor, x: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{argument} has dtype {indices.dtype}; expected torch.int32 or torch.int64")
    checks.same_device(argument, indices, "x", x)


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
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
    formats.check_choice("format", experts.format, formats.GEMM_FORMATS)
    formats.check_choice(
        "layout", layout := experts.layout, LAYOUTS if experts.activation_scales is None else (FOLDED,)
    )
    element, count, tiled = formats.GEMM_FORMATS[experts.format], len(experts.gate_up), layout != "row_major"
    for name, n, k in (("gate_up", experts.width, experts.hidden), ("down", experts.hidden, experts.intermediate)):
        data, scales, bias = (getattr(experts, name + suffix) for suffix in ("", "_scales", "_bias"))
        checks.same_device(name, data, "x", x)
        checks.same_device(f"{name}_scales", scales, "x", x)
        checks.payload_dtype(data, element.name, name)
        if scales.dtype != (dtype := torch.float32 if tiled or element.name not in formats.FORMATS else torch.uint8):
            raise TypeError(f"{name}_scales has dtype {scales.dtype}; expected {dtype}")
        plain = (nvfp4.joined_size(n, k),) if element == NVFP4 else (n, k // element.per_byte)
        checks.shape(name, data, (count, *(tiled_shape(element, n, k) if tiled else plain)))
        if tiled:
            own: tuple[int, ...] = (scales_size(n, k) if layout == FOLDED else storage.mixed_width(n, k, element),)
        elif element.name in formats.FP8_FORMATS:
            own = fp8.scale_shape(element, n, k)
        else:
            own = (n,) if element == NVFP4 else (n, k // BLOCK)
        checks.shape(f"{name}_scales", scales, (count, *own))
        if bias is not None:
            checks.same_device(f"{name}_bias", bias, "x", x)
            checks.shape(f"{name}_bias", bias, (count, n))
            if bias.dtype != torch.float32:
                raise TypeError(f"{name}_bias has dtype {bias.dtype}; expected torch.float32")
    if experts.activation_scales is not None:
        checks.vector("activation_scales", experts.activation_scales, 2, "x", x)


def _check_gating(x: Tensor, gating: Gating, gated: bool) -> None:
    formats.check_choice("activation", activation := gating.activation, reference.ACTIVATIONS)
    if gating.gated != gated:
        raise ValueError(f"activation={activation!r} needs experts that were prepared with gated={gating.gated}")
    if activation in formats.ACTIVATIONS:
        dense._check_act(x, x, *gating[:3])
    elif gating[1:4] != reference.SILU[1:4]:
        raise ValueError(f"limit, alpha and beta do not apply to activation={activation!r}")
    if activation != "situ" and gating.situ != SITU:
        raise ValueError(f"situ={gating.situ} applies to activation='situ' only, not to {activation!r}")
    if not all(size is None or 0 < size < torch.inf for size in gating.situ) or gating.situ[0] is None:
        raise ValueError(f"situ={gating.situ} is not two positive sizes, of which the second may be None")


def _situ(sizes: Any) -> tuple[float, float | None]:
    if not isinstance(sizes, tuple | list) or len(sizes) != 2:
        raise ValueError(f"situ={sizes!r} is not a pair of sizes, the gate's and up's")
    return sizes[0], sizes[1]


def _check(
    x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, expert_map: Tensor | None, gating: Gating
) -> None:
    _check_experts(x, experts)
    _check_routing(x, ids, weights, expert_map)
    _check_gating(x, gating, experts.gated)


def layer_of(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
    gating: Gating = reference.SILU,
    adapters: Adapters | None = None,
) -> Layer:
    """What a call's kernels are built for."""
    arch, options = machine.device_arch(x.device), settings.from_json(experts.options)
    form = experts.format, experts.layout, experts.hidden, experts.intermediate
    return Layer(
        **vars(problem_of(arch, *form, x.dtype, options, experts.gated, experts.activation_scales is not None)),
        experts=len(experts.gate_up),
        mapped=0 if expert_map is None else len(expert_map),
        top_k=ids.shape[1],
        weight_on_input=weight_on_input,
        gating=gating,
        routing_dtypes=(ids.dtype, weights.dtype, (ids if expert_map is None else expert_map).dtype),
        adapted=adapters is not None,
        interleaved_adapters=adapters is not None and adapters.interleaved,
    )


def runs_kernels(x: Tensor) -> bool:
    return x.is_cuda


def call_of(out: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Call:
    return Call(
        aligned(x),
        ids.contiguous(),
        weights.contiguous(),
        None if expert_map is None else expert_map.contiguous(),
        (experts.gate_up, experts.gate_up_scales, experts.gate_up_bias),
        (experts.down, experts.down_scales, experts.down_bias),
        experts.activation_scales,
        out,
    )


Run = Callable[..., None]
"""Takes the arguments of ``call_of``, and then the adapters if it was made for any. It fills ``out``."""


def _runner(
    x: Tensor,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    expert_map: Tensor | None,
    on_input: bool,
    gating: Gating,
    adapters: Adapters | None = None,
) -> Run:
    """Serves every call whose tensors have these shapes, types and devices."""
    if experts.layout == MIXED and runs_kernels(x):
        local = torch.empty(len(experts.down) if expert_map is None else len(expert_map), dtype=torch.int32)
        halves = (_runner(x, each, ids, weights, local, on_input, gating, adapters) for each in experts.halves())
        return _in_halves(*halves)
    layer = layer_of(x, experts, ids, weights, expert_map, on_input, gating, adapters)
    if not runs_kernels(x):

        def specified(
            out: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, expert_map: Any, *adapters: Adapters
        ) -> None:
            quantization, biases = (
                (layer.activations, experts.activation_scales),
                (experts.gate_up_bias, experts.down_bias),
            )
            given = x, ids, weights, experts.values, layer.experts, *quantization, expert_map, on_input, gating, biases
            out.copy_(reference.fused_experts(*given, experts.shifts, *adapters))

        return specified

    plan = dispatch.plan(layer, settings.from_json(experts.options), x.device)
    if len(x) == 0:
        return lambda *given: None
    launch: Any = plan.for_tokens(layer, len(x))
    if adapters:
        return on_device(x.device, lambda *given: launch(call_of(*given[:-1]), given[-1]))
    return on_device(x.device, lambda *given: launch(call_of(*given)))


def _in_halves(folded: Run, exact: Run) -> Run:
    """Each GEMM takes its own experts. Which those are is read on the device, since they may move or be reloaded."""

    def run(
        out: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, expert_map: Any, *adapters: Adapters
    ) -> None:
        flags, rest = storage.is_exact(experts.down_scales), torch.empty_like(out)
        if expert_map is None:
            local = torch.arange(len(flags), dtype=torch.int32, device=x.device)
        else:
            local = expert_map.clamp(-1, len(flags)).int()
            flags = flags[local.clamp(max=len(flags) - 1)]
        first, second = experts.halves()
        exact(rest, x, second, ids, weights, torch.where(flags, local, -1), *adapters)
        folded(out, x, first, ids, weights, torch.where(flags, -1, local), *adapters)
        out += rest

    return run


def _through_copies(run: Run) -> Run:
    """For experts or an output that the kernels cannot use where they lie."""

    def copying(out: Tensor, x: Tensor, experts: Experts, *routing: Any) -> None:
        tensors = {name: each for name, each in vars(experts).items() if isinstance(each, Tensor)}
        if experts.activation_scales is not None:
            tensors["activation_scales"] = experts.activation_scales.float()
        usable = replace(experts, **{name: aligned(each) for name, each in tensors.items()})  # type: ignore[arg-type]
        run(result := _like(x), x, usable, *routing)
        out.copy_(result)

    return copying


def _is_usable(tensor: Tensor | None) -> bool:
    """Whether the kernels can use it where it lies."""
    return tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0)


def _likes(*tensors: Tensor | None) -> list[object]:
    return [None if each is None else (each.shape, each.dtype, each.device) for each in tensors]


def _describe(experts: Experts) -> tuple[Any, ...]:
    """Whether the kernels can use them where they lie, and then all that a signature holds of them."""
    held = experts.gate_up, experts.gate_up_scales, experts.down, experts.down_scales
    more = experts.activation_scales, experts.gate_up_bias, experts.down_bias
    form = experts.format, experts.layout, experts.hidden, experts.intermediate, experts.gated, experts.options
    return all(map(_is_usable, (*held, *more))), *_likes(*held, *more), form


_described: weakref.WeakKeyDictionary[Experts, tuple[Any, ...]] = weakref.WeakKeyDictionary()


class BoundExperts:
    """``fused_experts`` for a caller that is inside an operator already.

    The experts are described once, and a call describes only its own tensors. So if a tensor of theirs moves,
    make a new ``Experts``.
    """

    def __init__(self, experts: Experts, weight_on_input: bool = False, gating: Gating = reference.SILU) -> None:
        described = _described.get(experts) or _described.setdefault(experts, _describe(experts))
        self.experts, self.weight_on_input, self.gating = experts, weight_on_input, gating
        self.is_usable, self.kind = described[0], (described, weight_on_input, gating)

    def signature(self, out: Tensor, x: Tensor, *routing: Tensor | None) -> tuple[object, ...]:
        return self.kind, settings.environment(self.experts.options), _is_usable(out), *_likes(out, x, *routing)

    def __call__(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None) -> None:
        """Fills ``out``, which may be ``x``."""
        experts, signature = self.experts, self.signature(out, x, ids, weights, expert_map)
        if (run := calls.find(signature)) is None:
            run = calls.remember(signature, self._bind(out, x, ids, weights, expert_map))
        run(out, x, experts, ids, weights, expert_map)

    def adapted(
        self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, adapters: Adapters
    ) -> None:
        """The same with LoRA."""
        signature = self.signature(out, x, ids, weights, expert_map, adapters.gate_up), adapters.interleaved
        if (run := calls.find(signature)) is None:
            checks.alike(
                "adapters.gate_up",
                adapters.gate_up,
                "gate_up's result",
                x.new_empty(1).expand(ids.numel(), self.experts.width),
            )
            run = calls.remember(signature, self._bind(out, x, ids, weights, expert_map, adapters))
        run(out, x, self.experts, ids, weights, expert_map, adapters._replace(gate_up=aligned(adapters.gate_up)))

    def _bind(
        self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *adapters: Adapters
    ) -> Run:
        _check(x, experts := self.experts, ids, weights, expert_map, self.gating)
        checks.alike("out", out, "x", x)
        run = _runner(x, experts, ids, weights, expert_map, self.weight_on_input, self.gating, *adapters)
        has_float_scales = getattr(experts.activation_scales, "dtype", torch.float32) == torch.float32
        return run if self.is_usable and _is_usable(out) and has_float_scales else _through_copies(run)


def _unpack(rest: tuple[Any, ...]) -> tuple[Experts, bool, Gating]:
    """The operator's arguments after the routing."""
    return Experts(*rest[:13]), rest[13], Gating(*rest[14:18], rest[18:])  # type: ignore[call-arg]


def _fake(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *rest: Any) -> Tensor:
    experts, _, gating = _unpack(rest)
    _check(x, experts, ids, weights, expert_map, gating)
    return x.new_empty(x.shape)


def _fused_experts(x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, *rest: Any) -> Tensor:
    BoundExperts(*_unpack(rest))(out := _like(x), x, ids, weights, expert_map)
    return out


_SCHEMA = (
    "(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? expert_map, Tensor gate_up, Tensor gate_up_scales, "
    "Tensor down, Tensor down_scales, Tensor? activation_scales, str format, str layout, SymInt hidden, "
    "SymInt intermediate, str options, Tensor? gate_up_bias, Tensor? down_bias, bool gated, bool weight_on_input, "
    "str activation, float? limit, float alpha, float beta, float situ_gate, float? situ_up) -> Tensor"
)
"""The arguments from ``gate_up`` to ``gated`` are the fields of ``Experts``."""
operator = dense._inference_operator(_fused_experts, _fake, _SCHEMA)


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
    situ: tuple[float, float | None] = SITU,
) -> Tensor:
    """Sends each row of ``x`` through the MLPs that ``topk_ids`` names, and adds the weighted results.

    ``expert_map`` gives the local index of each global expert, or -1. An id with no local expert adds nothing.
    ``weight_on_input`` multiplies an expert's input by the router's weight, and not its output.

    ``activation``, ``limit``, ``alpha`` and ``beta`` are those of ``act_mul_and_quant``. There are two more
    activations. "situ" is ``a tanh(gate / a) * sigmoid(gate) * b tanh(up / b)`` with ``situ=(a, b)``, where a ``b`` of
    None leaves up as it is. "relu2" is ``max(x, 0) ** 2``, for experts prepared with ``gated=False``.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"experts is a {type(experts).__name__}; pass the result of mx_kernels.prepare_experts")
    if dense.dispatcher_is_idle(x, topk_ids, topk_weights, expert_map, experts.gate_up):
        # The operator converts and checks a first call's arguments. It would double the host's time for the rest.
        bound = BoundExperts(experts, weight_on_input, Gating(activation, limit, alpha, beta, _situ(situ)))
        if run := calls.find(bound.signature(out := _like(x), x, topk_ids, topk_weights, expert_map)):
            run(out, x, experts, topk_ids, topk_weights, expert_map)
            return out
    return operator(
        *(x, topk_ids, topk_weights, expert_map),
        *(experts.gate_up, experts.gate_up_scales, experts.down, experts.down_scales, experts.activation_scales),
        *(experts.format, experts.layout, experts.hidden, experts.intermediate, experts.options),
        *(experts.gate_up_bias, experts.down_bias, experts.gated),
        *(weight_on_input, activation, limit, alpha, beta, *_situ(situ)),
    )

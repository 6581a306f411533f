"""Launches the steps of an expert layer that are not GEMMs."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor

from mx_kernels.backends.experts import Groups, Layer, Routing
from mx_kernels.backends.triton import launch, moe_kernels
from mx_kernels.backends.triton.launch import Launch, Variant
from mx_kernels.ops.experts import ELEMENTS
from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, SEGMENT, ceil_div
from mx_kernels.spec.reference import Quantized

_TYPES = {**launch.TYPES, torch.int32: "i32", torch.int64: "i64"}
_FEW_PAIRS = moe_kernels.FEW_PAIRS.value
_SORT_CHUNK, _SORT_LANES, _SUM_TILE = 4096, 512, 1024


def most_tiles(pairs: int, experts: int, tokens: int) -> int:
    """Each expert that has rows leaves at most one tile partly filled."""
    return (pairs + min(pairs, experts) * (tokens - 1)) // tokens


def _tile(layer: Layer, k: int) -> int:
    whole_row = max(256, triton.next_power_of_2(k))
    return whole_row if layer.format == "fp8" else min(whole_row, SEGMENT)


def _slots(layer: Layer, few: bool) -> int:
    """How many pairs share a program of the grouping. They have the same values unless the router weights them."""
    return 1 if few or layer.weight_on_input or layer.top_k > 16 else layer.top_k


def _rows(layer: Layer, few: bool) -> int:
    """How many rows share a program of the activation. Short rows would end faster than programs can start."""
    return 1 if few else ceil_div(1024, _tile(layer, layer.intermediate))


def variants(layer: Layer) -> dict[Hashable, Variant]:
    """Every step's kernel. A step that quantizes has two: few rows want short threads, for latency."""
    problem, step = layer.problem, functools.partial(Variant, dependent_launch=True)
    values, scales = (f"*{_TYPES[each]}:16" for each in (problem.out_dtype, formats.scale_dtype(problem.weight_layout)))
    ids, weights, expert_map = (f"*{_TYPES[dtype]}" for dtype in layer.routing_dtypes)
    lookup, counts = ("i32", ids, expert_map), (layer.experts, layer.mapped)
    sorting = ("*i32", "*i32", *lookup)

    def producer(kernel: Any, k: int, few: bool, more_types: tuple[str, ...], more: tuple[object, ...]) -> Variant:
        tile = _tile(layer, k)
        signature = ("*i32:16", scales, "*fp32", values, "*i32:16", *more_types)
        constants = (k, tile // BLOCK, problem.activations, problem.weight_layout, layer.per_tensor_activations)
        return step(kernel, signature, (*constants, *more), min(16, max(1, tile // (32 * (8 if few else 32)))))

    found: dict[Hashable, Variant] = {
        "sort": step(moe_kernels.mx_moe_sort, sorting, (*counts, _SORT_CHUNK, _SORT_LANES), 16)
    }
    grouping = (values, "*i32", "*fp32", weights, "i32", *sorting)
    for few in (False, True):
        slots = (*counts, layer.top_k, layer.weight_on_input, few, _slots(layer, few))
        gating = (*layer.gating, _rows(layer, few))
        found["group", few] = producer(moe_kernels.mx_moe_group, layer.hidden, few, grouping, slots)
        found["act", few] = producer(moe_kernels.mx_moe_act_mul_and_quant, layer.intermediate, few, (), gating)
    if layer.top_k > 1:
        constants = (layer.hidden, _SUM_TILE, *counts, layer.top_k)
        found["add"] = step(moe_kernels.mx_moe_add_parts, (values, values, *lookup), constants, 4)
    return found


class Steps:
    """One layer on one device."""

    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self.device = layer, device
        self.kernels = {name: launch.load(each, device) for name, each in variants(layer).items()}

    def _produce(self, run: Launch, rows: int, k: int, programs: int, given: Tensor | None, *more: object) -> Quantized:
        problem = self.layer.problem
        stored = formats.payload_format(ELEMENTS[problem.activations], problem.weight_layout)
        payload = torch.empty(rows, k // stored.per_byte, dtype=stored.dtype, device=self.device)
        shape, dtype = formats.scale_shape(problem.weight_layout, [rows], k), formats.scale_dtype(problem.weight_layout)
        scales = payload.new_empty(shape, dtype=dtype)
        grid = (programs * ceil_div(k, _tile(self.layer, k)), 1, 1)
        run(grid, payload, scales, scales if given is None else given, *more)
        return payload, scales

    @staticmethod
    def _lookup(routing: Routing) -> tuple[int, Tensor, Tensor]:
        return routing.ids.numel(), routing.ids, routing.ids if routing.expert_map is None else routing.expert_map

    def group(
        self, x: Tensor, routing: Routing, given_scales: Tensor | None, tokens: int, out: Tensor
    ) -> tuple[Quantized, Groups]:
        """The quantized rows, in tiles of ``tokens``."""
        pairs, experts = routing.ids.numel(), self.layer.experts
        table = x.new_empty(1 + most_tiles(pairs, experts, tokens), 4, dtype=torch.int32)
        groups = Groups(table, table.new_empty(pairs), table.new_empty(pairs, dtype=torch.float32))
        few, order = pairs <= _FEW_PAIRS, (table, table)
        if not few:
            order = table.new_empty(pairs), table.new_empty(experts)
            self.kernels["sort"]((experts, 1, 1), *order, *self._lookup(routing))
        arguments = x, table, out, groups.pairs, groups.factors, routing.weights, tokens, *order, *self._lookup(routing)
        run, programs = self.kernels["group", few], 1 + pairs // _slots(self.layer, few)
        return self._produce(run, pairs, self.layer.hidden, programs, given_scales, *arguments), groups

    def act_mul_and_quant(self, gate_up: Tensor, groups: Groups, given_scales: Tensor | None) -> Quantized:
        rows, few = len(gate_up), len(gate_up) <= _FEW_PAIRS
        run, programs = self.kernels["act", few], ceil_div(rows, _rows(self.layer, few))
        return self._produce(run, rows, self.layer.intermediate, programs, given_scales, gate_up, groups.table)

    def add_parts(self, parts: Tensor, routing: Routing, out: Tensor) -> None:
        grid = (len(out) * ceil_div(self.layer.hidden, _SUM_TILE), 1, 1)
        self.kernels["add"](grid, out, parts, *self._lookup(routing))

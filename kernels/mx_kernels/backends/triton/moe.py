"""Launches the steps of an expert layer that are not GEMMs."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton

from mx_kernels.backends.experts import Call, Layer, Scratch
from mx_kernels.backends.hopper.layout import shifts_offset
from mx_kernels.backends.triton import launch, moe_kernels, sort_kernels
from mx_kernels.backends.triton.launch import Variant
from mx_kernels.spec import formats
from mx_kernels.spec.formats import BLOCK, SEGMENT, ceil_div

_TYPES = {**launch.TYPES, torch.int32: "i32", torch.int64: "i64"}
_FEW_PAIRS = moe_kernels.FEW_PAIRS.value
_SORT_CHUNK, _SORT_LANES, _SUM_TILE = 4096, 512, 1024
_COUNT_CHUNK, _BINS = 1024, range(128, 1025)
_COUNTED_PAIRS = range(1 << 14, (1 << 18) + 1)
"""With 64 to 1,023 experts these are sorted by counting. Fewer do not repay its second launch, and more make its
tallies too long."""


def _tile(k: int) -> int:
    return min(max(256, triton.next_power_of_2(k)), SEGMENT)


def _slots(layer: Layer, few: bool) -> int:
    """How many pairs share a program of the grouping. They have the same values unless the router weights them."""
    return 1 if few or layer.weight_on_input or layer.top_k > 16 else layer.top_k


def _rows(layer: Layer, few: bool, activated: bool) -> int:
    """How many rows share a program of the activation. Short rows would end faster than programs can start."""
    return 1 if few else ceil_div(2048 if activated else 1024, _tile(layer.intermediate))


def variants(layer: Layer, activated: bool = False) -> dict[Hashable, Variant]:
    """Every step's kernel. A step that quantizes has two: few rows want short threads, for latency.

    ``activated`` adds those that follow a gate_up which has applied the activation.
    """
    step = functools.partial(Variant, dependent_launch=True)
    values, scales = (f"*{_TYPES[each]}:16" for each in (layer.out_dtype, formats.scale_dtype(layer.weight_layout)))
    ids, weights, expert_map = (f"*{_TYPES[dtype]}" for dtype in layer.routing_dtypes)
    lookup, counts = ("i32", ids, expert_map), (layer.experts, layer.mapped)
    sorting, shifts = ("*i32", "*i32", *lookup), ("*u8:16", "i64:16")

    def producer(
        kernel: Any, k: int, few: bool, more_types: tuple[str, ...], more: tuple[object, ...], absent: int = 0
    ) -> Variant:
        """The ``absent`` arguments after the signature are None."""
        tile = _tile(k)
        signature = ("*i32:16", scales, "*fp32", values, "*i32:16", "*i32", *shifts, *more_types)
        constants = (*[None] * absent, k, tile // BLOCK, layer.activations, layer.weight_layout)
        return step(kernel, signature, (*constants, *more), min(16, max(1, tile // (32 * (8 if few else 32)))))

    found: dict[Hashable, Variant] = {
        "sort": step(sort_kernels.mx_moe_sort, sorting, (*counts, _SORT_CHUNK, _SORT_LANES), 16)
    }
    if (bins := triton.next_power_of_2(layer.experts + 1)) in _BINS:
        found["count"] = step(sort_kernels.mx_moe_count, ("*i32:16", *lookup), (*counts, _COUNT_CHUNK, bins), 16)
        found["rank"] = step(sort_kernels.mx_moe_rank, ("*i32:16", *sorting), (*counts, _COUNT_CHUNK, bins), 8)
    grouping = (*shifts, values, "*i32", "*fp32", weights, "i32", *sorting)
    adapters = ("*i32", values, values) if layer.adapted else ()
    for few in (False, True):
        slots = (layer.intermediate, *counts, layer.top_k, layer.weight_on_input, few, _slots(layer, few))
        found["group", few] = producer(moe_kernels.mx_moe_group, layer.hidden, few, grouping, slots)
        for done in {False, activated}:
            gating = (None if done else layer.gating.activation, *layer.gating[1:4], *layer.gating.situ)
            constants = (*gating, _rows(layer, few, done), layer.interleaved_adapters)
            found["act", few, done] = producer(
                moe_kernels.mx_moe_activate, layer.intermediate, few, adapters, constants, 3 - len(adapters)
            )
    sizes = (layer.hidden, _SUM_TILE, *counts, layer.top_k)
    found["add"] = step(moe_kernels.mx_moe_add_parts, (values, values, weights, "i32", *lookup), sizes, 4)
    return found


class Steps:
    """One layer on one device."""

    def __init__(self, layer: Layer, device: torch.device, activated: bool = False) -> None:
        self.layer = layer
        self.kernels = {name: launch.load(each, device) for name, each in variants(layer, activated).items()}
        self.slots = [_slots(layer, few) for few in (False, True)]
        self.rows = [[_rows(layer, few, done) for done in (False, True)] for few in (False, True)]
        self.hidden_tiles, self.inner_tiles = (ceil_div(k, _tile(k)) for k in (layer.k, layer.intermediate))
        self.offsets = [shifts_offset(layer.shape(down)[0]) for down in (False, True)]

    @staticmethod
    def _lookup(call: Call) -> tuple[int, int, int]:
        ids = call.ids.data_ptr()
        return call.ids.numel(), ids, ids if call.expert_map is None else call.expert_map.data_ptr()

    @staticmethod
    def _quantized(call: Call, scratch: Scratch) -> tuple[int, int, int]:
        given = call.activation_scales
        return scratch.payload, scratch.scales, scratch.scales if given is None else given.data_ptr()

    def _shifts(self, call: Call, down: bool) -> tuple[int, int]:
        """The address of the first expert's shifts, and the bytes from each expert's to the next's."""
        if not self.layer.has_shifts:
            return 0, 0
        scales = (call.down if down else call.gate_up)[1]
        return scales.data_ptr() + self.offsets[down], 4 * scales.stride(0)

    def sort(self, call: Call, scratch: Scratch) -> None:
        """Fills ``rows`` and ``counts``. The tallies borrow the room of the results."""
        lookup = self._lookup(call)
        if lookup[0] in _COUNTED_PAIRS and "count" in self.kernels:
            grid = (ceil_div(lookup[0], _COUNT_CHUNK), 1, 1)
            self.kernels["count"](grid, scratch.results, *lookup)
            self.kernels["rank"](grid, scratch.results, scratch.rows, scratch.counts, *lookup)
        else:
            self.kernels["sort"]((self.layer.experts, 1, 1), scratch.rows, scratch.counts, *lookup)

    def group(self, call: Call, scratch: Scratch, tile_tokens: int) -> None:
        """Fills the table, and quantizes each token into its rows."""
        sorting = scratch.rows, scratch.counts, *self._lookup(call)
        if not (few := sorting[2] <= _FEW_PAIRS):
            self.sort(call, scratch)
        self.kernels["group", few](
            ((1 + sorting[2] // self.slots[few]) * self.hidden_tiles, 1, 1),
            *self._quantized(call, scratch),
            *(call.x.data_ptr(), scratch.table, scratch.shifted, *self._shifts(call, False), *self._shifts(call, True)),
            *(call.out.data_ptr(), scratch.pairs, scratch.factors),
            *(call.weights.data_ptr(), tile_tokens, *sorting),
        )

    def activate(self, call: Call, scratch: Scratch, done: bool, *adapters: int) -> None:
        """Quantizes gate_up's results, after the activation unless that is ``done``.

        An adapted layer gives the addresses of the kernel's ``row_pairs``, ``added`` and ``inner``.
        """
        few = (pairs := call.ids.numel()) <= _FEW_PAIRS
        grid = (ceil_div(pairs, self.rows[few][done]) * self.inner_tiles, 1, 1)
        given = scratch.results, scratch.table, scratch.shifted, *self._shifts(call, True)
        self.kernels["act", few, done](grid, *self._quantized(call, scratch), *given, *adapters)

    def add_parts(self, call: Call, scratch: Scratch, weigh: bool) -> None:
        """With ``weigh`` it applies the router's weights, which down has then left out."""
        grid = (call.x.shape[0] * ceil_div(self.layer.k, _SUM_TILE), 1, 1)
        self.kernels["add"](
            grid, call.out.data_ptr(), scratch.results, call.weights.data_ptr(), int(weigh), *self._lookup(call)
        )

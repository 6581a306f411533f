"""Runs a layer of experts: the steps in order, around the two GEMMs of a grouped backend."""

import abc
import functools
import itertools
from collections.abc import Collection
from typing import Any

import torch

from mx_kernels.backends.experts import Call, Layer, Matrix, Scratch, most_tiles
from mx_kernels.backends.triton.moe import Steps
from mx_kernels.spec import formats
from mx_kernels.spec.experts import Adapters


class Pipeline(abc.ABC):
    """One layer on one device. Each of a subclass's tiles has ``tokens``.

    ``activating`` holds the tiles with which gate_up applies the activation itself.
    """

    def __init__(self, layer: Layer, device: torch.device, activating: Collection[Any] = ()) -> None:
        self.problem, self.device, self.activating = layer, device, activating
        self.steps = Steps(layer, device, bool(activating))
        self.offsets = functools.lru_cache(maxsize=1024)(self._offsets)

    @abc.abstractmethod
    def multiply(self, tile: Any, down: bool, matrix: Matrix, scratch: Scratch, rows: int, out: int) -> None:
        """Gate_up keeps the rows' order. Down writes in the pairs' order, and applies the factors if it has no bias."""

    def _offsets(self, pairs: int, tile_tokens: int) -> list[int]:
        """Those of the fields of ``Scratch``, and the size of all."""
        layer, layout = self.problem, self.problem.weight_layout
        k = max(layer.hidden, layer.intermediate)
        scales = formats.scale_shape(layout, [], k)[0] * formats.scale_dtype(layout).itemsize
        table, numbers = 16 * (1 + most_tiles(pairs, layer.experts, tile_tokens)), 4 * pairs
        results = max(layer.n, layer.hidden) * layer.out_dtype.itemsize
        sizes = table, *[numbers] * 4, 4 * layer.experts, pairs * scales, pairs * k, pairs * results
        return [0, *itertools.accumulate(formats.round_up(size, 512) for size in sizes)]

    def allocate(self, pairs: int, tile: Any) -> tuple[torch.Tensor, Scratch]:
        *offsets, size = self.offsets(pairs, tile.tokens)
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        start = memory.data_ptr()
        return memory, Scratch(*[start + offset for offset in offsets])

    def run(self, tile: Any, call: Call, adapters: Adapters | None = None) -> None:
        if adapters:
            return self._run_adapted(tile, call, adapters)
        steps, pairs, biased = self.steps, call.ids.numel(), call.down[2] is not None
        summed = biased or self.problem.top_k > 1
        _memory, scratch = self.allocate(pairs, tile)
        steps.group(call, scratch, tile.tokens)
        self.multiply(tile, False, call.gate_up, scratch, pairs, scratch.results)
        steps.activate(call, scratch, tile in self.activating)
        self.multiply(tile, True, call.down, scratch, pairs, scratch.results if summed else call.out.data_ptr())
        if summed:
            steps.add_parts(call, scratch, biased and not self.problem.weight_on_input)

    def _run_adapted(self, tile: Any, call: Call, adapters: Adapters) -> None:
        """Down's results are always summed apart, so that the sum leaves out the pairs which have no expert."""
        steps, pairs, layer = self.steps, call.ids.numel(), self.problem
        weighs_sum = call.down[2] is not None and not layer.weight_on_input
        factors = torch.ones_like(call.weights) if weighs_sum or layer.weight_on_input else call.weights
        inner, parts = call.x.new_empty(pairs, layer.intermediate), call.x.new_empty(*call.ids.shape, layer.hidden)
        _memory, scratch = self.allocate(pairs, tile)
        steps.group(call, scratch, tile.tokens)
        self.multiply(tile, False, call.gate_up, scratch, pairs, scratch.results)
        steps.activate(call, scratch, False, scratch.pairs, adapters.gate_up.data_ptr(), inner.data_ptr())
        self.multiply(tile, True, call.down, scratch, pairs, parts.data_ptr())
        adapters.add_down(inner, factors, parts)
        steps.add_parts(call, scratch._replace(results=parts.data_ptr()), weighs_sum)

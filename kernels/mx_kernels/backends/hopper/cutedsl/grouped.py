"""The low-M Hopper kernels of ``device/experts.py``, as the backend of experts. Here M is the number of tokens."""

import ctypes
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mx_kernels.backends import DTYPE_CODES, Problem, Settings, stream_getter
from mx_kernels.backends.experts import Call, Layer
from mx_kernels.backends.hopper.cutedsl import library, tiles
from mx_kernels.backends.hopper.cutedsl.policies import Policy
from mx_kernels.backends.hopper.layout import TILE_N
from mx_kernels.build import jit
from mx_kernels.spec.formats import ceil_div

_CLUSTER = 8


class Stream(NamedTuple):
    """How one of the two GEMMs reads its weights. The first three fields are those of a dense tile."""

    split: int
    stages: int
    prefetch: int
    trigger: int
    """When the next kernel may start: 0 is as early as is safe, and 2 is after the products. 1 is after gate_up's
    last fetch, or after down's wait."""


@dataclass(frozen=True)
class Tile:
    gate_up: Stream
    down: Stream


class Rule(NamedTuple):
    policy: Policy
    trigger: int


def rules_of(format: str) -> tuple[Rule, Rule]:
    """Gate_up's and down's, as they were fastest in whole decode layers. Gate_up has room for three stages."""
    gate_up = Policy(blocks_per_sm=3, kib=32 if format.endswith("fp4") else 54, prefetch=0)
    return Rule(gate_up, trigger=0), Rule(Policy(blocks_per_sm=6, kib=26, prefetch=0), trigger=1)


def _slots(layer: Layer, down: bool) -> int:
    """The pairs that share a cluster."""
    return layer.top_k if down else 1


def shared_bytes(layer: Layer, down: bool, split: int, stages: int) -> int:
    fixed = tiles.fixed_bytes(_slots(layer, down) * split, tiles.TOKENS[0])
    return fixed + tiles.held_bytes(layer.shape(down)[1], split, 1) + stages * tiles.stage_bytes(layer.format)


def stream_of(layer: Layer, down: bool, tokens: int, sms: int, rule: Rule) -> Stream:
    (n, k), policy = layer.shape(down), rule.policy
    # With an expert map, only this rank's share of the pairs has work.
    busy = ceil_div(n, TILE_N) * ceil_div(tokens * layer.top_k * layer.experts, layer.mapped or layer.experts)
    steps, most = tiles.steps_of(k), _CLUSTER // _slots(layer, down)
    split = max(1, min(most, int(policy.blocks_per_sm * sms) // busy, ceil_div(steps, 2)))
    room = (policy.kib * 1024 - shared_bytes(layer, down, split, 0)) // tiles.stage_bytes(layer.format)
    return Stream(split, min(max(2, room), ceil_div(steps, split)), policy.prefetch, rule.trigger)


def default(layer: Layer, tokens: int, sms: int, rules: tuple[Rule, Rule] | None = None) -> Tile:
    both = enumerate(rules or rules_of(layer.format))
    return Tile(*(stream_of(layer, bool(down), tokens, sms, rule) for down, rule in both))


def builds(problem: Problem) -> list[jit.Build]:
    return [library.build("experts", problem.weights.removesuffix("-experts"), problem.out_dtype, experts=True)]


class Gemm:
    """One layer on one device."""

    def __init__(self, layer: Layer, options: Settings, device: torch.device) -> None:
        self.problem, self.device, self.stream = layer, device, stream_getter(device)
        self.sms = torch.cuda.get_device_properties(device).multi_processor_count
        (self.kernel,) = map(library.load, jit.ensure(builds(layer), options.cache_dir))
        self.constants = functools.cache(self._constants)

    def default(self, m: int) -> Tile:
        return default(self.problem, m, self.sms)

    def _constants(self, tile: Tile) -> tuple[float, ...]:
        """The kernels' arguments after ``tokens``."""
        layer, (ids, weights, expert_map) = self.problem, self.problem.routing_dtypes
        kinds = ids.itemsize, expert_map.itemsize, DTYPE_CODES[weights]
        routing = *kinds, layer.experts, layer.mapped, layer.top_k, int(layer.weight_on_input)
        gate = *library.gate_arguments(layer.gating), *(float(size or 0) for size in layer.gating.situ)
        first = *tile.gate_up, shared_bytes(layer, False, *tile.gate_up[:2])
        second = *tile.down, shared_bytes(layer, True, *tile.down[:2])
        return *routing, layer.n, layer.hidden, layer.intermediate, *gate, *first, *second

    def run(self, tile: Tile, call: Call) -> None:
        x, ids, weights, expert_map, (gate_up, first_scales, first_bias), (down, scales, bias), _, out = call
        inner = x.new_empty(ids.numel() * self.problem.intermediate)
        self.kernel(
            *(x.data_ptr(), inner.data_ptr(), out.data_ptr()),
            *(ids.data_ptr(), 0 if expert_map is None else expert_map.data_ptr(), weights.data_ptr()),
            *(gate_up.data_ptr(), first_scales.data_ptr(), 0 if first_bias is None else first_bias.data_ptr()),
            first_scales.stride(0),
            *(down.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr(), scales.stride(0)),
            *(x.shape[0], *self.constants(tile), ctypes.c_void_p(self.stream())),
        )

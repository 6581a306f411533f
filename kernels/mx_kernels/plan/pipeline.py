"""Runs a layer on a GPU: chooses the grouped GEMM by tokens per expert, and launches the steps in order."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from mx_kernels.backends import Tunable
from mx_kernels.backends.experts import GroupedOperands, Layer, Routing
from mx_kernels.backends.triton.moe import Steps
from mx_kernels.ops.experts import Experts
from mx_kernels.plan import dispatch, tuning
from mx_kernels.plan.options import Options
from mx_kernels.spec.formats import ceil_div

_MODULES = {"triton": "triton.grouped", "cutlass": "hopper.cutlass.grouped"}


def load_gemm(name: str, layer: Layer, options: Options, device: torch.device) -> Tunable:
    """Both GEMMs of a layer. Their M is the mean tokens an expert, and each of their tiles has ``tokens``."""
    return importlib.import_module(f"mx_kernels.backends.{_MODULES[name]}").Gemm(layer, options, device)


class Pipeline:
    """Builds every kernel that any number of tokens needs, so that running never compiles or synchronises."""

    def __init__(self, layer: Layer, options: Options, device: torch.device) -> None:
        self.layer, self.buckets = layer, dispatch.buckets(layer.problem, options)
        self.steps = Steps(layer, device)
        names = [each.name for each in self.buckets.reached]
        self.gemms = {name: load_gemm(name, layer, options, device) for name in names}
        self.tiles = {name: tuning.tile_chooser(gemm, options, name) for name, gemm in self.gemms.items()}

    def tokens_per_expert(self, tokens: int) -> int:
        """The mean, rounded up. The real counts are known only on the device."""
        return ceil_div(tokens * self.layer.top_k, self.layer.mapped or self.layer.experts)

    def __call__(self, x: Tensor, routing: Routing, experts: Experts, out: Tensor) -> None:
        m = self.tokens_per_expert(len(x))
        name = self.buckets.at(m).name
        self.run(self.gemms[name], self.tiles[name](m), x, routing, experts, out)

    def run(self, gemm: Tunable, tile: Any, x: Tensor, routing: Routing, experts: Experts, out: Tensor) -> None:
        layer, steps, pairs = self.layer, self.steps, routing.ids.numel()
        quantized, groups = steps.group(x, routing, experts.activation_scales, tile.tokens, out)
        gate_up = x.new_empty(pairs, 2 * layer.intermediate)
        gemm.run(tile, GroupedOperands(False, *quantized, experts.gate_up, experts.gate_up_scales, groups, gate_up))
        quantized = steps.act_mul_and_quant(gate_up, groups, experts.activation_scales)
        del gate_up
        parts = out if layer.top_k == 1 else x.new_empty(pairs, layer.hidden)
        gemm.run(tile, GroupedOperands(True, *quantized, experts.down, experts.down_scales, groups, parts))
        if parts is not out:
            steps.add_parts(parts, routing, out)


pipeline = functools.cache(Pipeline)

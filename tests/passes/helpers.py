"""Graphs captured from Inductor's real pipeline and run without generated code, and models to capture."""

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn

import fusion_passes
import mx_kernels as mx
from fusion_passes import inspection
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.graph import arguments
from fusion_passes.report import Report

K = 64


def fused(model, *inputs, dynamic=False, **options):
    """The graph after the pass, and the report."""
    graph = fusion_passes.capture(model, *inputs, dynamic=dynamic)
    return graph, fusion_passes.fuse(graph, **options)


class Captured:
    """``model`` after the pass and Inductor's later ones, traced as often as its inputs need.

    Each compilation adds to ``graphs`` and ``report``, and must add no guard.
    """

    def __init__(self, model, dynamic=None, fusion=None, **options):
        self.fusion, self.graphs, self.report = fusion or FusionPass(**options), [], Report()
        self.call = torch.compile(model, backend=self.compile, dynamic=dynamic, fullgraph=True)

    def run_pass(self, graph):
        shape_env = torch._guards.detect_fake_mode().shape_env
        guards = list(shape_env.guards)
        report = self.fusion.run(graph)
        graph.lint()
        assert shape_env.guards == guards
        self.fusion.finish(graph, report)
        self.report.extend(report)

    def keep(self, module):
        self.graphs.append(module)
        return make_boxed_func(module)

    def compile(self, module, inputs):
        return inspection.through_post_grad(module, inputs, self.run_pass, self.keep)

    def __call__(self, *inputs, **keywords):
        return self.call(*inputs, **keywords)

    def calls(self, operator):
        return [arguments(node) for module in self.graphs for node in module.graph.nodes if node.target is operator]

    def operators(self):
        """The names of the operators that are left, but for views and size arithmetic."""
        targets = (node.target for module in self.graphs for node in module.graph.nodes)
        operators = (each for each in targets if isinstance(each, torch._ops.OpOverload) and not each.is_view)
        return [name for each in operators if (name := each.__name__.partition(".")[0]) != "sym_size"]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def quantize(x, format="mxfp8"):
    return mx.quantize(x, format)


def assert_same_bytes(got, expected):
    for left, right in zip(got, expected, strict=True):
        assert (left.shape, left.dtype) == (right.shape, right.dtype)
        assert torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (left, right)))


def error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def linear(k, n, weights="mxfp8", activations=None, bias=False, dtype=torch.bfloat16, device="cpu", **options):
    return mx.MXLinear.from_linear(nn.Linear(k, n, bias, device, dtype), weights, activations, **options)


class MLP(nn.Module):
    def __init__(self, hidden=K, intermediate=128, **layer):
        super().__init__()
        self.gate_up, self.down = linear(hidden, 2 * intermediate, **layer), linear(intermediate, hidden, **layer)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def oracle(self, x):
        """The unfused layers, with the product rounded once."""
        gate, up = self.gate_up(x).float().chunk(2, -1)
        return self.down((F.silu(gate) * up).to(x.dtype))

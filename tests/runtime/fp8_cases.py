"""Tests of the kernels that read FP8 weights. Each runs interpreted and on a GPU, by its fixtures."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import mx_kernels as mx
from benchmarks.experts.layers import Recipe, Shape, random_tokens
from mx_kernels.backends import Operands, Problem
from mx_kernels.backends.triton import gemm
from mx_kernels.ops import experts as expert_ops
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.plan.options import Options
from mx_kernels.spec import experts as reference
from mx_kernels.spec.formats import FOLDED, MIXED
from tests.moe.cases import SMALL, assert_matches, check_each_gemm, forced
from tests.runtime.data import row_error, varied

W8A8 = Recipe("mxfp8")
BLOCKS = {"fp8": None, "fp8_block": (8, 128)}
"""The finest that each format holds, so that a misplaced scale shows."""
formats = pytest.mark.parametrize("format", BLOCKS)


def quantized(weight, block):
    """A matrix as a checkpoint has it, with a scale for each block or each row, and its exact values."""
    (n, k), (rows, columns) = weight.shape, block or (1, weight.shape[1])
    sizes = F.pad(weight.float().abs(), (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns))
    scales = sizes.unflatten(0, (-1, rows)).amax((1, 3)) / 448
    scales = torch.where(scales > 0, scales, 1)
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    payload = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    return payload, scales, payload.double() * each


def patchy(n, k, device="cpu"):
    """Gaussian, with another size for every 8 rows and 128 columns."""
    sizes = 2 ** (3 * torch.rand(n // 8 + 1, k // 128 + 1, device=device) - 2)
    return torch.randn(n, k, device=device) * sizes.repeat_interleave(8, 0).repeat_interleave(128, 1)[:n, :k] / k**0.5


@dataclass
class Stack:
    """A layer of FP8 experts, from each one's gate, up and down."""

    shape: Shape
    block: object
    matrices: list
    activations = "mxfp8"

    @classmethod
    def random(cls, shape, block, device, draw=patchy):
        sizes = [(shape.intermediate, shape.hidden)] * (1 + shape.gating.gated) + [(shape.hidden, shape.intermediate)]
        return cls(shape, block, [[draw(*each).to(device) for each in sizes] for _ in range(shape.experts)])

    def stored(self, expert):
        *first, down = (quantized(each, self.block) for each in self.matrices[expert])
        return [torch.cat(each) for each in zip(*first, strict=True)], down

    def prepare(self, layout=None, **more):
        stored = [self.stored(expert) for expert in range(self.shape.experts)]
        tensors = [torch.stack([each[down][part] for each in stored]) for down in (0, 1) for part in (0, 1)]
        more = {"block": self.block, "gated": self.shape.gating.gated, **more}
        return expert_ops.prepare_in_layout(layout, *tensors, "fp8", **more)

    def values(self, expert):
        return tuple(each[2] for each in self.stored(expert))

    def spoil(self, expert):
        """Rests an expert's output on one huge row."""
        self.matrices[expert][-1][0] *= 2.0**12

    def expected(self, x, ids, weights, **more):
        return reference.fused_experts(x, ids, weights, self.values, self.shape.experts, "mxfp8", **more)


class TestTriton:
    @formats
    @pytest.mark.parametrize("layout", ["row_major", FOLDED])
    @pytest.mark.parametrize(("n", "k"), [(136, 416), (11, 2048 + 32)])
    def test_a_small_dense_gemm_is_exact(self, device, format, layout, n, k):
        (*given, values), bias = quantized(patchy(n, k, device), BLOCKS[format]), torch.randn(n, device=device)
        weight = prepare_in_layout(layout, *given, "fp8", block=BLOCKS[format], dummy=True)
        problem = Problem("sm_90", format, "mxfp8", n, k, layout, torch.float32)
        launch = gemm.prepare(problem, Options(), device, "triton")
        for m in (1, 17, 257) if device.type == "cuda" else (2,):
            x, out = mx.quantize(varied(m, k, spread=2).to(device), "mxfp8"), bias.new_full((m, n), torch.nan)
            launch(Operands(*x, "row_major", weight.data, weight.scales, layout, bias, out))
            assert row_error(out, mx.dequantize(*x, "mxfp8").double() @ values.T + bias) < 1e-5

    @formats
    def test_small_row_major_experts(self, device, token_counts, tiles_of, format):
        stack, batch = Stack.random(SMALL, BLOCKS[format], device), random_tokens(token_counts[0], SMALL, device)
        check_each_gemm(stack, stack.prepare("row_major"), "triton", *batch, tiles_of)


class TestExperts:
    def test_small_gemms_with_block_scales_in_every_tile(self, device, backend, token_counts, tiles_of):
        shape = Shape(experts=3, top_k=2, hidden=160, intermediate=160)
        stack, batch = Stack.random(shape, (8, 128), device), random_tokens(token_counts[0], shape, device)
        check_each_gemm(stack, stack.prepare(FOLDED), backend, *batch, tiles_of)

    @formats
    @pytest.mark.parametrize("layout", [FOLDED, MIXED])
    def test_a_small_layer_matches_the_reference(self, device, backend, token_counts, format, layout):
        stack = Stack.random(SMALL, BLOCKS[format], device)
        batches = [random_tokens(tokens, SMALL, device) for tokens in token_counts]
        if layout == MIXED:
            stack.spoil(int(batches[0][1][0, 0]))
        experts = stack.prepare()
        assert (experts.format, experts.layout) == (format, layout)
        for x, ids, weights in batches:
            out = mx.fused_experts(x, experts if layout == MIXED else forced(experts, backend), ids, weights)
            assert_matches(out[:, 1:], stack.expected(x, ids, weights)[:, 1:], W8A8)

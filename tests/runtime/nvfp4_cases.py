"""Tests of the kernels that read NVFP4. Each runs interpreted and on a GPU, by its fixtures."""

from dataclasses import dataclass

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Recipe, Shape, random_tokens
from mx_kernels.backends import Operands, Problem
from mx_kernels.backends.hopper import folding, packing
from mx_kernels.backends.triton import expand, gemm
from mx_kernels.ops import experts as expert_ops
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.plan.options import Options
from mx_kernels.spec import experts as reference
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import FOLDED, MIXED, weight_format
from tests.moe.cases import SMALL, assert_matches, check_each_gemm, forced
from tests.runtime.data import assert_same_bytes, row_error, varied

W4A8 = Recipe("mxfp4")


def random_weight(*shape, device="cpu", scales=(40, 127)):
    """Every code and every mantissa of a scale, with another global scale in each row. ``scales`` are e4m3 bytes."""
    *rows, k = shape
    payload = torch.randint(0, 256, (*rows, k // 2), dtype=torch.uint8, device=device)
    block_scales = torch.randint(*scales, (*rows, k // 16), dtype=torch.uint8, device=device).view(nvfp4.SCALE_DTYPE)
    return payload, block_scales, (torch.rand(rows, device=device) + 0.5) / (300 * k**0.5)


def values_in(layout, *weight):
    return nvfp4.rounded(*weight) if layout == FOLDED else nvfp4.dequantize(*weight, torch.float64)


@dataclass
class Stack:
    """A layer of NVFP4 experts, whose ``exact`` ones are not folded."""

    shape: Shape
    matrices: list
    exact: object = ()
    activations = "mxfp8"

    @classmethod
    def random(cls, shape, device):
        sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
        return cls(shape, [random_weight(shape.experts, *each, device=device) for each in sizes])

    def prepare(self, layout=None, **more):
        (*gate_up, first), (*down, second) = self.matrices
        overall = {"gate_up_global_scales": first, "down_global_scales": second}
        return expert_ops.prepare_in_layout(layout, *gate_up, *down, "nvfp4", **overall, **more)

    def values(self, expert):
        layout = "row_major" if expert in self.exact else FOLDED
        return tuple(values_in(layout, *(each[expert] for each in matrix)) for matrix in self.matrices)

    def spoil(self, expert):
        """Puts most of one of an expert's rows far under the window."""
        self.matrices[0][1][expert, 0, 2:], self.matrices[0][1][expert, 0, :2] = 2.0**-9, 448
        self.exact = (expert,)

    def expected(self, x, ids, weights, **more):
        return reference.fused_experts(x, ids, weights, self.values, self.shape.experts, "mxfp8", **more)


class TestTriton:
    @pytest.mark.parametrize("layout", ["row_major", FOLDED])
    @pytest.mark.parametrize(("n", "k"), [(136, 416), (3, 2048 + 32)])
    def test_a_small_dense_gemm_is_exact(self, device, layout, n, k):
        scales = (40 if layout == FOLDED else 0, 127)
        given, bias = random_weight(n, k, device=device, scales=scales), torch.randn(n, device=device)
        weight = prepare_in_layout(layout, *given[:2], "nvfp4", global_scale=given[2], dummy=True)
        problem = Problem("sm_90", "nvfp4", "mxfp8", n, k, layout, torch.float32)
        launch = gemm.prepare(problem, Options(), device, "triton")
        for m in (1, 17, 257) if device.type == "cuda" else (2,):
            x, out = mx.quantize(varied(m, k, spread=2).to(device), "mxfp8"), bias.new_full((m, n), torch.nan)
            launch(Operands(*x, "row_major", weight.data, weight.scales, layout, bias, out))
            assert row_error(out, mx.dequantize(*x, "mxfp8").double() @ values_in(layout, *given).T + bias) < 1e-5

    @pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
    def test_small_tiles_expand_to_those_of_mxfp8(self, device, format):
        given = random_weight(70, 288, scales=(0, 127)) if format == "nvfp4" else mx.quantize(varied(70, 288), format)
        tiles = folding.fold(*given).tiles
        expected = packing.tile_e4m3(
            packing.folded_elements(tiles, weight_format(format), 128, 384).to(torch.float8_e4m3fn)
        )
        source, guarded = tiles.to(device), torch.full((8, 8192), 0x7F, dtype=torch.uint8, device=device)
        expand.expander(format, device)(source.data_ptr(), guarded[1:-1].data_ptr(), 6)
        assert_same_bytes([guarded[1:-1].view(expected.dtype)], [expected.flatten(0, 1)])
        assert (guarded[[0, -1]] == 0x7F).all()

    def test_small_row_major_experts(self, device, token_counts, tiles_of):
        stack = Stack.random(SMALL, device)
        stack.exact = range(SMALL.experts)
        batch = random_tokens(token_counts[0], SMALL, device)
        check_each_gemm(stack, stack.prepare("row_major"), "triton", *batch, tiles_of)


class TestExperts:
    def test_small_gemms_in_every_tile(self, device, backend, token_counts, tiles_of):
        stack = Stack.random(SMALL, device)
        batch = random_tokens(token_counts[0], SMALL, device)
        check_each_gemm(stack, stack.prepare(FOLDED), backend, *batch, tiles_of)

    @pytest.mark.parametrize("layout", [FOLDED, MIXED])
    def test_a_small_layer_matches_the_reference(self, device, backend, token_counts, layout):
        stack = Stack.random(SMALL, device)
        batches = [random_tokens(tokens, SMALL, device) for tokens in token_counts]
        if layout == MIXED:
            stack.spoil(int(batches[0][1][0, 0]))
        experts = stack.prepare()
        assert experts.layout == layout
        for x, ids, weights in batches:
            out = mx.fused_experts(x, experts if layout == MIXED else forced(experts, backend), ids, weights)
            assert_matches(out, stack.expected(x, ids, weights), W4A8)

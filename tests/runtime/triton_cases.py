"""Tests of the Triton kernels against the reference. Each runs interpreted and on a GPU, by the ``device`` fixture."""

import math
import random

import pytest
import torch

from mx_kernels import ops
from mx_kernels.backends import Operands, Problem
from mx_kernels.backends.hopper import folding
from mx_kernels.backends.hopper.layout import scales_size, shifts_of, shifts_offset
from mx_kernels.backends.triton import gemm, producers
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import FLOAT_DTYPES, FOLDED, MXFP4, MXFP8, ROUNDINGS, get_format
from tests.matrix import matrix
from tests.runtime import kernels
from tests.runtime.data import FORMATS, LAYOUTS, assert_same_bytes, hostile, row_error, varied

ACTIVATIONS = {
    "silu": ("silu",),
    "gelu": ("gelu",),
    "gelu_tanh": ("gelu_tanh",),
    "clamped": ("silu", 2.5),
    "gpt_oss": ("silu", 7.0, 1.702, 1.0),
}


def assert_nearly_same(actual, expected, layout):
    """An approximate exponential or square root may move one value in 1,000, by a step."""
    got, wanted = (reference.dequantize(*(x.cpu() for x in each), layout, torch.float64) for each in (actual, expected))
    assert torch.equal(got.isnan(), wanted.isnan())
    got, wanted = reference.blocks(got.nan_to_num(0)), reference.blocks(wanted.nan_to_num(0))
    assert (got != wanted).double().mean() <= 1e-3
    assert ((got - wanted).abs() <= wanted.abs().amax(-1, keepdim=True) / 2).all()


def target(n, k):
    """The scales of a weight, a third of whose columns have a shift or are dead."""
    scales = torch.zeros(scales_size(n, k))
    drawn = torch.randint(-40, 128, (k,)).clamp(min=0)
    shifts_of(scales, k).copy_(torch.where(torch.rand(k) < 1 / 3, drawn, formats.NO_SHIFT))
    scales[(shifts_offset(n) + k) // 4] = 1
    return scales


@pytest.fixture
def poisoned(monkeypatch):
    """Outputs start as 0xFF between guard bytes, which must survive."""
    buffers = []

    def guarded(like):
        buffers.append(torch.full((like.nbytes + 512,), 0xFF, dtype=torch.uint8, device=like.device))
        return buffers[-1][256:-256].view(like.dtype).view(like.shape)

    monkeypatch.setattr(producers, "allocator", lambda like: lambda: guarded(like))
    yield
    assert buffers
    assert all((each[:256] == 0xFF).all() and (each[-256:] == 0xFF).all() for each in buffers)


class TestProducers:
    @matrix(format=FORMATS, layout=LAYOUTS, dtype=FLOAT_DTYPES)
    def test_quantize_gives_the_reference_bytes(self, device, poisoned, format, layout, dtype):
        x = hostile(4096 + 160 if layout == FOLDED else 1056, dtype)
        for rounding in ROUNDINGS if device.type == "cuda" or layout == "row_major" else ["even"]:
            arguments = get_format(format), rounding, layout
            assert_same_bytes(kernels.quantize(x.to(device), *arguments), reference.quantize(x, *arguments))

    @matrix(format=FORMATS, layout=["row_major", FOLDED])
    def test_every_bfloat16_value_rounds_as_in_the_reference(self, device, format, layout):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
        x = torch.cat([values, values.view(-1, 32, 64).mT.flatten()]).view(-1, 4096)
        arguments = get_format(format), "floor", layout
        assert_same_bytes(kernels.quantize(x.to(device), *arguments), reference.quantize(x, *arguments))

    @pytest.mark.parametrize(
        ("layout", "m", "k"),
        [("swizzle_128x4", 1, 160), ("swizzle_128x4", 129, 160), ("swizzle_8x4", 16, 160), ("aiter_shuffle", 64, 384)],
    )
    def test_scale_padding_is_zero(self, device, poisoned, layout, m, k):
        x = varied(m, k)
        arguments = MXFP8, "even", layout
        assert_same_bytes(kernels.quantize(x.to(device), *arguments), reference.quantize(x, *arguments))

    @pytest.mark.parametrize(
        "view",
        [
            pytest.param(lambda x: x[0, 0, :96], id="vector"),
            pytest.param(lambda x: x[:, :, 32:128], id="slice"),
            pytest.param(lambda x: x[:, :, 3:99], id="unaligned"),
            pytest.param(lambda x: x[:, :, ::2], id="every_other_column"),
            pytest.param(lambda x: x[:, 1:3, :96], id="axes_that_do_not_merge"),
            pytest.param(lambda x: x.view(96, -1).T, id="transposed"),
            pytest.param(lambda x: x[0, :1, :96].expand(3, 96), id="broadcast"),
            pytest.param(lambda x: x[:, :0, :96], id="empty"),
        ],
    )
    def test_any_shape_and_strides(self, device, view):
        x = varied(8, 192).view(2, 4, 192)
        for layout in ("swizzle_8x4", FOLDED):
            arguments = MXFP8, "rceil", layout
            actual = kernels.quantize(view(x.to(device)), *arguments)
            assert_same_bytes(actual, reference.quantize(view(x), *arguments))

    @pytest.mark.parametrize("seed", range(8))
    def test_random_shapes_strides_and_values(self, device, poisoned, seed):
        pick = random.Random(seed).choice
        k, start, step = 32 * pick(range(1, 300)), pick([0, 0, 1, 8]), pick([1, 1, 2, 3])
        x = hostile(k * step + 32, pick(FLOAT_DTYPES))
        window = slice(pick(range(10)), None, pick([1, 2])), slice(start, start + k * step, step)
        arguments = get_format(pick(FORMATS)), pick(ROUNDINGS), pick(LAYOUTS)
        assert_same_bytes(kernels.quantize(x.to(device)[window], *arguments), reference.quantize(x[window], *arguments))

    @matrix(activation=ACTIVATIONS, format=FORMATS, halves=["chunks", "interleaved"], dtype=FLOAT_DTYPES[:2])
    def test_act_mul_and_quant(self, device, poisoned, activation, format, halves, dtype):
        layout = FOLDED if dtype == torch.bfloat16 else "swizzle_8x4"
        x = (torch.randn(5, 2 * 4256) * 3).to(dtype)
        x[0, 64], x[1, 64], x[2, 4256 + 65], x[3] = math.nan, -math.inf, math.nan, 0
        split = (lambda x: x.chunk(2, -1)) if halves == "chunks" else (lambda x: (x[:, 0::2], x[:, 1::2]))
        arguments = get_format(format), "rceil", layout
        actual = kernels.act_mul_and_quant(*split(x.to(device)), *arguments, *ACTIVATIONS[activation])
        expected = reference.quantize(reference.act_mul(*split(x), *ACTIVATIONS[activation]), *arguments)
        assert_nearly_same(actual, expected, layout)

    @pytest.mark.parametrize("dtype", FLOAT_DTYPES)
    def test_act_mul_is_exact_where_silu_is(self, device, dtype):
        """silu(32) is 32, so the product is exact or overflows. Gate and up are unrelated tensors here."""
        up = hostile(160, dtype)
        gate = torch.full_like(up.T, 32, memory_format=torch.contiguous_format).T
        arguments = MXFP4, "even", "row_major"
        actual = kernels.act_mul_and_quant(gate.to(device), up.to(device), *arguments)
        assert_same_bytes(actual, reference.quantize(up * 32, *arguments))

    def test_the_product_is_rounded_once(self, device):
        gate, up = torch.zeros(2, 2, 32, dtype=torch.bfloat16, device=device)
        gate[0, 0], up[0, 0], gate[1, 0], up[1, 0] = 1.125, 2.0625, 1.25, 3.609375
        assert kernels.act_mul_and_quant(gate, up, MXFP8, "rceil", "row_major")[1].tolist() == [[119], [120]]

    @matrix(k=[576, 5120, 20512], layout=["swizzle_8x4", FOLDED], format=FORMATS, add=[False, True])
    def test_rms_norm_and_quant(self, device, poisoned, k, layout, format, add):
        dtype = torch.float16 if k == 576 else torch.bfloat16
        x, residual = varied(5, 2 * k, dtype, 2)[:, :k], varied(5, k, dtype, 2) if add else None
        x[0, 7] = math.nan
        weight = (1 + torch.randn(k) / 4).to(torch.float32 if k == 5120 else dtype)
        arguments = get_format(format), "rceil", layout
        normed, total = reference.rms_norm(x, weight, 1e-2, residual)
        if add:
            on_device = (each.to(device) for each in (x, residual, weight))
            *actual, actual_total = kernels.add_rms_norm_and_quant(*on_device, 1e-2, *arguments)
            torch.testing.assert_close(actual_total.cpu(), total, rtol=0, atol=0, equal_nan=True)
        else:
            actual = kernels.rms_norm_and_quant(x.to(device), weight.to(device), 1e-2, *arguments)
        expected = reference.quantize(normed, *arguments)
        assert_nearly_same(actual, expected, layout)
        if layout != FOLDED:
            assert torch.equal(actual[1].cpu() == 0, expected[1] == 0)

    def test_a_rows_bytes_do_not_depend_on_m(self, device, monkeypatch):
        monkeypatch.setattr(producers, "FEW_ROWS", 4)
        x = varied(5, 8192, spread=1).to(device)
        gain, arguments = x[0].abs(), (MXFP8, "rceil", FOLDED)
        for produce in (
            lambda x: kernels.act_mul_and_quant(*x.chunk(2, -1), *arguments),
            lambda x: kernels.add_rms_norm_and_quant(x, x.flip(1), gain, 1e-6, *arguments),
        ):
            assert_same_bytes(produce(x[-3:]), [each[-3:] for each in produce(x)])

    @matrix(format=FORMATS, layout=formats.LAYOUTS)
    def test_fold(self, device, format, layout):
        payload, scales = reference.quantize(hostile(4256, torch.bfloat16), get_format(format), "floor", layout)
        payload.view(torch.uint8)[0] &= 0x99  # A producer that leaves most of the elements' range unused.
        shifts = shifts_of(target(8, 4256), 4256)
        actual = kernels.fold(payload.to(device), scales.to(device), layout, shifts.to(device))
        assert_same_bytes(actual, reference.fold(payload, scales, layout, shifts))

    @matrix(format=FORMATS, count=[1, 3, 4], dtype=FLOAT_DTYPES)
    def test_a_small_input_is_folded_for_each_of_its_targets(self, device, poisoned, format, count, dtype):
        x, targets = hostile(4256, dtype), [target(5 + each, 4256) for each in range(count)]
        moved = [each.to(device) for each in targets]
        moved[-1] = moved[-1].new_empty(len(moved[-1]) + count // 4)[count // 4 :].copy_(moved[-1])
        actual = kernels.quantize(x.to(device), format, "even", FOLDED, moved)
        assert_same_bytes(actual, ops.quantize(x, format, "even", FOLDED, targets))

    @matrix(k=[576, 20512], count=[1, 2])
    def test_small_fused_producers_fold_for_their_targets(self, device, k, count):
        x, residual, targets = varied(3, k, spread=2), varied(3, k, spread=2), [target(64, k) for _ in range(count)]
        on_device, written = [each.to(device) for each in (x, residual, *targets)], ("mxfp8", "rceil", FOLDED)
        gating = "silu", None, 1.0, 0.0
        actual = kernels.act_mul_and_quant(*on_device[:2], *written, *gating, on_device[2:])
        assert_nearly_same(actual, ops.act_mul_and_quant(x, residual, *written, *gating, targets), FOLDED)
        actual = kernels.add_rms_norm_and_quant(*on_device[:2], on_device[0][0], 1e-6, *written, on_device[2:])
        expected = ops.add_rms_norm_and_quant(x, residual, x[0], 1e-6, *written, targets)
        assert_nearly_same(actual[:2], expected[:2], FOLDED)
        assert torch.equal(actual[2].cpu(), expected[2])

    def test_a_remembered_call_serves_only_inputs_that_lie_alike(self, device):
        """The views in each list have one shape, and differ in their strides, alignment or distance."""
        x, arguments = varied(3, 256, spread=1).to(device), (MXFP8, "rceil", "row_major")
        for view in (x[:, :64], x[:, 64:128], x[:, 1:65], x[:, :128:2], x[:, :64].contiguous(), x[:, :64].float()):
            assert_same_bytes(kernels.quantize(view, *arguments), reference.quantize(view.cpu(), *arguments))
        gate = x[:, :128:2].fill_(32)
        for up in (x[:, 1:128:2], x[:, 129::2], x[:, 128::2]):
            actual = kernels.act_mul_and_quant(gate, up, *arguments)
            assert_same_bytes(actual, reference.quantize(up.cpu() * 32, *arguments))

    def test_offsets_past_32_bits(self, device):
        x = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((3, 64), (2**30, 1))
        x.copy_(varied(3, 64))
        arguments = MXFP8, "rceil", "row_major"
        for produce in (
            lambda x: kernels.quantize(x, *arguments),
            lambda x: kernels.act_mul_and_quant(*x.chunk(2, -1), *arguments),
            lambda x: kernels.add_rms_norm_and_quant(x, x, x[0], 1e-6, *arguments),
        ):
            assert_same_bytes(produce(x), produce(x.contiguous()))


def multiplier(device, weight, weights, activations, weight_layout, out_dtype=torch.float32, **options):
    """A function that runs the GEMM on an activation, and the float64 weight that it multiplies by."""
    n, k = weight.shape
    if weight_layout == FOLDED:
        folded = folding.fold(*reference.quantize(weight, get_format(weights), "rceil", "row_major"))
        stored = folded.tiles, folded.scales
        exact = folding.shifted_values(*stored, get_format(weights), k, torch.float64)
    else:
        stored = reference.quantize(weight, get_format(weights), "rceil", weight_layout)
        exact = reference.dequantize(*stored, weight_layout, torch.float64)
    stored = [each.to(device) for each in stored]
    problem = Problem("sm_90", weights, activations, n, k, weight_layout, out_dtype)
    launch = gemm.prepare(problem, Options(**options), device, "triton")

    def multiply(payload, scales, layout, bias=None):
        out = torch.full((len(payload), n), math.nan, dtype=out_dtype, device=device)
        bias = None if bias is None else bias.to(device)
        launch(Operands(payload.to(device), scales.to(device), layout, *stored, weight_layout, bias, out))
        return out.cpu()

    return multiply, exact


class TestGemm:
    @matrix(weights=FORMATS, weight_layout=LAYOUTS)
    def test_every_layout_of_both_operands(self, device, weights, weight_layout):
        weight, bias = varied(136, 416, spread=2), torch.randn(136) * 50
        sizes = (1, 17, 33, 257, 9) if device.type == "cuda" else (1, 17, 2, 3, 2)
        for m, activations, layout in zip(sizes, FORMATS * 3, LAYOUTS, strict=False):
            stored = formats.payload_format(get_format(activations), layout).name
            multiply, exact = multiplier(device, weight, weights, stored, weight_layout)
            x = reference.quantize(varied(m, 416, spread=2), get_format(activations), "rceil", layout)
            expected = reference.dequantize(*x, layout, torch.float64) @ exact.T + bias
            assert row_error(multiply(*x, layout, bias), expected) < 1e-5

    def test_many_tiles_of_rows(self, device, monkeypatch):
        """Ten tiles make one whole group and a short one."""
        monkeypatch.setattr(gemm, "tilings", lambda *_: [gemm.Tiling(0, 16, 64, 64, 4, 2)])
        multiply, exact = multiplier(device, varied(70, 32), "mxfp8", "mxfp8", "row_major")
        x = reference.quantize(varied(150, 32), MXFP8, "rceil", "row_major")
        expected = reference.dequantize(*x, "row_major", torch.float64) @ exact.T
        assert row_error(multiply(*x, "row_major"), expected) < 1e-5

    @pytest.mark.parametrize(("out_dtype", "n", "k"), [(torch.bfloat16, 3, 4256), (torch.float16, 65, 32)])
    def test_output_and_bias_dtypes(self, device, out_dtype, n, k):
        multiply, exact = multiplier(device, varied(n, k, spread=1), "mxfp4", "mxfp8", "row_major", out_dtype)
        x = reference.quantize(varied(18, k, spread=1), MXFP8, "rceil", FOLDED)
        product = reference.dequantize(*x, FOLDED, torch.float64) @ exact.T
        assert row_error(multiply(*x, FOLDED), product) < 5e-3
        for dtype in FLOAT_DTYPES:
            bias = (torch.randn(n) * 50).to(dtype)
            assert row_error(multiply(*x, FOLDED, bias), product + bias) < 5e-3

    @pytest.mark.parametrize("activations", FORMATS)
    def test_a_nan_spoils_its_own_row_only(self, device, activations):
        multiply, _ = multiplier(device, varied(8, 96), "mxfp4", activations, "row_major")
        clean = varied(4, 96)
        x = clean.clone()
        x[1, 40], x[2] = math.inf, 0
        out, unspoilt = (
            multiply(*reference.quantize(rows, get_format(activations), "rceil", "row_major"), "row_major")
            for rows in (x, clean)
        )
        assert out[1].isnan().all() and torch.equal(out[[0, 3]], unspoilt[[0, 3]]) and (out[2] == 0).all()

    def test_a_huge_channel_that_meets_zero_weights_costs_nothing(self, device):
        x, weight = torch.randn(2, 256), torch.randn(8, 256)
        x[:, 0], weight[:, 0] = 1e9, 0
        multiply, exact = multiplier(device, weight, "mxfp8", "mxfp8", "row_major")
        x = reference.quantize(x, MXFP8, "rceil", "row_major")
        assert (
            row_error(multiply(*x, "row_major"), reference.dequantize(*x, "row_major", torch.float64) @ exact.T) < 1e-5
        )

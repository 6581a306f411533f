"""The reference against torchao's bytes and against values worked out from the formats' definitions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mx_kernels as mx
from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import FLOAT_DTYPES, FOLDED, ROUNDINGS
from tests.runtime.data import FORMATS, LAYOUTS, as_bytes, assert_same_bytes, row_error, varied

MAXIMA = [1, 1.5, 1.625, 1.75, 1.875, 1.9375, 6, 6.5, 7, 448, 480]
SCALES = {
    ("mxfp4", "floor"): [125, 125, 125, 125, 125, 125, 127, 127, 127, 133, 133],
    ("mxfp4", "even"): [125, 125, 125, 126, 126, 126, 127, 127, 128, 134, 134],
    ("mxfp4", "rceil"): [125, 125, 126, 126, 126, 126, 127, 128, 128, 134, 134],
    ("mxfp4", "ceil"): [125, 126, 126, 126, 126, 126, 128, 128, 128, 134, 134],
    ("mxfp8", "floor"): [119, 119, 119, 119, 119, 119, 121, 121, 121, 127, 127],
    ("mxfp8", "even"): [119, 119, 119, 119, 119, 120, 121, 121, 121, 127, 127],
    ("mxfp8", "rceil"): [119, 119, 119, 119, 120, 120, 121, 121, 121, 127, 128],
    ("mxfp8", "ceil"): [119, 120, 120, 120, 120, 120, 122, 122, 122, 128, 128],
}


def block(*values, dtype=torch.bfloat16):
    return F.pad(torch.tensor(values, dtype=dtype), (0, 32 - len(values)))


@pytest.mark.parametrize(("format", "rounding"), SCALES)
def test_scale_rules(format, rounding):
    x = torch.cat([block(each) for each in MAXIMA])
    assert mx.quantize(x, format, rounding)[1].tolist() == SCALES[format, rounding]
    gated = torch.cat([torch.full_like(x, 32), x / 32])
    assert mx.act_mul_and_quant(gated, format, rounding=rounding)[1].tolist() == SCALES[format, rounding]


@pytest.mark.parametrize(("format", "rounding"), SCALES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bytes_are_torchaos(format, rounding, dtype):
    mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.cat([varied(64, 512, dtype, spread=60), torch.randint(-64, 65, (64, 512)).to(dtype) / 8])
    element = torch.float8_e4m3fn if format == "mxfp8" else torch.float4_e2m1fn_x2
    theirs = mx_tensor.to_mx(x, element, 32, mx_tensor.ScaleCalculationMode[rounding.upper()])
    assert_same_bytes(map(as_bytes, mx.quantize(x, format, rounding)), map(as_bytes, reversed(theirs)))


def test_swizzled_scales_are_torchaos():
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    x = varied(130, 1376)
    expected = utils.to_blocked(mx.quantize(x, "mxfp8")[1]).flatten()
    assert torch.equal(mx.quantize(x, "mxfp8", layout="swizzle_128x4")[1], expected)


def test_rceil_is_exact_one_float32_step_above_the_threshold():
    x = block(448 * 2**-10, dtype=torch.float32)
    assert mx.quantize(x, "mxfp8")[1].item() == 117
    assert mx.quantize(x.nextafter(x * 2), "mxfp8")[1].item() == 118


def test_elements_saturate():
    payload, scales = mx.quantize(block(480, -510), "mxfp8", "floor")
    assert (as_bytes(payload)[:2].tolist(), scales.item()) == ([0x7E, 0xFE], 127)
    assert mx.quantize(block(7.5, -7), "mxfp4", "floor")[0][0] == 0xF7


def test_e2m1_ties_go_to_even_with_the_even_element_low():
    payload, scales = mx.quantize(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6), "mxfp4")
    assert (payload[:4].tolist(), scales.item()) == ([0x20, 0x42, 0x64, 0x76], 127)
    assert mx.dequantize(payload, scales, "mxfp4")[:8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


def test_zero_and_tiny_blocks():
    payload, scales = mx.quantize(torch.stack([block(-0.0), block(2**-120)]), "mxfp8")
    assert (payload.view(torch.uint8)[:, 0].tolist(), scales.tolist()) == ([0x80, 0x70], [[0], [0]])
    assert mx.dequantize(payload, scales, "mxfp8")[:, 0].tolist() == [0, 2**-120]


def test_scale_bytes_decode_at_both_ends():
    values = mx.dequantize(torch.full((3, 16), 0x22).byte(), torch.tensor([[0], [254], [255]]).byte(), "mxfp4")[:, 0]
    assert values[:2].tolist() == [2.0**-127, 2.0**127] and values[2].isnan()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("gate", "up"), [(math.nan, 1), (math.inf, 1), (-math.inf, 1), (300, 300)])
def test_nan_and_inf_spoil_one_block_and_one_output_row(format, gate, up):
    clean = torch.ones(3, 128, dtype=torch.float16)
    x = clean.clone()
    x[1, 3], x[1, 64 + 3] = gate, up
    payload, scales = mx.act_mul_and_quant(x, format)
    expected = mx.act_mul_and_quant(clean, format)
    expected[0].view(torch.uint8)[1].chunk(2)[0].zero_()
    expected[1][1, 0] = 255
    assert_same_bytes((payload, scales), expected)
    weight = mx.prepare_weight(*mx.quantize(torch.randn(4, 64), format), format)
    out, unspoilt = mx.gemm(payload, scales, weight), mx.gemm(*mx.act_mul_and_quant(clean, format), weight)
    assert out[1].isnan().all() and torch.equal(out[[0, 2]], unspoilt[[0, 2]])


def test_the_product_is_rounded_once():
    x = torch.stack([torch.cat([block(1.125), block(2.0625)]), torch.cat([block(1.25), block(3.609375)])])
    assert mx.act_mul_and_quant(x, "mxfp8")[1].tolist() == [[119], [120]]


def gpt_oss(x):
    gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(
    ("keywords", "formula"),
    [
        ({}, lambda x: F.silu(x[:, :64]) * x[:, 64:]),
        ({"activation": "gelu"}, lambda x: F.gelu(x[:, :64]) * x[:, 64:]),
        ({"activation": "gelu_tanh"}, lambda x: F.gelu(x[:, :64], approximate="tanh") * x[:, 64:]),
        ({"limit": 3}, lambda x: F.silu(x[:, :64].clamp(max=3)) * x[:, 64:].clamp(-3, 3)),
        ({"limit": 7.0, "alpha": 1.702, "beta": 1.0, "interleaved": True}, gpt_oss),
    ],
)
def test_activations(keywords, formula):
    x = (torch.randn(16, 128) * 5).bfloat16()
    actual, expected = mx.act_mul_and_quant(x, "mxfp8", **keywords), mx.quantize(formula(x.float()).bfloat16(), "mxfp8")
    assert torch.equal(mx.dequantize(*actual, "mxfp8"), mx.dequantize(*expected, "mxfp8"))


def test_rms_norm_is_pytorchs_and_uses_the_unrounded_sum():
    x, residual, gain = torch.randn(3, 4, 96).bfloat16()
    normed, total = reference.rms_norm(x, gain[0], 1e-2, residual)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, F.rms_norm(x.float() + residual, [96], gain[0].float(), 1e-2).bfloat16())


@pytest.mark.parametrize(
    ("layout", "offset"), [("row_major", 169), ("swizzle_128x4", 532), ("swizzle_8x4", 292), ("aiter_shuffle", 262)]
)
def test_where_a_scale_lies(layout, offset):
    x = torch.zeros(40, 160)
    x[33, 4 * 32] = 1
    assert mx.quantize(x, "mxfp8", layout=layout)[1].flatten().nonzero().tolist() == [[offset]]


def test_padding():
    scales = mx.quantize(torch.ones(1, 160), "mxfp8", layout="swizzle_128x4")[1]
    assert (len(scales), scales.nonzero().flatten().tolist()) == (1024, [0, 1, 2, 3, 512])
    sizes = [formats.scale_shape("swizzle_128x4", [m], 14336) for m in (1, 128, 129)]
    assert sizes == [(57344,), (57344,), (114688,)]
    x = torch.zeros(64, 384)
    x[32, 0] = 1
    scales = mx.quantize(x, "mxfp4", layout="aiter_shuffle")[1]
    assert (scales.shape, scales.flatten().nonzero().tolist()) == ((256, 16), [[512]])


@pytest.mark.parametrize("layout", formats.LAYOUTS[:3])
def test_the_gemm_reads_the_layout_that_it_is_told(layout):
    exponents = (torch.arange(128)[:, None] + 3 * torch.arange(8)) % 13 - 7
    ones = torch.ones(128, 256).to(torch.float8_e4m3fn)
    weight = mx.prepare_weight(ones[:4], torch.full((4, 8), 127).byte(), "mxfp8")
    scales, expected = reference.arrange_scales((exponents + 127).byte(), layout), 32 * (2.0**exponents).sum(1)
    for told in formats.LAYOUTS[:3]:
        shaped = scales.view(128, 8) if told == "row_major" else scales
        out = mx.gemm(ones, shaped, weight, layout=told, out_dtype=torch.float32)
        assert torch.equal(out[:, 0], expected) == (told == layout)


@pytest.mark.parametrize("format", FORMATS)
def test_folding_costs_little_and_keeps_segments_apart(format):
    x = varied(4, 4096 + 64, spread=3)
    x[:, 4096:] *= 2.0**40
    exact = mx.dequantize(*mx.quantize(x, format), format)
    for folded in (mx.quantize(x, format, layout=FOLDED), reference.fold(*mx.quantize(x, format), "row_major")):
        values = mx.dequantize(*folded, format, FOLDED)
        assert folded[1].shape == (4, 2)
        assert row_error(values[:, :4096], exact[:, :4096]) <= (1e-4 if format == "mxfp8" else 0)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    leading=st.lists(st.integers(0, 6), max_size=3),
    blocks=st.integers(1, 11),
    step=st.integers(1, 3),
    format=st.sampled_from(FORMATS),
    rounding=st.sampled_from(ROUNDINGS),
    layout=st.sampled_from(LAYOUTS[:-1]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    seed=st.integers(0, 99),
)
def test_each_value_goes_to_the_nearest_element(leading, blocks, step, format, rounding, layout, dtype, seed):
    torch.manual_seed(seed)
    x = varied(math.prod(leading), 32 * blocks * step, dtype).view(*leading, 32 * blocks * step)[..., ::step]
    values = mx.dequantize(*mx.quantize(x, format, rounding, layout), format, layout, torch.float64)
    scales = 2.0 ** (mx.quantize(x.contiguous(), format, rounding)[1].double() - 127).repeat_interleave(32, -1)
    codes = torch.arange(256, dtype=torch.uint8).view(formats.get_format(format).dtype)
    elements = reference.decode(codes).nan_to_num(0).unique()
    nearest = (x.double()[..., None] - elements * scales[..., None]).abs().amin(-1)
    assert torch.equal((x.double() - values).abs(), nearest)
    if rounding in ("rceil", "ceil"):
        assert (x.abs() <= scales * elements.max()).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", ["row_major", "swizzle_128x4", formats.FOLDED])
@pytest.mark.parametrize("shape", [(37, 64), (1, 9, 64), (3, 5, 64), (2, 512)])
def test_working_a_few_rows_at_a_time_changes_no_byte(monkeypatch, format, layout, shape):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).bfloat16()

    def results():
        quantized = reference.quantize(x, formats.get_format(format), "even", layout)
        return *quantized, reference.dequantize(*quantized, layout, torch.float64)

    whole = results()
    monkeypatch.setattr(reference, "_PIECE", 128)
    assert_same_bytes(results(), whole)


@pytest.mark.parametrize("format", FORMATS)
def test_temporaries_are_far_smaller_than_a_large_weight(format):
    x = torch.ones(2048, 4096, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        values = mx.dequantize(*mx.quantize(x, format), format, dtype=x.dtype)
    events = sorted(
        (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"),
        key=lambda each: each.start_ns(),
    )
    assert x.nbytes < max(itertools.accumulate(each.nbytes() for each in events)) < 2 * x.nbytes
    assert torch.equal(values, x)

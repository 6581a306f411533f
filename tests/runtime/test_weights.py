"""Hopper's packed weights: their index formulas, the way back to the MX bytes, and the weights that are not folded."""

import itertools
import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mx_kernels as mx
from mx_kernels.backends.hopper import folding, packing
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import E2M1_VALUES, FOLDED, MXFP4, get_format
from tests.runtime import uneven_weights
from tests.runtime.data import FORMATS, assert_same_bytes, row_error, varied


def mxfp8_element(tile, r, k):
    return tile[r * 128 + (k // 16 ^ r % 8) * 16 + k % 16].float().item()


def mxfp4_element(tile, r, k):
    warp, half, group, block, high, quad, i = r // 16, r // 8 % 2, r % 8, k // 32, k // 16 % 2, k // 4 % 4, k % 4
    word = tile.view(torch.int32)[512 * half + 4 * (32 * warp + 4 * group + quad) + block].item()
    exponent = tile[4096 + 4 * (8 * warp + group) + block].item() >> 4 * half & 15
    sign = word >> 8 * i + 7 - 4 * high & 1
    return (-1) ** sign * E2M1_VALUES[word >> 16 * high + 4 * i & 7] * 2.0 ** (exponent - 5)


@pytest.mark.parametrize(("format", "element"), [("mxfp8", mxfp8_element), ("mxfp4", mxfp4_element)])
def test_tiles_follow_the_documented_formulas(format, element):
    quantized = mx.quantize(torch.randint(-6, 7, (70, 160)) * varied(70, 160).abs()[:, :1].log2().ceil().exp2(), format)
    quantized[1].add_(torch.randint(0, 4, (70, 5), dtype=torch.uint8))
    folded, values = folding.fold(*quantized, dummy=True), mx.dequantize(*quantized, format)
    assert folded.tiles.shape[:2] == (2, 2)
    for n, k in itertools.product(range(128), range(0, 256, 3)):
        stored = element(folded.tiles[n // 64, k // 128], n % 64, k % 128)
        assert stored == (values[n, k] / folded.scales[n] if n < 70 and k < 160 else 0)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FORMATS), st.integers(1, 140), st.integers(1, 9), st.integers(0, 255), st.integers(0, 40))
def test_any_bytes_come_back(format, n, blocks, lowest, span):
    torch.manual_seed(n)
    element = formats.get_format(format)
    payload = torch.randint(0, 256, (n, blocks * 32 // element.per_byte), dtype=torch.uint8).view(element.dtype)
    scales = torch.randint(lowest, lowest + span + 1, (n, blocks)).clamp(max=255).byte()
    folded = folding.fold(payload, scales)
    assert_same_bytes(
        folding.unfold(folded.tiles, folded.scales, get_format(format), folded.residue), (payload, scales)
    )


def test_an_mxfp4_row_gives_up_only_the_range_that_its_heaviest_run_needs():
    weight = torch.zeros(4, 800)
    weight[:, 0] = 6
    weight[1:, 512:768] = torch.tensor([[2], [-3], [6]])
    folded = folding.fold(*mx.quantize(weight, "mxfp4"), dummy=True)
    elements = packing.folded_elements(folded.tiles, MXFP4, *weight.shape)
    assert torch.equal(elements * folded.scales[:4, None], weight)
    assert elements[:, 0].tolist() == [384, 384, 192, 96]
    assert elements[:, 512:768].abs().sum(-1).max() == 2**15


@pytest.mark.parametrize("format", FORMATS)
def test_folding_in_chunks_changes_nothing(monkeypatch, format):
    quantized = mx.quantize(varied(200, 96, spread=10), format)
    whole = folding.fold(*quantized)
    monkeypatch.setattr(folding, "_CHUNK_ELEMENTS", 1)
    chunked = folding.fold(*quantized)
    assert_same_bytes((chunked.tiles, chunked.scales), (whole.tiles, whole.scales))
    assert_same_bytes(folding.unfold(chunked.tiles, chunked.scales, get_format(format), chunked.residue), quantized)


@pytest.mark.parametrize("format", FORMATS)
def test_a_folded_weight_is_small_and_meets_the_bound(simulate, format):
    calls = simulate("sm_90")
    quantized, x = mx.quantize(torch.randn(128, 1024), format), mx.quantize(torch.randn(5, 1024), "mxfp8")
    weight = mx.prepare_weight(*quantized, format)
    assert weight.layout == FOLDED
    assert weight.data.nbytes + weight.scales.nbytes <= 1.02 * sum(each.nbytes for each in quantized)
    assert len(weight.residue.positions) < 1e-3 * quantized[0].numel()
    exact = mx.dequantize(*x, "mxfp8").double() @ mx.dequantize(*quantized, format).double().T
    assert row_error(mx.gemm(*x, weight), exact) < 5e-3
    assert calls == [("cutedsl", 5)]


def lopsided(format):
    return mx.quantize(uneven_weights.lopsided(8, 128), format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_folding_would_change_takes_the_exact_path(simulate, caplog, format):
    calls, quantized = simulate("sm_90"), lopsided(format)
    with caplog.at_level(logging.WARNING, "mx_kernels"):
        weight = mx.prepare_weight(*quantized, format)
    assert "exact and slower Triton GEMM" in caplog.text
    x = torch.zeros(1, 128)
    x[0, 32:64] = 1
    assert row_error(mx.gemm(*mx.quantize(x, "mxfp8"), weight), x @ mx.dequantize(*quantized, format).T) < 5e-3
    assert calls == [("triton", 1)]


@pytest.mark.parametrize(("option", "named"), [({"strict": True}, "strict"), ({"gemm_backend": "cutlass"}, "cutlass")])
def test_the_exact_path_is_an_error_where_fallbacks_are(simulate, option, named):
    simulate("sm_90")
    with pytest.raises(RuntimeError, match=f"{named}.*folding"):
        mx.prepare_weight(*lopsided("mxfp8"), "mxfp8", **option)


@pytest.mark.parametrize("arch", ["cpu", "sm_90", "sm_100"])
@pytest.mark.parametrize("layout", formats.LAYOUTS)
def test_scales_may_come_in_any_layout_and_as_e8m0(simulate, arch, layout):
    simulate(arch)
    payload, scales = mx.quantize(torch.randn(160, 160), "mxfp4")
    arranged = reference.arrange_scales(scales, layout).view(torch.float8_e8m0fnu)
    assert_same_bytes(mx.prepare_weight(payload, arranged, "mxfp4", layout=layout).unpack(), (payload, scales))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layout", [FOLDED, *formats.LAYOUTS])
def test_a_given_layout_has_the_same_shapes_for_any_values_that_it_can_hold(format, layout):
    good, bad = mx.quantize(torch.randn(8, 128), format), lopsided(format)
    first, second = prepare_in_layout(layout, *good, format), prepare_in_layout(layout, *bad, format, dummy=True)
    assert (second.layout, second.data.shape, second.scales.shape) == (layout, first.data.shape, first.scales.shape)
    assert_same_bytes(second.unpack(), bad)
    if layout == FOLDED:
        with pytest.raises(RuntimeError, match=r"would change .*must stay folded"):
            prepare_in_layout(layout, *bad, format)
    else:
        assert_same_bytes(prepare_in_layout(layout, *bad, format).unpack(), bad)

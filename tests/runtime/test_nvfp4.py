"""NVFP4 weights: the reference, Hopper's tiles, and preparing weights and experts."""

import itertools
import math

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import random_tokens
from mx_kernels.backends.hopper import folding, packing
from mx_kernels.backends.hopper.layout import scales_size
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import FOLDED, MIXED, NVFP4
from tests.moe.cases import SMALL
from tests.runtime.data import assert_same_bytes, row_error, varied
from tests.runtime.nvfp4_cases import Stack, random_weight, values_in

E4M3 = torch.float8_e4m3fn


def tile_byte(tile, r, k):
    warp, half, group, block, high, quad, i = r // 16, r // 8 % 2, r % 8, k // 32, k // 16 % 2, k // 4 % 4, k % 4
    word = tile.view(torch.int32)[512 * half + 4 * (32 * warp + 4 * group + quad) + block].item()
    flag, s = divmod(tile[4096 + 16 * (8 * warp + group) + 8 * half + 2 * block + high].item(), 128)
    assert 16 <= s <= 103 and flag == (1 <= s % 8 <= 5)
    t, sign = s + 4 + flag, word >> 8 * i + 7 - 4 * high & 1
    return [0, s - 8, t, s, s + 8, t + 8, s + 16, t + 16][word >> 16 * high + 4 * i & 7] | sign << 7


def test_tiles_follow_the_documented_formulas_and_hold_the_stated_rounding():
    given = random_weight(70, 160)
    given[0][3], given[0][4, :8] = 0, 0
    folded, expected = folding.fold(*given), nvfp4.rounded(*given)
    cells = itertools.product(range(128), range(0, 256, 3))
    stored = [tile_byte(folded.tiles[n // 64, k // 128], n % 64, k % 128) for n, k in cells]
    stored = torch.tensor(stored, dtype=torch.uint8).view(E4M3).double().view(128, -1)
    assert torch.equal(stored[:70, :54] * folded.scales[:70, None], expected[:, ::3])
    assert not stored[70:].any() and not stored[:, 54:].any()
    assert torch.equal(
        packing.folded_elements(folded.tiles, NVFP4, 70, 160).double() * folded.scales[:70, None], expected
    )


@pytest.mark.parametrize("scales", [(1, 16), (40, 127)])
def test_inside_the_window_a_value_is_rounded_to_four_significant_bits(scales):
    payload, scales, overall = random_weight(64, 256, scales=scales)
    mantissa, exponent = nvfp4.scaled(payload, scales).double().frexp()
    expected = torch.ldexp((mantissa * 16).round() / 16, exponent) * overall[:, None]
    assert torch.equal(nvfp4.rounded(payload, scales, overall), expected)
    folded = folding.fold(payload, scales, overall)
    assert torch.equal(folding.values(folded.tiles, folded.scales, NVFP4, 256, torch.float64), expected)
    assert folded.objection is None and len(folded.residue.positions) == 0


def test_the_scale_of_an_empty_block_does_not_move_the_window():
    """ModelOpt gives such blocks a scale of their own, which may be the row's largest."""
    payload, scales, overall = random_weight(8, 64, scales=(1, 16))
    payload[:, :8], scales[:, 0] = 0x88, 448
    assert len(folding.fold(payload, scales, overall).residue.positions) == 0


@pytest.mark.parametrize(("n", "k"), [(1, 32), (200, 96), (65, 288)])
def test_any_bytes_come_back_in_any_chunks(monkeypatch, n, k):
    given = random_weight(n, k, scales=(0, 127))
    whole = folding.fold(*given)
    monkeypatch.setattr(folding, "_CHUNK_ELEMENTS", 1)
    chunked = folding.fold(*given)
    assert_same_bytes((chunked.tiles, chunked.scales), (whole.tiles, whole.scales))
    assert_same_bytes(folding.unfold(chunked.tiles, chunked.scales, NVFP4, chunked.residue), given[:2])


@pytest.mark.parametrize(("arch", "backend"), [("cpu", "reference"), ("sm_90", "cutedsl"), ("sm_100", "triton")])
def test_fused_projections_keep_their_own_global_scales(simulate, arch, backend):
    calls, widths = simulate(arch), [128, 32, 32]
    parts = [nvfp4.quantize(torch.randn(n, 1024) * 10.0**i) for i, n in enumerate(widths)]
    payload, scales, overall = (torch.cat([torch.atleast_1d(x) for x in each]) for each in zip(*parts, strict=True))
    weight = mx.prepare_weight(payload, scales, "nvfp4", global_scale=overall, widths=widths)
    assert weight.data.nbytes + weight.scales.nbytes <= 1.02 * (payload.nbytes + scales.nbytes)
    assert_same_bytes(weight.unpack(), (payload, scales))
    x = mx.quantize(torch.randn(5, 1024), "mxfp8")
    for out, part in zip(mx.gemm(*x, weight).split(widths, -1), parts, strict=True):
        assert row_error(out, mx.dequantize(*x, "mxfp8").double() @ values_in(weight.layout, *part).T) < 5e-3
    assert calls == [(backend, 5)] and mx.select_backend(arch, "nvfp4", 5, 192, 1024) == backend


def test_a_weight_that_the_window_would_harm_stays_exact_or_is_refused(simulate, caplog):
    calls, (payload, scales, overall) = simulate("sm_90"), random_weight(8, 128)
    scales[0, 2:] = 2.0**-8
    weight = mx.prepare_weight(payload, scales, "nvfp4", global_scale=overall)
    x = torch.zeros(1, 128)
    x[0, 32:64] = 1
    assert row_error(mx.gemm(*mx.quantize(x, "mxfp8"), weight), x @ nvfp4.dequantize(payload, scales, overall).T) < 5e-3
    assert calls == [("triton", 1)] and "exact and slower Triton GEMM" in caplog.text
    with pytest.raises(RuntimeError, match="must stay folded"):
        prepare_in_layout(FOLDED, payload, scales, "nvfp4", global_scale=overall)


@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
def test_a_gemm_traces_with_symbolic_sizes(simulate, arch):
    simulate(arch)
    payload, scales, _ = random_weight(72, 160)
    weight, x = mx.prepare_weight(payload, scales, "nvfp4", global_scale=0.5), mx.quantize(varied(3, 160), "mxfp8")
    compiled = torch.compile(mx.gemm, backend="aot_eager", dynamic=True, fullgraph=True)
    assert torch.equal(compiled(*x, weight), mx.gemm(*x, weight))


def scales_with(byte):
    scales = torch.ones(4, 4).to(E4M3)
    scales.view(torch.uint8)[2, 1] = byte
    return scales


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"global_scale": None}, "global_scale is missing"),
        *(({"global_scale": x}, "global_scale holds") for x in (0, -1.0, math.inf, math.nan, 1e-60, 1e60)),
        ({"global_scale": torch.tensor([1.0, 1.0, 0.0, 1.0])}, "global_scale holds 0.0"),
        ({"global_scale": torch.ones(2)}, r"global_scale has shape \[2\].*widths"),
        ({"global_scale": torch.ones(2, 2)}, "global_scale has shape"),
        ({"global_scale": torch.ones(2), "widths": [1, 2]}, "add up to the weight's 4 rows"),
        ({"global_scale": torch.ones(1).int()}, "global_scale has dtype"),
        ({"global_scale": "1"}, "global_scale is a str"),
        ({"scales": torch.ones(4, 4).byte()}, "scales has dtype torch.uint8"),
        ({"scales": torch.ones(4, 2).to(E4M3)}, r"scales has shape \[4, 2\]; expected \[4, 4\]"),
        ({"scales": scales_with(0xB8)}, r"scales\[2, 1\] is -1.0"),
        ({"scales": scales_with(0x7F)}, r"scales\[2, 1\] is nan"),
        ({"payload": torch.ones(4, 24).byte()}, "K=48"),
        ({"layout": "swizzle_128x4"}, "layout='swizzle_128x4' does not apply"),
        ({"format": "mxfp4"}, "global_scale applies to format='nvfp4' only"),
    ],
)
def test_a_bad_weight_is_refused_by_name(given, message):
    good = {"payload": torch.ones(4, 32).byte(), "scales": scales_with(0), "format": "nvfp4", "global_scale": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        mx.prepare_weight(**good | given)


def test_it_is_no_format_for_activations():
    with pytest.raises(ValueError, match="weights only"):
        mx.quantize(torch.ones(1, 32), "nvfp4")
    with pytest.raises(ValueError, match="activations='nvfp4'"):
        mx.select_backend("sm_90", "nvfp4", 1, 64, 64, activations="nvfp4")


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", [FOLDED, MIXED, "row_major"])
def test_experts_keep_the_gates_global_scale_and_ups(layout, interleaved):
    stack = Stack.random(SMALL, "cpu")
    if layout == MIXED:
        stack.spoil(2)
    stack.exact = range(SMALL.experts) if layout == "row_major" else stack.exact
    (*gate_up, first), (*down, second) = stack.matrices
    first, second = first[:, :2], second[:, 0]
    stack.matrices = [(*gate_up, first.repeat_interleave(SMALL.intermediate, 1)), (*down, second[:, None])]
    if interleaved:
        gate_up = [each.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for each in gate_up]
    given = Stack(SMALL, [(*gate_up, first), (*down, second)])
    experts, batch = given.prepare(layout, interleaved=interleaved), random_tokens(20, SMALL, "cpu")
    assert experts.gate_up_scales.shape[1] <= scales_size(2 * SMALL.intermediate, SMALL.hidden)
    assert torch.equal(mx.fused_experts(batch[0], experts, *batch[1:]), stack.expected(*batch))


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, "is missing"),
        (torch.ones(3), "has shape"),
        (torch.ones(5, 2), "has shape"),
        (torch.zeros(5), "holds 0.0"),
    ],
)
def test_bad_global_scales_of_experts_are_refused_by_name(scales, message):
    stack = Stack.random(SMALL, "cpu")
    stack.matrices[1] = (*stack.matrices[1][:2], scales)
    with pytest.raises(ValueError, match=f"down_global_scales {message}"):
        stack.prepare()

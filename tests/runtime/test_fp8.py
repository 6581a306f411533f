"""FP8 weights keep their exact values in every form, and bad scales are refused."""

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Shape, random_tokens
from mx_kernels.backends.cpu import dequantize_weight
from mx_kernels.backends.hopper import folding, packing
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.spec import fp8
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import FOLDED, FP8, FP8_BLOCK
from tests.matrix import matrix
from tests.moe.cases import assert_matches
from tests.runtime.data import assert_same_bytes, row_error, varied
from tests.runtime.fp8_cases import BLOCKS, W8A8, Stack, formats, patchy, quantized
from tests.runtime.uneven_weights import BOUND, WEAK_COLUMNS, drawn, leaning, product

PAYLOAD = torch.randn(200, 160).to(torch.float8_e4m3fn)


def held(weight):
    return dequantize_weight(weight.data, weight.scales, weight.format, weight.layout, weight.k, torch.float64)


def multiply(x, weight):
    return mx.gemm(*mx.quantize(x, "mxfp8"), weight, out_dtype=torch.float32 if weight.layout != FOLDED else x.dtype)


@matrix(arch=["cpu", "sm_90", "sm_100"], block=[None, (128, 128), (8, 256)], shape=[(200, 416), (576, 128), (3, 32)])
def test_a_weight_keeps_its_values_and_its_bytes(simulate, arch, block, shape):
    simulate(arch)
    payload, scales, values = quantized(patchy(*shape), block)
    weight, x = mx.prepare_weight(payload, scales, "fp8", block=block), varied(5, shape[1], spread=2)
    assert (weight.format, weight.layout == FOLDED) == ("fp8_block" if block else "fp8", arch == "sm_90")
    assert torch.equal(held(weight), values) and torch.equal(
        fp8.dequantize(payload, scales, block, values.dtype), values
    )
    assert_same_bytes(weight.unpack()[:1], [payload])
    assert row_error(multiply(x, weight), product(x, values)) < 5e-3


@pytest.mark.parametrize("block", [None, (128, 128)])
def test_fused_projections_keep_their_own_scales(block):
    parts = [quantized(patchy(n, 160) * size, block or (n, 160)) for n, size in ((136, 1), (40, 90), (13, 0.01))]
    payload, scales, values = (torch.cat(each) for each in zip(*parts, strict=True))
    weight = prepare_in_layout(FOLDED, payload, scales, "fp8", block=block, widths=[136, 40, 13])
    assert torch.equal(held(weight), values)


def test_factors_follow_all_the_tiles_in_their_order():
    payload, scales, _ = quantized(patchy(70, 160), (8, 128))
    weight = prepare_in_layout(FOLDED, payload, scales, "fp8", block=(8, 128))
    flat = weight.data.view(torch.uint8).flatten()
    assert weight.data.shape == (2, 2, 8192 + 32)
    for n, k in ((0, 0), (9, 130), (63, 127), (69, 159)):
        tile, r, column = n // 64 * 2 + k // 128, n % 64, k % 128
        element = flat[tile * 8192 + r * 128 + (column // 16 ^ r % 8) * 16 + column % 16].view(FP8.dtype).double()
        factor = flat[4 * 8192 :].view(torch.float32)[8 * tile + r // 8]
        assert element * factor * weight.scales[n] == payload[n, k].double() * scales[n // 8, k // 128]


@formats
def test_rows_fill_the_range_of_the_total_whatever_their_scales(format):
    """Here the elements are tiny, and a block of zeros has a scale far above the others."""
    payload, scales = (torch.randn(64, 384) / 16).to(FP8.dtype), torch.full((8, 3) if BLOCKS[format] else (), 3e-7)
    payload.view(torch.uint8)[:, :128] = 0
    if BLOCKS[format]:
        scales[:, 0] = 1
    weight = prepare_in_layout(FOLDED, payload, scales, "fp8", block=BLOCKS[format])
    largest = packing.folded_elements(weight.data, FP8_BLOCK if BLOCKS[format] else FP8, 64, 384).abs().amax(1)
    assert (largest <= 448).all() and (largest > 56).all()
    assert torch.equal(held(weight), payload.double() * torch.tensor(3e-7).item())


@formats
@pytest.mark.parametrize(
    "seeds", [range(24), pytest.param(range(24, 200), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_any_weight_is_exact_and_meets_any_activation(simulate, format, seeds):
    simulate("sm_90")
    block = (128, 128) if BLOCKS[format] else None
    for seed in seeds:
        payload, scales, values = quantized(drawn(seed, 136, 736, *WEAK_COLUMNS * (seed % 2)), block)
        weight, x = mx.prepare_weight(payload, scales, "fp8", block=block), leaning(seed, 16, values)
        assert weight.layout == FOLDED or seed % 2 == 0, seed
        assert torch.equal(held(weight), values), seed
        assert_same_bytes(weight.unpack()[:1], [payload])
        assert row_error(multiply(x, weight), product(x, values)) < BOUND, seed


@formats
def test_chunks_change_nothing(monkeypatch, format):
    *given, _ = quantized(drawn(1, 200, 416, *WEAK_COLUMNS), BLOCKS[format])
    whole = prepare_in_layout(FOLDED, *given, "fp8", block=BLOCKS[format])
    monkeypatch.setattr(folding, "_CHUNK_ELEMENTS", 1)
    chunked = prepare_in_layout(FOLDED, *given, "fp8", block=BLOCKS[format])
    assert_same_bytes((chunked.data, chunked.scales, *chunked.unpack()), (whole.data, whole.scales, *whole.unpack()))


@matrix(dtype=[torch.float32, torch.float8_e8m0fnu], block=[(128, 128), (1, 32)])
def test_powers_of_two_are_mxfp8(dtype, block):
    scales = (2.0 ** torch.randint(-9, -6, (-(-200 // block[0]), -(-160 // block[1])))).to(dtype)
    weight = mx.prepare_weight(PAYLOAD, scales, "fp8", block=block)
    assert weight.format == "mxfp8" and torch.equal(held(weight), fp8.dequantize(PAYLOAD, scales, block, torch.float64))


def test_a_reload_keeps_the_kind_of_scales():
    powers, more = torch.ones(2, 2), {"format": "fp8", "block": (128, 128)}
    assert prepare_in_layout(FOLDED, PAYLOAD, powers, **more, powers_of_two=False).format == "fp8_block"
    assert prepare_in_layout(FOLDED, PAYLOAD, powers * -3, **more, powers_of_two=True, dummy=True).format == "mxfp8"
    with pytest.raises(ValueError, match="scales holds a scale that is no power of two"):
        prepare_in_layout(FOLDED, PAYLOAD, powers * 3, **more, powers_of_two=True)


@pytest.mark.parametrize(
    ("scales", "more", "message"),
    [
        (None, {}, "scales is missing"),
        (torch.tensor([[1.0, 1], [-2, 1]]), {"block": (128, 128)}, r"scales\[1, 0\] is -2"),
        (float("inf"), {}, "scales is inf"),
        (torch.full((200,), torch.nan), {}, r"scales\[0\] is nan"),
        (torch.ones(2, 2, dtype=torch.uint8), {"block": (128, 128)}, "scales has dtype torch.uint8"),
        (torch.ones(2, 2), {}, r"scales has shape \[2, 2\]; expected 1 or 200"),
        (torch.rand(2, 1), {"block": (128, 128)}, r"scales has shape \[2, 1\]; expected \[2, 2\]"),
        (torch.rand(4, 3), {"block": (64, 64)}, r"block=\(64, 64\) is not a multiple of \(8, 128\)"),
        (torch.rand(2, 2), {"block": 128}, "block=128 is not two positive"),
        (torch.rand(2, 2), {"block": (128, 128), "widths": [100, 100]}, "must be multiples of 8"),
        (1.0, {"global_scale": 2.0}, "global_scale applies to format='nvfp4' only"),
    ],
)
def test_bad_scales_are_refused(scales, more, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.prepare_weight(PAYLOAD, scales, "fp8", **more)


@matrix(arch=["cpu", "sm_90"], block=[None, (128, 128)], activation=["silu", "relu2"])
def test_experts_keep_their_values(simulate, arch, block, activation):
    simulate(arch)
    shape = Shape(3, 2, 160, 192, Gating(activation))
    stack, batch = Stack.random(shape, block, "cpu"), random_tokens(4, shape, "cpu")
    stack.matrices[1][-1][:, 7] *= 2.0**-9
    experts = stack.prepare()
    assert (experts.layout == FOLDED) == (arch == "sm_90")
    assert all(torch.equal(*each) for e in range(3) for each in zip(experts.values(e), stack.values(e), strict=True))
    out = mx.fused_experts(batch[0], experts, *batch[1:], activation=activation)
    assert_matches(out, stack.expected(*batch, gating=shape.gating), W8A8)


def test_a_bad_scale_of_an_expert_is_named():
    gate_up, down = (torch.ones(2, *each).to(FP8.dtype) for each in ((64, 32), (32, 32)))
    with pytest.raises(ValueError, match=r"down_scales\[1\] is -1"):
        mx.prepare_experts(gate_up, torch.ones(2), down, torch.tensor([1.0, -1]), "fp8")
    with pytest.raises(ValueError, match=r"gate_up_scales has shape \[2, 1, 1\]; expected \[2, 2, 1\]"):
        mx.prepare_experts(gate_up, torch.rand(2, 1, 1), down, torch.rand(2, 1, 1), "fp8", block=(128, 128))
    with pytest.raises(ValueError, match=r"gate_up_scales has shape \[\]"):
        mx.prepare_experts(gate_up, 0.3, down, 0.3, "fp8", block=(128, 128))

"""On Hopper a layer gives the product of its MX operands, whatever its weight and its input, or says that it cannot."""

from dataclasses import replace

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Recipe, Shape, random_tokens
from mx_kernels import backends, ops
from mx_kernels.ops.functional import quantize_weight
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.spec import experts as reference
from mx_kernels.spec.formats import FOLDED, MIXED
from tests.matrix import matrix
from tests.moe.cases import assert_matches
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.uneven_weights import (
    BOUND,
    WEAK_COLUMNS,
    WEIGHTS,
    Mixture,
    drawn,
    layer_of,
    leaning,
    lopsided,
    product,
)

SHAPES = (64, 4096), (200, 736), (96, 8192 + 96)


@pytest.fixture(autouse=True)
def hopper(simulate):
    return simulate("sm_90")


@pytest.mark.parametrize("format", WEIGHTS)
@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_any_weight_gives_the_exact_product_and_its_own_bytes(format, seeds):
    layouts = set()
    for seed in seeds:
        weight, activations = drawn(seed, *SHAPES[seed % 3]), "mxfp8" if seed % 4 else "mxfp4"
        layer, values = layer_of(weight, format, activations=activations)
        x = leaning(seed, 24, values)
        assert row_error(layer(x), product(x, values, activations)) < BOUND, seed
        assert_same_bytes(layer.state_dict().values(), quantize_weight(weight, format))
        layouts.add(layer.layout)
    assert layouts == {FOLDED, "row_major"}


@pytest.mark.parametrize("format", WEIGHTS)
def test_dead_and_weak_columns_stay_on_the_fast_kernels_also_in_a_reload(format):
    reloaded = [layer_of(torch.randn(*shape), format, strict=True)[0] for shape in SHAPES]
    for seed in range(6):
        layer, values = layer_of(drawn(seed, *SHAPES[seed % 3], *WEAK_COLUMNS), format, strict=True)
        x, other = leaning(seed, 24, values), reloaded[seed % 3]
        addresses = [each.data_ptr() for each in other.buffers()]
        other.load_state_dict(layer.state_dict())
        assert layer.layout == other.layout == FOLDED and addresses == [each.data_ptr() for each in other.buffers()]
        assert row_error(layer(x), product(x, values)) < BOUND and torch.equal(other(x), layer(x)), seed
        assert row_error(layer.weight.T[values.any(0)], values.T[values.any(0)]) < 5e-3


@matrix(format=WEIGHTS, weakness=[16, 32, 45])
def test_a_column_of_which_four_bits_leave_a_few_elements_stays_on_the_fast_kernels(format, weakness):
    weight = torch.randn(1024, 4096)
    weight[:, 5::100] /= weakness
    layer, values = layer_of(weight, format, strict=True)
    x = leaning(weakness, 48, values)
    assert row_error(layer(x), product(x, values)) < BOUND


@pytest.mark.parametrize("format", WEIGHTS)
def test_a_token_that_meets_only_tiny_columns_keeps_its_precision(format):
    weight, x = torch.randn(64, 128), torch.zeros(3, 128, dtype=torch.bfloat16)
    weight[:, :32] *= 2.0**-14 if format == "nvfp4" else 2.0**-100
    x[:, :32] = torch.randn(3, 32)
    layer, values = layer_of(weight, format, strict=True)
    assert row_error(layer(x), product(x, values)) < 5e-3


@pytest.mark.parametrize("format", WEIGHTS)
def test_an_ordinary_weight_has_no_shifts(format):
    layer, values = layer_of(torch.randn(256, 14336) * torch.rand(256, 1).exp2(), format, strict=True)
    x = torch.randn(4, 14336, dtype=torch.bfloat16)
    assert (layer.packed_scales[256:-4].view(torch.uint8) == 127).all() and not layer.packed_scales[-4:].any()
    assert row_error(layer(x), product(x, values)) < 5e-3


@matrix(format=WEIGHTS, huge=[32, 64, 96], size=[2.0**13, 2.0**17])
def test_one_row_among_thousands_keeps_its_small_blocks(format, huge, size):
    weight, x = torch.randn(4096, 128), torch.randn(8, 128, dtype=torch.bfloat16)
    weight[7, :huge], x[:, :huge] = weight[7, :huge] * size, 0
    layer, values = layer_of(weight, format)
    assert row_error(layer(x).T[7], product(x, values).T[7]) < BOUND


@pytest.mark.parametrize("format", WEIGHTS[:2])
def test_a_weak_row_keeps_its_small_blocks_too(format):
    weight, x = torch.randn(256, 128), torch.randn(8, 128, dtype=torch.bfloat16)
    weight[7, 32:], x[:, :32] = weight[7, 32:] * 2.0**-20, 0
    layer, values = layer_of(weight, format)
    assert row_error(layer(x).T[7], product(x, values).T[7]) < BOUND


@pytest.mark.parametrize("format", WEIGHTS)
def test_nan_on_a_dead_column_still_spoils_its_token(format):
    weight, x = torch.randn(64, 128), torch.randn(3, 128, dtype=torch.bfloat16)
    weight[:, 32:64], x[1, 40] = 0, torch.inf
    assert layer_of(weight, format, strict=True)[0](x).isnan().all(-1).tolist() == [False, True, False]


@pytest.mark.parametrize("format", WEIGHTS)
def test_a_reload_that_cannot_be_folded_is_refused_and_changes_nothing(format):
    (layer, _), (exact, values) = layer_of(torch.randn(64, 128), format), layer_of(lopsided(64, 128), format)
    x = torch.randn(3, 128, dtype=torch.bfloat16)
    before = layer(x)
    with pytest.raises(RuntimeError, match=r"folding the .* must stay folded.*assign=True"):
        layer.load_state_dict(exact.state_dict())
    assert torch.equal(layer(x), before)
    layer.load_state_dict(exact.state_dict(), assign=True)
    assert layer.layout == "row_major" and row_error(layer(x), product(x, values)) < 5e-3


@matrix(format=WEIGHTS, layout=["row_major", "swizzle_128x4"], backend=["auto", "triton"])
def test_an_activation_in_a_public_layout_is_folded_for_its_weight(monkeypatch, format, layout, backend):
    stored = quantize_weight(drawn(3, 64, 736, *WEAK_COLUMNS), format)
    weight = mx.prepare_weight(*stored[:2], format, global_scale=stored[2] if format == "nvfp4" else None, strict=True)
    values = layer_of(drawn(3, 64, 736, *WEAK_COLUMNS), format)[1]
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", backend)
    weight, x = replace(weight, options="{}"), leaning(0, 24, values)
    assert (
        row_error(mx.gemm(*mx.quantize(x, "mxfp8", layout=layout), weight, layout=layout), product(x, values)) < BOUND
    )
    with pytest.raises(ValueError, match="layout='sm90_folded' is not one of"):
        mx.gemm(*mx.quantize(x, "mxfp8", layout=FOLDED), weight, layout=FOLDED)


def test_targets_are_checked():
    x, scales = torch.randn(2, 128), layer_of(torch.randn(64, 128), "mxfp8")[0].packed_scales
    for layout, targets, message in (
        ("row_major", [scales], "takes 0"),
        (FOLDED, [scales] * 5, "takes 4"),
        (FOLDED, [scales[:8]], "scales of a folded weight"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.quantize(x, "mxfp8", "rceil", layout, targets)


def test_a_launch_parts_the_copy_of_a_misaligned_weight_from_its_gemm(monkeypatch, hopper):
    weight = prepare_in_layout(FOLDED, *mx.quantize(torch.randn(64, 128), "mxfp8"), "mxfp8")
    moved = weight.data.new_empty(weight.data.numel() + 1)[1:].view_as(weight.data).copy_(weight.data)
    x = mx.quantize(torch.randn(3, 128), "mxfp8")
    monkeypatch.setattr(backends, "settle", lambda device: hopper.append("settled"))
    assert torch.equal(mx.gemm(*x, weight), mx.gemm(*x, replace(weight, data=moved)))
    assert hopper == [("cutedsl", 3), "settled", ("cutedsl", 3)]


@pytest.mark.parametrize("format", WEIGHTS)
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.full)], ids=["few", "many"])
def test_any_experts_give_the_exact_products(format, seeds):
    shape, layouts = Shape(experts=3, top_k=1, hidden=736, intermediate=352), set()
    for seed in seeds:
        mixture = Mixture(seed, format, shape, kinds=WEAK_COLUMNS if seed % 2 else ())
        _, ids, weights = random_tokens(12, shape, "cpu")
        assert row_error(*mixture.downs_alone(ids, weights)) < BOUND, seed
        x = mixture.leaning(ids[:, 0], down=False)
        for expert in range(shape.experts):
            seen = reference.rounded(x, "mxfp8", shifts=mixture.experts.shifts(expert)[0])
            assert row_error(seen @ mixture.experts.values(expert)[0].T, product(x, mixture.values(expert)[0])) < BOUND
        if seed % 2:
            assert mixture.experts.layout == FOLDED
            # The bound is on a GEMM's row. numerics.md says how far it carries through a gate with 4-bit weights.
            x = x if format == "mxfp8" else x.clamp(-1e4, 1e4)
            out = mx.fused_experts(x, mixture.experts, ids, weights)
            assert_matches(out, mixture.expected(x, ids, weights), Recipe("mxfp8"))
        layouts.add(mixture.experts.layout)
    assert layouts == {FOLDED, MIXED}

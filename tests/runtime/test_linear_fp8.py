"""``MXLinear`` with an FP8 weight."""

import copy
import io

import pytest
import torch

import mx_kernels as mx
from mx_kernels.spec.formats import FOLDED
from tests.matrix import matrix
from tests.runtime.data import assert_same_bytes, row_error
from tests.runtime.fp8_dialects import in_mxfp8, quantized

KINDS = {
    "tensor": ("tensor", None, False, "fp8"),
    "channel": ("channel", None, False, "fp8"),
    "block": ("block", (128, 128), False, "fp8_block"),
    "powers": ("block", (32, 32), True, "mxfp8"),
}


def drawn(kind):
    """A state dict with partial blocks, and its values."""
    how, block, powers, _ = KINDS[kind]
    payload, scales, values = quantized(torch.randn(200, 160), how, block, powers)
    return {"weight": payload, "weight_scale": scales.reshape(()) if how == "tensor" else scales}, values


def assert_is(layer, state, values):
    x = torch.randn(5, 160)
    assert list(layer.state_dict()) == list(state)
    assert_same_bytes(layer.state_dict().values(), state.values())
    assert row_error(layer(x), in_mxfp8(x) @ values.double().T) < 5e-3
    assert row_error(layer.weight.clone(), values) < 1e-3


@matrix(kind=KINDS, arch=["cpu", "sm_90"])
def test_it_keeps_its_bytes_and_scales_through_copies_casts_and_reloads(simulate, kind, arch):
    simulate(arch)
    (state, values), (other, other_values) = drawn(kind), drawn(kind)
    layer = mx.MXLinear(**copy.deepcopy(state), block=KINDS[kind][1], dtype=torch.float32)
    assert (layer.weights, layer.format, layer.layout == FOLDED) == ("fp8", KINDS[kind][3], arch == "sm_90")
    torch.save(layer, file := io.BytesIO())
    for each in (
        layer.half().float(),
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_is(each, state, values)
    addresses = [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(other)
    assert_is(layer, other, other_values)
    assert [each.data_ptr() for each in layer.buffers()] == addresses
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert_is(layer, state, values)


def test_a_reload_in_place_keeps_the_first_format():
    (floats, float_values), powers = drawn("block"), quantized(torch.randn(200, 160), "block", powers=True)
    state = {"weight": powers[0], "weight_scale": powers[1]}
    layer = mx.MXLinear(**copy.deepcopy(floats), block=(128, 128), dtype=torch.float32)
    layer.load_state_dict(state)
    assert layer.format == "fp8_block"
    layer.load_state_dict(copy.deepcopy(state), assign=True)
    assert layer.format == "mxfp8"
    with pytest.raises(RuntimeError, match="no power of two"):
        layer.load_state_dict(floats)
    assert_is(layer, state, powers[2])
    layer.load_state_dict(floats, assign=True)
    assert_is(layer, floats, float_values)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (torch.ones(2, 1), r"0.weight_scale has shape \[2, 1\]; expected \[2, 2\]"),
        (-torch.ones(2, 2), r"0.weight_scale\[0, 0\] is -1"),
        (torch.ones(2, 2, dtype=torch.uint8), "0.weight_scale has dtype torch.uint8"),
    ],
)
def test_bad_scales_are_named_and_change_nothing(scales, message):
    state, values = drawn("block")
    model = torch.nn.Sequential(mx.MXLinear(**copy.deepcopy(state), block=(128, 128), dtype=torch.float32))
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict({"0.weight": drawn("block")[0]["weight"], "0.weight_scale": scales})
    assert_is(model[0], state, values)


def test_a_number_is_a_scale_and_the_layer_compiles_whole():
    payload, x = torch.randn(8, 32).to(torch.float8_e4m3fn), torch.randn(3, 32)
    out = torch.compile(mx.MXLinear(payload, 0.75), backend="eager", fullgraph=True)(x)
    assert row_error(out, 0.75 * in_mxfp8(x) @ payload.double().T) < 1e-6

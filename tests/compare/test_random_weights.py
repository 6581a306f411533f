"""Random weights have a trained model's size in every format, whatever bytes were there before."""

import pytest
import torch

import mx_kernels as mx
from fusion_passes.compare.random_weights import randomize
from mx_kernels.spec import nvfp4

FP8, BYTE = torch.float8_e4m3fn, torch.uint8


def randomized(**forms):
    """Each tensor starts as bytes that read as NaN."""
    tensors = {name: torch.empty(shape, dtype=dtype) for name, (dtype, *shape) in forms.items()}
    for each in tensors.values():
        each.view(BYTE).fill_(255)
    randomize(torch.nn.ParameterDict({name: torch.nn.Parameter(each, False) for name, each in tensors.items()}))
    return tensors.values()


def assert_trained_size(values):
    assert 0.015 < values.std() < 0.025


@pytest.mark.parametrize("experts", [(), (2,)])
@pytest.mark.parametrize(("format", "dtype", "width"), [("mxfp8", FP8, 64), ("mxfp4", BYTE, 32)])
def test_mx(format, dtype, width, experts):
    stored = randomized(w13_weight=(dtype, *experts, 8, width), w13_weight_scale=(BYTE, *experts, 8, 2))
    assert_trained_size(mx.dequantize(*stored, format))


def test_compressed_tensors_nvfp4_holds_the_reciprocal_of_its_global_scale():
    *stored, reciprocals = randomized(
        weight_packed=(BYTE, 8, 32), weight_scale=(FP8, 8, 4), weight_global_scale=(torch.float32, 2)
    )
    assert_trained_size(nvfp4.dequantize(*stored, 1 / reciprocals[1]))


def test_modelopts_nvfp4_experts():
    payload, scales, overall, input_scale = randomized(
        w2_weight=(BYTE, 2, 8, 32),
        w2_weight_scale=(FP8, 2, 8, 4),
        w2_weight_scale_2=(torch.float32, 2),
        w2_input_scale=(torch.float32, 2),
    )
    assert_trained_size(nvfp4.dequantize(payload[1], scales[1], overall[1]))
    assert input_scale.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_block_fp8(dtype):
    payload, scale = randomized(weight=(FP8, 128, 128), weight_scale_inv=(dtype, 1, 1))
    assert_trained_size(payload.float() * scale.float())


def test_fp8_fills_its_range_and_float_scales_are_no_powers_of_two():
    payload, scales = randomized(w2_weight=(FP8, 2, 128, 256), w2_weight_scale_inv=(torch.float32, 2, 1, 2))
    assert (payload.float().view(2, 128, 2, 128).abs().amax((1, 3)) >= 352).all()
    assert len(scales.unique()) == 4 and (scales.frexp().mantissa != 0.5).all()

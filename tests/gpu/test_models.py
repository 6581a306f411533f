"""Whole models on the GPU, against the same on the CPU."""

import copy

import pytest
import torch

import mx_kernels as mx
from mx_kernels.models.stream import quantize_checkpoint
from mx_kernels.spec.formats import FOLDED
from tests.runtime.data import FORMATS, assert_same_bytes, row_error
from tests.runtime.models import build

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("weights", FORMATS)
def test_a_checkpoint_has_the_same_bytes_from_either_device(tmp_path, weights):
    build("granitemoe").save_pretrained(tmp_path / "in")
    for device in ("cpu", "cuda"):
        quantize_checkpoint(tmp_path / "in", tmp_path / device, weights, device=device)
    assert (tmp_path / "cuda/model.safetensors").read_bytes() == (tmp_path / "cpu/model.safetensors").read_bytes()


@torch.no_grad()
def test_gpt_oss_experts_move_to_the_gpu_and_reload_under_a_captured_graph():
    mx.quantize_model(model := build("gpt_oss"), "mxfp4", experts=True, ignore="self_attn.*")
    first, second = (layer.mlp.experts for layer in model.model.layers)
    inputs = torch.randn(24, 64).bfloat16(), torch.rand(24, 4).argsort()[:, :2], torch.rand(24, 2).bfloat16()
    moved, on_gpu = copy.deepcopy(first).cuda(), [each.cuda() for each in inputs]
    assert moved.mx.layout == FOLDED
    # Rounding the hidden activations to MXFP8 magnifies a difference in the first GEMM's last bit.
    assert row_error(moved(*on_gpu), first(*inputs)) < 0.05
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moved(*on_gpu)
    moved.load_state_dict(second.state_dict())
    graph.replay()
    assert row_error(out, second(*inputs)) < 0.05
    assert_same_bytes(moved.cpu().state_dict().values(), second.state_dict().values())

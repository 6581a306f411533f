"""MXLinear where its weight is folded."""

import copy
import pickle

import pytest
import torch
from torch import nn

import mx_kernels as mx
from mx_kernels.spec.formats import FOLDED
from tests.runtime.data import FORMATS, assert_same_bytes, row_error, varied

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("weights", FORMATS)
def test_moving_copying_and_saving_keep_the_bytes_and_one_copy(weights):
    on_host = mx.MXLinear(*mx.quantize(varied(1024, 2048, spread=3), weights), torch.randn(1024))
    saved = on_host.state_dict()
    layer = copy.deepcopy(on_host).cuda()
    assert layer.layout == FOLDED
    assert sum(each.nbytes for each in layer.buffers()) <= 1.02 * (
        saved["weight"].nbytes + saved["weight_scale"].nbytes
    )
    for other in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu()):
        assert_same_bytes(other.state_dict().values(), saved.values())
    assert row_error(layer.weight, on_host.weight) < 1e-3


@pytest.mark.parametrize(("weights", "activations"), [("mxfp8", None), ("mxfp4", None), ("mxfp4", "mxfp4")])
def test_the_gpu_agrees_with_the_cpu(weights, activations):
    linear = nn.Linear(576, 960, dtype=torch.bfloat16)
    on_host = mx.MXLinear.from_linear(linear, weights, activations)
    layer = mx.MXLinear.from_linear(linear.cuda(), weights, activations)
    assert_same_bytes(layer.state_dict().values(), on_host.state_dict().values())
    for m in (1, 40):
        x = torch.randn(2, m, 576, dtype=torch.bfloat16)
        assert row_error(layer(x.cuda()), on_host(x)) < 5e-3


def test_a_backend_forced_after_loading_reads_the_folded_weight(monkeypatch):
    on_host = mx.MXLinear.from_linear(nn.Linear(576, 960, dtype=torch.bfloat16), "mxfp4")
    layer, x = copy.deepcopy(on_host).cuda(), torch.randn(5, 576, dtype=torch.bfloat16)
    expected = on_host(x)
    monkeypatch.setenv("MX_FUSION_GEMM_BACKEND", "triton")
    assert layer.layout == FOLDED
    assert row_error(layer(x.cuda()), expected) < 5e-3

"""Generated code that calls the operators' bodies. A GPU gets it, and the CPU stands in for one here."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import mx_kernels as mx
from fusion_passes import codegen
from tests.passes.helpers import MLP, K, assert_same_bytes, linear, randn


def operators_and_results(model, inputs, partition):
    torch._dynamo.reset()
    options = {"graph_partition": partition, "fx_graph_cache": False}
    compiled = torch.compile(model, backend="mx_fusion", dynamic=True, fullgraph=True, options=options)
    compiled(*inputs)
    with profile() as recorded:
        results = compiled(*inputs)
    return {each.name.partition("::")[2] for each in recorded.events() if each.name.startswith("mx_kernels")}, results


@pytest.mark.parametrize(("partition", "grad"), [(False, False), (True, True)])
def test_no_call_is_dispatched_and_the_bits_are_the_same(monkeypatch, partition, grad):
    mlp, first, plain, gain = MLP(bias=True), linear(K, K), linear(K, K, "mxfp4"), randn(K)

    def model(x, residual, gates):
        total = plain(first(F.rms_norm(x, (K,), gain, 1e-5))) + residual
        clamped = mx.act_mul_and_quant(gates, "mxfp8", limit=1, alpha=1.702, beta=1)
        return mlp(F.rms_norm(total, (K,), gain, 1e-5)), total, *clamped

    inputs = randn(5, K), randn(5, K), randn(5, 4 * K)
    with torch.set_grad_enabled(grad):
        dispatched, expected = operators_and_results(model, inputs, partition)
        monkeypatch.setattr(codegen, "DEVICES", ("cpu",))
        left, results = operators_and_results(model, inputs, partition)
    assert dispatched == {"quantize", "act_mul_and_quant", "rms_norm_and_quant", "add_rms_norm_and_quant", "gemm"}
    assert not left
    assert_same_bytes(results, expected)

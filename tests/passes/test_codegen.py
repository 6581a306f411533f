"""Generated code that calls the operators' bodies. A GPU gets it, and the CPU stands in for one here."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.profiler import profile

import mx_kernels as mx
from fusion_passes import codegen
from mx_kernels import ops
from mx_kernels.plan import calls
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


@pytest.fixture
def direct(monkeypatch):
    monkeypatch.setattr(codegen, "DEVICES", ("cpu",))
    with fresh_cache():
        yield


def test_cached_code_binds_its_sites_again_and_then_decides_nothing(direct, hopper, monkeypatch):
    layer, x = linear(K, K), randn(40, K)
    for _ in range(2):
        torch._dynamo.reset()
        calls.forget()
        hits = counters["inductor"]["fxgraph_cache_hit"]
        compiled = torch.compile(layer, backend="mx_fusion", dynamic=True)
        assert torch.equal(compiled(x), expected := layer(x))
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    monkeypatch.setattr(calls, "find", None)
    assert torch.equal(compiled(x), expected)


def test_sites_that_differ_in_one_respect_do_not_share_a_call(direct, hopper):
    layers = linear(K, K), linear(K, K, bias=True), linear(K, 2 * K), linear(K, K, "mxfp4"), linear(K, K, low_m_max=0)
    x = randn(5, K)

    def model(x):
        return [layer(x) for layer in layers]

    results, (code,) = run_and_get_code(torch.compile(model, backend="mx_fusion"), x)
    assert not re.search(r"assert_\w+\(buf", code)
    assert sorted(hopper.launched) == ["cutedsl"] * 4 + ["cutlass"] and len(ops.gemm.sites) == 5
    assert_same_bytes(results, model(x))


def test_a_site_checks_each_call_whose_strides_or_variables_may_change(direct, hopper, monkeypatch):
    layer, wide = linear(K, K), randn(40, 3 * K)
    compiled = torch.compile(layer, backend="mx_fusion", dynamic=True)
    for x in (wide[:, :K], wide[:, : 2 * K].clone()[:, :K]):
        assert torch.equal(compiled(x), layer(x))
    assert not ops.linear.sites
    unlowered, x = torch.compile(lambda x: layer(x)), randn(40, K)
    for cut, backend in (("32", "cutlass"), ("64", "cutedsl")):
        monkeypatch.setenv("MX_FUSION_LOW_M_MAX", cut)
        unlowered(x)
        assert hopper.launched[-1] == backend

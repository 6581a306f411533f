"""A call that has been seen before only launches, and one that differs is checked."""

import functools
import gc
import re
import weakref
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, random_tokens
from mx_kernels import ops
from mx_kernels.backends.triton import launch, producers
from mx_kernels.plan import calls, dispatch, options
from mx_kernels.spec import checks
from tests.moe.cases import RECIPES, SMALL
from tests.runtime.data import row_error


@pytest.fixture
def launches(monkeypatch):
    """Sends CPU tensors down the producers' GPU path, and receives the arguments of each launch."""
    launched = []
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(launch, "load", lambda variant, device: lambda *arguments: launched.append(arguments))
    monkeypatch.setattr(producers, "_plan", producers._plan.__wrapped__)
    return launched


def good_calls():
    x, written = torch.ones(3, 64), ("mxfp8", "rceil", "row_major")
    payload, scales = x.to(torch.float8_e4m3fn), torch.full((3, 2), 127, dtype=torch.uint8)
    tensors = payload, scales, payload.clone(), scales.clone(), torch.ones(3)
    return {
        "quantize": (x, *written),
        "act_mul_and_quant": (x, x + 1, *written, "silu", 7.0, 1.702),
        "rms_norm_and_quant": (x, x[0], 1e-6, *written),
        "add_rms_norm_and_quant": (x, x + 1, x[0], 1e-6, *written),
        "gemm": (*tensors, "row_major", "mxfp8", "row_major", torch.float32, "auto", "{}"),
    }


def spoiled(value):
    if isinstance(value, torch.Tensor):
        return [value.view(torch.int8 if value.itemsize == 1 else torch.int32), value[..., :1]]
    return ["other"] if isinstance(value, str) else [torch.int8] if isinstance(value, torch.dtype) else []


@pytest.mark.parametrize("name", good_calls())
def test_a_bad_call_gets_the_same_error_after_a_good_one(launches, name):
    operator, good = getattr(ops, name), good_calls()[name]
    for index, bad in [(index, bad) for index, value in enumerate(good) for bad in spoiled(value)]:
        arguments = (*good[:index], bad, *good[index + 1 :])
        calls.forget()
        with pytest.raises((TypeError, ValueError)) as first:
            operator(*arguments)
        operator(*good)
        with pytest.raises(first.type, match=re.escape(str(first.value))):
            operator(*arguments)


@pytest.mark.parametrize("name", good_calls())
def test_a_second_call_decides_nothing_and_no_tensor_is_kept(launches, monkeypatch, name):
    arguments = good_calls()[name]
    results = getattr(ops, name)(*arguments)
    tensors = [each for each in (*arguments, *(results if name != "gemm" else [results])) if torch.is_tensor(each)]
    held = [weakref.ref(each.untyped_storage()) for each in tensors]
    del arguments, results, tensors
    gc.collect(0)
    assert not any(each() is not None for each in held)
    for module, function in ((checks, "width"), (dispatch, "plan"), (options, "from_json"), (producers, "_plan")):
        monkeypatch.setattr(module, function, None)
    result = getattr(ops, name)(*good_calls()[name])
    assert result.tolist() == [[65.0] * 3] * 3 if name == "gemm" else len(launches) == 2


def test_one_row_needs_no_kernel_that_many_did_not_build(launches, monkeypatch):
    built, x = set(), torch.ones(100, 65)[:, :64]
    monkeypatch.setattr(launch, "load", lambda variant, device: built.add(variant) or (lambda *arguments: None))
    for m in (100, 2, 1):
        mx.quantize(x[:m], "mxfp8")
        assert {each.constants[-1] for each in built} == {"strided"}


@pytest.mark.parametrize(
    ("gate", "up", "step", "access"),
    [
        (0, 128, 1, "dense"),
        (1, 128, 1, "strided"),
        (0, 129, 1, "strided"),
        (8, 9, 2, "interleaved"),
        (0, 17, 2, "strided"),
        (1, 2, 2, "strided"),
    ],
)
def test_a_bound_producer_chooses_its_kernel_by_each_calls_addresses(launches, monkeypatch, gate, up, step, access):
    x = torch.ones(3, 256)
    monkeypatch.setattr(launch, "load", lambda variant, device: lambda *_: launches.append(variant.constants[7]))
    first = (x[:, :64], x[:, 64:128]) if step == 1 else (x[:, :128:2], x[:, 1:128:2])
    call = ops.act_mul_and_quant.bind(*first, "mxfp8", "rceil", "row_major")
    call(*(x[:, start::step][:, :64] for start in (gate, up)))
    assert launches == [access]


def test_a_call_that_needs_no_gradient_is_dispatched_once():
    x = torch.ones(1, 32, requires_grad=True)
    with mock.patch.object(type(ops.quantize), "redispatch", side_effect=AssertionError), torch.no_grad():
        assert ops.quantize(x, "mxfp8", "rceil", "row_major")[1].tolist() == [[119]]


@pytest.fixture(params=["MXLinear", "fused_experts"])
def eager(request):
    """A function of x that has been called once, that x, and the name of the last operator that it stands for."""
    x, ids, weights = random_tokens(4, SMALL, torch.device("cpu"))
    if request.param == "MXLinear":
        function, name = mx.MXLinear.from_linear(torch.nn.Linear(SMALL.hidden, 32)), "gemm"
    else:
        experts, name = Checkpoint.random(SMALL, RECIPES["w4a8"], x.device).prepare(), "fused_experts"
        function = functools.partial(mx.fused_experts, experts=experts, topk_ids=ids, topk_weights=weights, limit=7)
    function(x)
    return function, x, f"mx_kernels::{name}"


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_eager_call_skips_the_dispatcher_and_gives_the_operators_result(eager, monkeypatch, mode):
    function, x, _ = eager
    with BaseTorchFunctionMode():
        expected = function(-x)
    monkeypatch.setattr(type(ops.gemm), "__call__", None)
    with mode():
        assert torch.equal(function(-x), expected)


def test_whatever_watches_or_transforms_an_eager_call_still_meets_the_operator(eager):
    function, x, name = eager
    for pre_dispatch in (False, True):
        traced = make_fx(lambda x: function(x), pre_dispatch=pre_dispatch)(x)
        assert name.replace("::", ".") in traced.code and torch.equal(traced(-x), function(-x))
    assert torch.equal(function(torch._neg_view(x)), function(-x))
    assert torch.equal(function(TwoTensor(x, -x)).b, function(-x))
    with pytest.raises(RuntimeError, match="is an inference operator"):
        function(x.clone().requires_grad_()).sum().backward()


def test_a_gates_limit_that_is_a_tensor_is_read_at_each_call():
    x, *routing = random_tokens(4, SMALL, torch.device("cpu"))
    run = functools.partial(
        mx.fused_experts, x, Checkpoint.random(SMALL, RECIPES["w4a8"], x.device).prepare(), *routing
    )
    first = run(limit=(limit := torch.tensor(7.0)))
    assert torch.equal(run(limit=limit.fill_(0.25)), run(limit=0.25)) and not torch.equal(first, run(limit=0.25))


def test_complete_options_read_no_variable(monkeypatch):
    complete = options.resolve().to_json()
    monkeypatch.setenv("MX_FUSION_STRICT", "1")
    assert options.environment(complete) == () and b"1" in options.environment("{}")


def test_signatures_are_bounded_and_dropping_them_keeps_the_plan(monkeypatch):
    monkeypatch.setattr(calls, "MAX_REMEMBERED", 3)
    weight = mx.quantize(torch.randn(8, 64), "mxfp8")
    for m in range(1, 9):
        x = mx.quantize(torch.randn(m, 64), "mxfp8")
        exact = mx.dequantize(*x, "mxfp8") @ mx.dequantize(*weight, "mxfp8").T
        assert row_error(mx.gemm(*x, mx.prepare_weight(*weight, "mxfp8")), exact) < 5e-3
        assert len(calls._calls) <= 3
    assert dispatch.plan.cache_info().misses == 1

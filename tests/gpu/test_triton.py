"""The Triton kernels on a GPU: the cases that the interpreter runs too, and those that need a device."""

import pytest
import torch

import mx_kernels as mx
from mx_kernels import ops
from mx_kernels.backends.triton import launch
from mx_kernels.spec import reference
from mx_kernels.spec.formats import FOLDED, MXFP8, get_format
from tests.matrix import matrix
from tests.runtime.data import FORMATS, assert_same_bytes, row_error, varied
from tests.runtime.rotary_cases import TestRotary  # noqa: F401
from tests.runtime.router_cases import TestRouter  # noqa: F401
from tests.runtime.triton_cases import TestGemm, TestProducers, assert_nearly_same, poisoned  # noqa: F401

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return torch.device("cuda", torch.cuda.current_device())


def chain(x, gain, weight, layout):
    """Every producer, and the GEMM."""
    *normed, total = ops.add_rms_norm_and_quant(x, x, gain, 1e-6, "mxfp8", "rceil", layout)
    gated = ops.act_mul_and_quant(x, total, "mxfp8", "rceil", layout)
    return *normed, total, *gated, *ops.quantize(x, "mxfp8", "rceil", layout), mx.gemm(*gated, weight, layout=layout)


def triton_weight(n, k, format="mxfp8", **options):
    payload, scales = mx.quantize(torch.randn(n, k, dtype=torch.bfloat16), format)
    return mx.prepare_weight(payload.cuda(), scales.cuda(), format, gemm_backend="triton", **options)


@matrix(format=FORMATS, layout=["row_major", FOLDED])
def test_many_rows_of_a_real_width(format, layout):
    x = torch.randn(300, 2 * 14336, dtype=torch.bfloat16, device="cuda")
    gate, up = x.chunk(2, -1)
    arguments = get_format(format), "rceil", layout
    assert_same_bytes(mx.quantize(up, format, layout=layout), reference.quantize(up, *arguments))
    expected = reference.quantize(reference.act_mul(gate, up), *arguments)
    assert_nearly_same(mx.act_mul_and_quant(x, format, layout=layout), expected, layout)


@pytest.mark.parametrize("layout", ["swizzle_128x4", FOLDED])
def test_a_small_chain_gives_a_row_the_same_bytes_at_few_and_many_rows(layout):
    x, weight = varied(70, 4096 + 160, spread=1).cuda(), triton_weight(16, 4096 + 160, batch_invariant=True)
    many, few = (chain(each, x[0].abs(), weight, layout) for each in (x, x[:3]))
    rows = [0, 2, 3, 5, 7]  # the outputs that are not scales
    assert_same_bytes([many[index][:3] for index in rows], [few[index] for index in rows])


def test_more_rows_than_a_grids_second_axis_holds():
    x, weight = varied(70_000, 160, spread=1).cuda(), triton_weight(16, 160)
    gain = x[0].abs()
    many, few = chain(x, gain, weight, "row_major"), chain(x[-300:], gain, weight, "row_major")
    assert_same_bytes([each[-300:] for each in many], few)


def test_outputs_past_32_bits():
    x = torch.randn(1, 2 * 14336, dtype=torch.bfloat16, device="cuda")
    many = mx.act_mul_and_quant(x.expand(150_000, -1), "mxfp8")
    assert_same_bytes([each[-1:] for each in many], mx.act_mul_and_quant(x, "mxfp8"))


@pytest.mark.parametrize("layout", ["swizzle_128x4", FOLDED])
def test_graphs_replay_and_nothing_compiles_after_the_first_call(monkeypatch, layout):
    x, weight = varied(2048, 160, spread=1).cuda(), triton_weight(16, 160)
    gain = x[0].abs()
    chain(x, gain, weight, layout)
    monkeypatch.setattr(launch, "load", lambda *_: pytest.fail("a kernel was built after the first call"))
    for m in range(301):
        chain(x[:m], gain, weight, layout)
    for m in (1, 16, 17, 33):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = chain(x[:m], gain, weight, layout)
        for _ in range(2):
            x.copy_(varied(2048, 160, spread=1))
            for each in outputs:
                each.view(torch.uint8).fill_(0xFF)
            graph.replay()
            assert_same_bytes(outputs, chain(x[:m], gain, weight, layout))


def test_dependent_launches_see_the_stores_before_them():
    """Each norm reads the sum that the one before it wrote, on two streams at once."""
    inputs = [varied(4096, 160, spread=1).cuda() for _ in range(2)]
    gain = inputs[0][0].abs()

    def run(x, wait):
        total = x
        for _ in range(200):
            *quantized, total = ops.add_rms_norm_and_quant(x, total, gain, 1e-6, "mxfp8", "rceil", FOLDED)
            wait()
        return *quantized, total

    expected, actual = [run(x, torch.cuda.synchronize) for x in inputs], []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            actual.append(run(x, lambda: None))
    torch.cuda.synchronize()
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bytes(got, wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_gemm_meets_the_bound_and_repeats_its_bits(format):
    weight = triton_weight(960, 28672, format)
    exact = reference.dequantize(*weight.unpack(), "row_major", torch.float64)
    for m in (1, 2, 31, 32, 33, 64, 129, 4096):
        x = mx.quantize(torch.randn(m, 28672, dtype=torch.bfloat16, device="cuda"), format)
        out = mx.gemm(*x, weight)
        assert row_error(out, reference.dequantize(*x, "row_major", torch.float64) @ exact.T) < 5e-3
        assert torch.equal(out, mx.gemm(*x, weight))


def test_batch_invariant_gemm():
    weight = triton_weight(256, 4096, batch_invariant=True)
    payload, scales = (each.cuda() for each in mx.quantize(torch.randn(512, 4096), "mxfp8"))
    rows = [mx.gemm(payload[-m:], scales[-m:], weight, out_dtype=torch.float32)[-1] for m in (1, 32, 33, 512)]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = varied(3, 160)
    assert_same_bytes(mx.quantize(x.to("cuda:1"), "mxfp8"), reference.quantize(x, MXFP8, "rceil", "row_major"))
    assert torch.cuda.current_device() == 0

"""The operators' contracts with PyTorch, and what they say about bad input."""

import re

import pytest
import torch

import mx_kernels as mx
from mx_kernels import ops
from mx_kernels.spec import checks
from mx_kernels.spec.formats import FOLDED
from tests.matrix import matrix
from tests.runtime.data import FORMATS, LAYOUTS, assert_same_bytes

X = torch.linspace(-3, 3, 3 * 64).view(3, 64).bfloat16()
PAYLOAD, SCALES = mx.quantize(X, "mxfp8")
WEIGHT = mx.prepare_weight(*mx.quantize(X.repeat(2, 1), "mxfp4"), "mxfp4")


def call_of(name, format, layout, x):
    common = format, "rceil", layout
    quantized = ops.quantize(x.detach(), *common)
    gain = torch.ones(64)
    return {
        "quantize": (x, *common),
        "act_mul_and_quant": (x, x.detach().flip(-1), *common, "silu", 7.0, 1.702, 1.0),
        "rms_norm_and_quant": (x, gain, 1e-6, *common),
        "add_rms_norm_and_quant": (x, x.detach().flip(-1), gain, 1e-6, *common),
        "dequantize": (*quantized, layout, torch.float16),
        "gemm": (
            *quantized,
            WEIGHT.data,
            WEIGHT.scales,
            gain[:6],
            layout,
            WEIGHT.format,
            "row_major",
            x.dtype,
            "auto",
            "{}",
        ),
    }[name]


OPERATORS = ["quantize", "act_mul_and_quant", "rms_norm_and_quant", "add_rms_norm_and_quant", "dequantize", "gemm"]


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("format", "layout"),
    [("mxfp4", "swizzle_128x4"), ("mxfp4", "row_major"), ("mxfp8", "aiter_shuffle"), ("mxfp4", FOLDED)],
)
def test_opcheck(name, format, layout):
    x = torch.randn(3, 2, 64).bfloat16().transpose(0, 1)
    operator, arguments = getattr(ops, name), call_of(name, format, layout, x)
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # The schema test looks for changed inputs with allclose, which has no float8 kernel; a uint8 payload covers it.
    tests += ["test_schema"] * (arguments[0].dtype != torch.float8_e4m3fn)
    assert torch.library.opcheck(operator, arguments, test_utils=tests) == dict.fromkeys(tests, "SUCCESS")


@matrix(format=FORMATS, layout=LAYOUTS)
def test_no_rows(simulate, format, layout):
    calls = simulate("sm_90")
    payload, scales = mx.act_mul_and_quant(torch.empty(0, 128), format, layout=layout)
    assert payload.shape == (0, 32 if format == "mxfp4" and layout != FOLDED else 64)
    assert scales.numel() == 0
    assert mx.dequantize(payload, scales, format, layout).shape == (0, 64)
    weight = mx.prepare_weight(PAYLOAD, SCALES, "mxfp8")
    given = weight.data, weight.scales, None, layout, weight.format, weight.layout, torch.bfloat16, "auto", "{}"
    assert ops.gemm(payload, scales, *given).shape == (0, 3)
    assert calls == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_graph_serves_every_m(layout):
    def run(x):
        quantized = mx.act_mul_and_quant(x, "mxfp8", layout=layout)
        return *quantized, mx.gemm(*quantized, WEIGHT, layout=layout)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    first = torch.randn(5, 128)
    torch._dynamo.mark_dynamic(first, 0)
    compiled(first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 128, 129, 300):
            x = torch.randn(m, 128)
            assert_same_bytes(compiled(x), run(x))


BAD_CALLS = [
    (lambda: mx.quantize(X[:, :48], "mxfp8"), "x has K=48"),
    (lambda: mx.quantize(X[:, :0], "mxfp8"), "x has K=0"),
    (lambda: mx.quantize(X[0, 0], "mxfp8"), "x has shape []"),
    (lambda: mx.quantize(X.double(), "mxfp8"), "x has dtype torch.float64"),
    (lambda: mx.quantize(X, "nvfp4"), "format='nvfp4' is not one of mxfp8, mxfp4"),
    (lambda: mx.quantize(X, "mxfp8", "up"), "rounding='up'"),
    (lambda: mx.quantize(X, "mxfp8", layout="tiled"), "layout='tiled'"),
    (lambda: mx.quantize(X[0, :1].expand(checks.MAX_K + 32), "mxfp8"), "x has K=1048608; the limit is 1048576"),
    (lambda: mx.quantize(X[:1].expand(2**31, 64), "mxfp8"), "x has 2147483648 rows; the limit"),
    (lambda: mx.act_mul_and_quant(X[:, :63], "mxfp8"), "x has shape [3, 63]"),
    (lambda: mx.act_mul_and_quant(X[:, :32], "mxfp8"), "each half of x has K=16"),
    (lambda: mx.act_mul_and_quant(X.int(), "mxfp8"), "x has dtype torch.int32"),
    (lambda: mx.act_mul_and_quant(X, "mxfp8", "relu"), "activation='relu'"),
    (lambda: mx.act_mul_and_quant(X, "mxfp8", limit=-1.0), "limit=-1.0"),
    (lambda: mx.act_mul_and_quant(X, "mxfp8", "gelu", alpha=2.0), "alpha=2.0"),
    (lambda: ops.act_mul_and_quant(X, X.float(), "mxfp8", "rceil", "row_major"), "up has dtype torch.float32"),
    (lambda: ops.rms_norm_and_quant(X, X[0, :32], 1e-6, "mxfp8", "rceil", "row_major"), "weight has shape [32]"),
    (lambda: mx.dequantize(PAYLOAD, SCALES, "mxfp4"), "payload has dtype torch.float8_e4m3fn"),
    (lambda: mx.dequantize(PAYLOAD, SCALES.int(), "mxfp8"), "scales has dtype torch.int32"),
    (lambda: mx.dequantize(PAYLOAD, SCALES, "mxfp8", dtype=torch.int32), "dtype=torch.int32"),
    (lambda: mx.gemm(PAYLOAD, SCALES[:2], WEIGHT), "scales has shape [2, 2]; expected [3, 2]"),
    (lambda: mx.gemm(PAYLOAD, SCALES, WEIGHT, layout="swizzle_128x4"), "scales has shape [3, 2]; expected [512]"),
    (lambda: mx.gemm(PAYLOAD, SCALES.to("meta"), WEIGHT), "scales is on device meta"),
    (lambda: mx.gemm(PAYLOAD[:, :32], SCALES[:, :1], WEIGHT), "payload has K=32, but weight has K=64"),
    (lambda: mx.gemm(X, SCALES, WEIGHT), "payload has dtype torch.bfloat16"),
    (lambda: mx.gemm(PAYLOAD, SCALES, X), "weight is a Tensor"),
    (lambda: mx.gemm(PAYLOAD, SCALES, WEIGHT, X[0]), "bias has shape [64]; expected [6]"),
    (lambda: mx.gemm(PAYLOAD, SCALES, WEIGHT, out_dtype=torch.int8), "out_dtype has dtype torch.int8"),
]


@pytest.mark.parametrize("mode", ["eager", "compiled", "fullgraph"])
@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_bad_input_names_the_argument_and_its_value(call, message, mode):
    torch.compiler.reset()
    if mode != "eager":
        call = torch.compile(call, backend="eager", fullgraph=mode == "fullgraph")
    with pytest.raises((ValueError, TypeError) if mode == "eager" else Exception, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PAYLOAD[0], SCALES[0], "mxfp8"), "payload has shape [64]"),
        ((PAYLOAD[:0], SCALES[:0], "mxfp8"), "payload has shape [0, 64]"),
        ((PAYLOAD, SCALES, "mxfp4"), "format='mxfp4' is stored as torch.uint8"),
        ((PAYLOAD, SCALES.T, "mxfp8"), "scales has shape [2, 3]"),
    ],
)
def test_bad_weights(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        mx.prepare_weight(*arguments)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("format", "wanted_for"), [("mxfp8", "x"), ("mxfp4", "bias")])
def test_a_gradient_is_refused_but_a_forward_needs_no_guard(compiled, format, wanted_for):
    def run(x, bias):
        return mx.gemm(*mx.quantize(x, format), WEIGHT, bias) + x[:, :6]

    torch.compiler.reset()
    inputs = {"x": X.clone(), "bias": torch.ones(6)}
    inputs[wanted_for].requires_grad_()
    out = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(**inputs)
    with pytest.raises(RuntimeError, match="is an inference operator and has no gradient"):
        out.sum().backward()

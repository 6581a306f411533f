import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mx_kernels as mx
from mx_kernels import ops
from mx_kernels.spec import formats, reference
from tests.matrix import matrix
from tests.passes.helpers import MLP, Captured, K, assert_same_bytes, fused, linear, quantize, randn

SPLITS = {
    "chunk": lambda x: x.chunk(2, -1),
    "split": lambda x: x.split(K, -1),
    "sizes": lambda x: x.split([K, K], -1),
    "slices": lambda x: (x[..., :K], x[..., K:]),
    "swapped": lambda x: (x[..., K:], x[..., :K]),
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
    "unbind": lambda x: x.unflatten(-1, (2, K)).unbind(-2),
}
VIEWS = {
    "none": lambda h: h,
    "flatten": lambda h: h.reshape(-1, K),
    "unsqueeze": lambda h: h[None].contiguous(),
    "regroup": lambda h: h.reshape(-1, K).reshape(h.shape[0], -1, 1, K),
}


@matrix(split=list(SPLITS), view=list(VIEWS), leading=[(5,), (2, 3)], dynamic=[False, True], up_first=[False, True])
def test_silu_mul_fuses_through_splits_and_views(split, view, leading, dynamic, up_first):
    check_silu_mul(split, view, leading, dynamic, up_first, torch.bfloat16, "mxfp8", "rceil", "row_major")


@matrix(dtype=formats.FLOAT_DTYPES, format=list(formats.FORMATS), rounding=formats.ROUNDINGS, layout=formats.LAYOUTS)
def test_fusing_keeps_the_rule_and_the_layout(dtype, format, rounding, layout):
    check_silu_mul("chunk", "flatten", (2, 3), rounding == "floor", False, dtype, format, rounding, layout)


def check_silu_mul(split, view, leading, dynamic, up_first, dtype, format, rounding, layout):
    def model(x):
        gate, up = SPLITS[split](x)
        return mx.quantize(VIEWS[view](up * F.silu(gate) if up_first else F.silu(gate) * up), format, rounding, layout)

    inputs = [randn(*(size + more for size in leading), 2 * K, dtype=dtype) for more in (0, 2)[: 1 + dynamic]]
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], list(range(len(leading))))
    graph, report = fused(model, inputs[0])
    for x in inputs:
        product = VIEWS[view](reference.act_mul(*SPLITS[split](x)))
        assert_same_bytes(graph(x), mx.quantize(product, format, rounding, layout))
    assert graph.operators() == ["act_mul_and_quant"]
    assert (len(report.fused), report.skipped) == (1, [])


UNCHANGED = {
    "one chunk": lambda h: h.chunk(1, -1)[0],
    "one split": lambda h: h.split(K, -1)[0].contiguous(),
    "one size": lambda h: h.split([K], -1)[0],
    "one part of the rows": lambda h: h.tensor_split(1)[0],
    "one tensor joined": lambda h: torch.cat([h]),
    "the only batch": lambda h: h[None][0],
    "the only batch, unbound": lambda h: h[None].unbind()[0],
    "a batch of one, moved": lambda h: h[None].transpose(0, 1).reshape(h.shape),
    "the same order": lambda h: h.permute(0, 1),
    "no padding": lambda h: F.pad(h, (0, 0)),
    "no dropout": lambda h: F.dropout(h, training=False),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_an_operator_that_changes_nothing_hides_no_site(name):
    def model(x):
        gate, up = x.chunk(2, -1)
        return quantize(UNCHANGED[name](UNCHANGED[name](F.silu(gate)) * up))

    graph, _ = fused(model, x := randn(5, 2 * K))
    assert_same_bytes(graph(x), quantize(reference.act_mul(*x.chunk(2, -1))))
    assert graph.operators() == ["act_mul_and_quant"]


def gpt_oss(gate, up):
    gate, up = gate.clamp(min=None, max=1.5), up.clamp(min=-1.5, max=1.5)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def gelu_new(gate, up):
    return 0.5 * gate * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (gate + 0.044715 * torch.pow(gate, 3.0)))) * up


FORMS = {
    "silu": (lambda g, u: F.silu(g) * u, {}),
    "sigmoid": (lambda g, u: g * torch.sigmoid(g) * u, {}),
    "regrouped": (lambda g, u: u * g * g.sigmoid(), {}),
    "widened": (lambda g, u: (F.silu(g.float()) * u.float()).to(g.dtype), {}),
    "in place": (lambda g, u: F.silu(g).mul_(u), {}),
    "gelu": (lambda g, u: F.gelu(g) * u, {"activation": "gelu"}),
    "erf": (lambda g, u: g * 0.5 * (1.0 + torch.erf(g / math.sqrt(2.0))) * u, {"activation": "gelu"}),
    "gelu_tanh": (lambda g, u: u * F.gelu(g, approximate="tanh"), {"activation": "gelu_tanh"}),
    "gelu_new": (gelu_new, {"activation": "gelu_tanh"}),
    "quick_gelu": (lambda g, u: g * torch.sigmoid(1.702 * g) * u, {"alpha": 1.702}),
    "clamped": (lambda g, u: F.silu(g.clamp(max=1.5)) * u.clamp(-1.5, 1.5), {"limit": 1.5}),
    "gpt_oss": (gpt_oss, {"limit": 1.5, "alpha": 1.702, "beta": 1.0}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", FORMS)
def test_each_activation_fuses_from_separate_tensors_with_no_copy(form, dtype):
    function, settings = FORMS[form]
    gate, up = randn(2, 7, K, dtype=dtype), randn(2, 7, K, dtype=dtype)
    graph, _ = fused(lambda g, u: quantize(function(g, u)), gate, up)
    assert_same_bytes(graph(gate, up), quantize(reference.act_mul(gate, up, **settings)))
    assert graph.operators() == ["act_mul_and_quant"]
    if dtype == torch.float32:
        torch.testing.assert_close(reference.act_mul(gate, up, **settings), function(gate, up))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda g, u: (g.clamp(max=0.5), u),
        lambda g, u: (g.clamp(max=0.5), u.clamp(-1, 1)),
        lambda g, u: (g.clamp(max=1), u.clamp(-0.5, 1)),
        lambda g, u: (g.clamp(-1, 1), u.clamp(-1, 1)),
        lambda g, u: (g.clamp(max=-1), u.clamp(1, -1)),
        lambda g, u: (g, torch.add(u, 1, alpha=2)),
        lambda g, u: (g * 2, u * g),
        lambda g, u: (g, g),
    ],
)
def test_what_the_operator_cannot_express_stays_in_front_of_it(prepare):
    def model(gate, up):
        gate, up = prepare(gate, up)
        return quantize(F.silu(gate) * up)

    graph, report = fused(model, gate := torch.randn(9, K), up := torch.randn(9, K))
    assert_same_bytes(graph(gate, up), quantize(reference.act_mul(*prepare(gate, up))))
    assert len(report.fused) == 1


@matrix(
    formats=[("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4")],
    dtype=[torch.bfloat16, torch.float16],
    leading=[(40,), (2, 20)],
    bias=[False, True],
    dynamic=[False, True],
)
def test_two_mlps_give_two_rewrites_and_the_oracle(formats, dtype, leading, bias, dynamic):
    layers = [MLP(weights=formats[0], activations=formats[1], bias=bias, dtype=dtype) for _ in range(2)]
    graph, report = fused(nn.Sequential(*layers), x := randn(*leading, K, dtype=dtype), dynamic=dynamic)
    assert torch.equal(graph(x), layers[1].oracle(layers[0].oracle(x)))
    assert graph.operators() == ["quantize", "gemm", "act_mul_and_quant", "gemm"] * 2
    assert [site.module for site in report.fused] == ["0", "1"]
    assert (len(report.plain), report.skipped) == (2, [])


def test_float_attributes_stay_constant_under_dynamic_shapes():
    class Swiglu(nn.Module):
        def forward(self, gate, up):
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            return quantize(gate * torch.sigmoid(gate * self.alpha) * (up + 1))

    model, gate, up = Swiglu(), randn(5, K), randn(5, K)
    captured = Captured(model, dynamic=True)
    for model.limit, model.alpha in [(1.5, 1.75), (1.5, 0.5)]:
        expected = reference.act_mul(gate, up, "silu", model.limit, model.alpha, 1.0)
        assert_same_bytes(captured(gate, up), quantize(expected))
    assert captured.operators() == ["act_mul_and_quant"] * 2


def test_the_product_is_rounded_once():
    gate, up = torch.zeros(2, 2, K, dtype=torch.bfloat16)
    gate[:, 0], up[:, 0] = torch.tensor([1.125, 1.25]), torch.tensor([2.0625, 3.609375])
    _, scales = Captured(lambda g, u: quantize(F.silu(g) * u))(gate, up)
    assert scales[:, 0].tolist() == [119, 120]


@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row(rows):
    model, x = MLP(), randn(rows, K)
    assert torch.equal(Captured(model)(x), model.oracle(x))


def test_a_data_dependent_row_count():
    model, x = MLP(), randn(20, K)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        captured = Captured(lambda x: model(x[x[:, 0] > 0]))
        assert torch.equal(captured(x), model.oracle(x[x[:, 0] > 0]))
    assert len(captured.report.fused) == 1


def test_projections_of_one_input_quantize_it_once():
    q, k, v, other = linear(K, 32), linear(K, 32), linear(K, 32), linear(K, 32, "mxfp4", "mxfp4")

    def model(x):
        return q(x), k(x.view(-1, K)), v(x[None]), other(x)

    captured, x = Captured(model, dynamic=True), randn(2, 3, K)
    assert_same_bytes(captured(x), model(x))
    assert [call["format"] for call in captured.calls(ops.quantize)] == ["mxfp8", "mxfp4"]


def test_an_input_changed_between_projections_is_quantized_again():
    q, k = linear(K, 32), linear(K, 32)

    def model(x):
        return q(x), k(x.add_(1))

    x = randn(3, K)
    assert_same_bytes(Captured(model)(x.clone()), model(x))


def test_returned_quantizations_do_not_become_aliases():
    first, second = Captured(lambda x: (quantize(x), quantize(x)))(randn(3, K))
    assert first[0].data_ptr() != second[0].data_ptr()

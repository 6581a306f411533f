import random

import pytest
import torch
import torch.nn.functional as F

import fusion_passes
import mx_kernels as mx
from fusion_passes.fusion_pass import FusionPass
from mx_kernels import ops
from tests.passes.helpers import MLP, Captured, K, assert_same_bytes, error, fused, quantize, randn


def norm(x, weight, power=2, axis=-1, of=None, mean=torch.mean, eps=1e-6):
    wide = (x if of is None else of).float()
    return weight * (x.float() * torch.rsqrt(mean(wide.pow(power), axis, keepdim=True) + eps)).to(x.dtype)


def gelu_with(constant):
    return lambda g, u: 0.5 * g * (1 + torch.tanh(0.7978845608 * (g + constant * g**3))) * u


NOT_ACT, NOT_NORM = "is not act(gate) * up", "is not x * rsqrt"
MISSES = {
    "sum": (lambda g, u: F.silu(g) + u, NOT_ACT),
    "quotient": (lambda g, u: F.silu(g) / (u.abs() + 1), NOT_ACT),
    "no up": (lambda g, u: F.silu(g), NOT_ACT),
    "scalar up": (lambda g, u: F.silu(g) * 2, NOT_ACT),
    "relu": (lambda g, u: F.relu(g) * u, NOT_ACT),
    "glu": (lambda g, u: torch.sigmoid(g) * u, NOT_ACT),
    "another sigmoid": (lambda g, u: g * torch.sigmoid(g + 1) * u, NOT_ACT),
    "two in the denominator": (lambda g, u: g / (2 + torch.exp(-g)) * u, NOT_ACT),
    "add with alpha": (lambda g, u: g / torch.add(torch.exp(-g), 1, alpha=3) * u, NOT_ACT),
    "floor division": (lambda g, u: torch.div(g, torch.exp(-g) + 1, rounding_mode="floor") * u, NOT_ACT),
    "another numerator": (lambda g, u: u / (1 + torch.exp(-g)) * u, NOT_ACT),
    "another constant": (gelu_with(0.0447), NOT_ACT),
    "scaled": (lambda g, u: F.silu(g) * u * 0.5, NOT_ACT),
    "clamp after silu": (lambda g, u: F.silu(g).clamp(max=1) * u, NOT_ACT),
    "transposed": (lambda g, u: (F.silu(g) * u).t(), NOT_ACT),
    "some rows": (lambda g, u: (F.silu(g) * u)[:3], NOT_ACT),
    "changed in place": (lambda g, u: (F.silu(g) * u).add_(1), NOT_ACT),
    "another width": (lambda g, u: (F.silu(g) * u).view(-1, 2 * K), "changes the last axis"),
    "float32 up": (lambda g, u: F.silu(g) * u.float().sin(), "mixed dtypes"),
    "float16 up": (lambda g, u: (F.silu(g) * u.half()).bfloat16(), "mixed dtypes"),
    "cast to float16": (lambda g, u: (F.silu(g) * u).half(), "mixed dtypes"),
    "integer up": (lambda g, u: F.silu(g) * (u > 0), "mixed dtypes"),
    "broadcast row": (lambda g, u: F.silu(g) * u[0], "up has shape [64], not [64, 64]"),
    "broadcast column": (lambda g, u: F.silu(g[:, :1]) * u, "gate has shape [64, 1]"),
    "fourth power": (lambda x, u: norm(x, u[0], power=4), NOT_NORM),
    "sum of squares": (lambda x, u: norm(x, u[0], mean=torch.sum), NOT_NORM),
    "norm of another": (lambda x, u: norm(x, u[0], of=u), NOT_NORM),
    "two axes": (lambda x, u: norm(x, u[0], axis=(0, 1)), NOT_NORM),
    "tensor eps": (lambda x, u: norm(x, u[0], eps=u[0, 0].abs()), NOT_NORM),
    "layer norm": (lambda x, u: F.layer_norm(x, (K,), u[0]), NOT_NORM),
    "bias": (lambda x, u: norm(x, u[0]) + u[1], NOT_NORM),
    "first axis": (lambda x, u: norm(x, u[0], axis=0), "not over the last axis"),
    "no weight": (lambda x, u: F.rms_norm(x, (K,)), "has no weight"),
    "matrix weight": (lambda x, u: norm(x, u), "weight has shape [64, 64]"),
    "column weight": (lambda x, u: norm(x, u[:, :1]), "weight has shape [64, 1]"),
    "for each head": (lambda x, u: norm(x.view(K, 2, 32), u[0, :32]).view(K, K), "changes the last axis"),
    "float32 weight": (lambda x, u: norm(x, u[0].float().sin()), NOT_NORM),
}


def values(quantized):
    return mx.dequantize(*quantized, "mxfp8")


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left_alone_with_its_reason(name):
    function, reason = MISSES[name]
    graph, report = fused(lambda g, u: quantize(function(g, u)), gate := randn(K, K), up := randn(K, K))
    got = graph(gate, up)
    assert (report.fused, graph.operators().count("quantize")) == ([], 1)
    (site,) = report.skipped
    assert reason in site.reason and "test_near_misses.py:" in site.source
    assert error(values(got), values(quantize(function(gate, up)))) < 3e-2


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda silu, product: product, "also returned"),
        (lambda silu, product: product.sum(), "also used by aten.sum"),
        (lambda silu, product: silu, "also returned"),
        (lambda silu, product: product.double(), "also returned"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_second_user_stops_the_fusion(second, reason, training):
    def model(gate, up):
        silu = F.silu(gate)
        product = silu * up
        return *quantize(product), second(silu, product)

    gate, up, captured = randn(5, K).requires_grad_(training), randn(5, K), Captured(model)
    with torch.set_grad_enabled(training):
        assert_same_bytes(captured(gate, up), model(gate, up))
    assert captured.report.fused == [] and reason in captured.report.skipped[0].reason


def test_an_input_changed_after_the_activation_is_read_before_the_change():
    def model(gate, up):
        product = F.silu(gate) * up
        gate.zero_()
        return quantize(product)

    gate, up = randn(5, K), randn(5, K)
    expected = mx.act_mul_and_quant(torch.cat([gate, up], -1), "mxfp8")
    assert_same_bytes(Captured(model)(gate, up), expected)
    assert not gate.any()


def test_an_in_place_operator_in_the_graph_stops_the_fusion():
    class AfterAnInPlacePass(FusionPass):
        def run(self, graph):
            (node,) = graph.find_nodes(op="call_function", target=ops.quantize)
            with graph.inserting_before(node):
                graph.call_function(torch.ops.aten.zero_.default, (graph.find_nodes(op="placeholder")[0],))
            return super().run(graph)

    gate, up = randn(5, K), randn(5, K)
    expected, captured = (
        quantize(F.silu(gate) * up),
        Captured(lambda g, u: quantize(F.silu(g) * u), fusion=AfterAnInPlacePass()),
    )
    assert_same_bytes(captured(gate, up), expected)
    assert "in-place" in captured.report.skipped[0].reason


@pytest.mark.parametrize(("disable", "kinds"), [("act", ["norm"]), ("norm", ["act"]), ("act,norm", [])])
def test_disable(disable, kinds, monkeypatch):
    monkeypatch.setenv("MX_FUSION_DISABLE", disable)
    mlp, weight = MLP(), randn(K)
    _, report = fused(lambda x: mlp(norm(x, weight)), randn(5, K))
    assert [site.kind for site in report.fused] == kinds
    assert [site.reason for site in report.skipped] == [
        f"the disable setting names {kind}" for kind in ("norm", "act") if kind not in kinds
    ]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: quantize(F.relu(x) * x), "the value is not act"),
        (lambda x: quantize(x), "no activation or norm"),
        (lambda x: F.silu(x) * x, "the graph has no MX quantization"),
    ],
)
def test_strict_mode_refuses_a_graph_in_which_nothing_fuses(model, reason):
    with pytest.raises(RuntimeError, match=f"strict mode: nothing was fused: {reason}"):
        Captured(model, strict=True)(randn(5, K))


TEMPLATES = [
    lambda t, g, u: t(t(F.silu(t(g))) * t(u)),
    lambda t, g, u: t(t(t(g) / t(t(torch.exp(t(-t(g)))) + 1)) * t(u)),
    lambda t, g, u: t(t(t(u).clamp(-1, 1) + 1) * t(t(c := t(g).clamp(max=1)) * t(torch.sigmoid(t(t(c) * 1.75))))),
    lambda t, g, u: t(t(0.5 * t(g)) * t(1 + t(torch.erf(t(t(g) * 0.5**0.5)))) * t(u)),
    lambda t, g, u: t(t(u[0]) * t(t(x := t(g + u)) * t(torch.rsqrt(t(t(t(x) ** 2).mean(-1, True) + 0.5).abs())))),
    lambda t, g, u: t(t(u[0]) * t(t(x := t(g) + t(u)) * t(torch.rsqrt((t(x) ** 2).mean(-1, True) + 0.5)))),
]
TWISTS = [
    lambda x: x * 2,
    lambda x: x + 0.5,
    lambda x: x.abs(),
    lambda x: x.flip(-1),
    lambda x: x.clamp(max=0.5),
    lambda x: x[:1],
    lambda x: x[..., :1],
    lambda x: x.transpose(0, -1),
    lambda x: x.half().to(x.dtype),
    lambda x: x.int().to(x.dtype) + 0.25,
    lambda x: x.clone(),
    lambda x: x.reshape(-1).reshape(x.shape),
]


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(30, 400))])
def test_a_pattern_with_one_random_twist_computes_what_it_did(seed):
    """In float32, where fusing changes almost no element, so a twist that the pass overlooks shows."""
    chance, template = random.Random(seed), TEMPLATES[seed % len(TEMPLATES)]
    gate, up = torch.randn(2, K, K)
    places = []
    template(lambda x: places.append(x) or x, gate, up)
    place, twist = chance.randrange(len(places)), chance.choice(TWISTS)

    def model(gate, up):
        steps = iter(range(len(places)))
        return quantize(template(lambda x: twist(x) if next(steps) == place else x, gate, up).expand(K, K))

    graph = fusion_passes.capture(model, gate, up)
    # Inductor itself drops a round trip through float16, so the unfused graph is the baseline.
    expected = graph(gate, up)
    fusion_passes.fuse(graph)
    got = graph(gate, up)
    assert (values(got) != values(expected)).float().mean() <= 1e-3
    assert error(values(got), values(model(gate, up))) < 3e-2

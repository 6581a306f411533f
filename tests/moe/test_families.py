"""Experts as real models have them, on the reference, against formulas that share no code with it."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import mx_kernels as mx
from mx_kernels.ops import moe
from mx_kernels.ops.experts import prepare_in_layout
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import FOLDED, MIXED
from tests.matrix import matrix
from tests.runtime.data import row_error

E, H, INNER = 4, 160, 96
GATES = {
    "plain": ({}, lambda g, u: F.silu(g) * u),
    "clamped": ({"limit": 2.0}, lambda g, u: F.silu(g.clamp(max=2)) * u.clamp(-2, 2)),
    "oai": (
        {"limit": 7.0, "alpha": 1.702, "beta": 1.0},
        lambda g, u: g.clamp(max=7) * torch.sigmoid(1.702 * g.clamp(max=7)) * (u.clamp(-7, 7) + 1),
    ),
    "situ": ({"activation": "situ"}, lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25)),
    "situ-linear": (
        {"activation": "situ", "situ": (1.5, None)},
        lambda g, u: 1.5 * torch.tanh(g / 1.5) * torch.sigmoid(g) * u,
    ),
    "gelu": ({"activation": "gelu"}, lambda g, u: F.gelu(g) * u),
    "gelu_tanh": ({"activation": "gelu_tanh"}, lambda g, u: F.gelu(g, approximate="tanh") * u),
    "relu2": ({"activation": "relu2"}, lambda g, u: u.relu() ** 2),
}


@dataclasses.dataclass
class Family:
    """Biases are as large as the products, and router weights far from 1, so that a misplaced one shows."""

    gate: str
    format: str = "mxfp4"
    interleaved: bool = False
    device: object = "cpu"
    sizes: tuple = (E, H, INNER)

    def __post_init__(self):
        (count, hidden, inner), self.gated = self.sizes, self.gate != "relu2"
        shapes = (count, (1 + self.gated) * inner, hidden), (count, hidden, inner)
        self.matrices = [3 * torch.randn(shape, device=self.device) / shape[2] ** 0.5 for shape in shapes]
        self.biases = [
            (size * torch.randn(shape[:2])).bfloat16().to(self.device)
            for shape, size in zip(shapes, (2, 9), strict=True)
        ]

    def prepare(self, layout=None, **options):
        tensors = [tensor for each in self.matrices for tensor in mx.quantize(each, self.format)]
        more = {"gate_up_bias": self.biases[0], "down_bias": self.biases[1], "gated": self.gated, **options}
        arguments = *tensors, self.format
        prepare = (
            mx.prepare_experts if layout is None else lambda *given, **more: prepare_in_layout(layout, *given, **more)
        )
        return prepare(*arguments, interleaved=self.interleaved and self.gated, **more)

    def tokens(self, count, top_k=2):
        x, logits = (torch.randn(count, size, device=self.device) for size in (self.sizes[1], self.sizes[0]))
        return x.bfloat16(), logits.topk(top_k)[1], 0.1 + 0.3 * torch.rand(count, top_k, device=self.device)

    def run(self, experts, x, ids, weights, **more):
        return mx.fused_experts(x, experts, ids, weights, **GATES[self.gate][0], **more)

    def formula(self, x, ids, weights):
        def rounded(values, format):
            return mx.dequantize(*mx.quantize(values, format), format, dtype=torch.float64)

        total, (first, second) = 0, (rounded(each, self.format) for each in self.matrices)
        for expert in range(len(first)):
            both = (rounded(x, "mxfp8") @ first[expert].T + self.biases[0][expert]).to(x.dtype).double()
            halves = (both[:, 0::2], both[:, 1::2]) if self.interleaved else both.chunk(2, -1)
            inner = GATES[self.gate][1](*(halves if self.gated else (None, both))).to(x.dtype)
            result = rounded(inner, "mxfp8") @ second[expert].T + self.biases[1][expert]
            total = total + result * (weights * (ids == expert)).sum(-1, keepdim=True)
        return total

    def spoil(self, expert):
        """Gives one expert a row that cannot be folded. Its huge block meets zeros in the tokens."""
        self.matrices[0][expert, 0, :32] *= 2.0**20


@matrix(gate=list(GATES), format=["mxfp4", "mxfp8"], interleaved=[False, True], layout=["row_major", FOLDED, MIXED])
def test_each_gate_with_biases_is_its_formula(gate, format, interleaved, layout):
    family = Family(gate, format, interleaved)
    batch = family.tokens(9)
    assert row_error(family.run(family.prepare(layout), *batch), family.formula(*batch)) < 1e-2


def test_interleaved_fp8_rows_take_their_scales_and_biases_along():
    gate_up, down = ((torch.randn(E, n, k) * 50).to(torch.float8_e4m3fn) for n, k in ((2 * INNER, H), (H, INNER)))
    scales, bias, order = (
        torch.rand(E, 2 * INNER),
        torch.randn(E, 2 * INNER),
        torch.arange(2 * INNER).view(-1, 2).T.flatten(),
    )
    experts = mx.prepare_experts(gate_up, scales, down, torch.ones(E), "fp8", gate_up_bias=bias, interleaved=True)
    assert torch.equal(experts.values(2)[0], (gate_up[2].double() * scales[2, :, None])[order])
    assert torch.equal(experts.gate_up_bias, bias[:, order])


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_an_expert_that_folds_badly_stays_exact_by_itself(simulate, caplog, format):
    simulate("sm_90")
    family = Family("oai", format, interleaved=True)
    batch, usual = family.tokens(9), family.prepare(MIXED)
    family.spoil(2)
    batch[0][:, :32] = 0
    experts = family.prepare()
    assert experts.layout == MIXED and "folding gate_up of expert 2 would change" in caplog.text
    assert (experts.down_scales[:, 0] < 0).tolist() == [False, False, True, False]
    assert experts.gate_up.shape == usual.gate_up.shape and experts.gate_up_scales.shape == usual.gate_up_scales.shape
    assert row_error(family.run(experts, *batch), family.formula(*batch)) < 1e-2

    order = torch.tensor([2, 3, 1, 0])
    tensors = {name: each[order] for name, each in vars(experts).items() if isinstance(each, torch.Tensor)}
    moved = family.run(dataclasses.replace(experts, **tensors), *batch, expert_map=order.argsort())
    assert torch.equal(moved, family.run(experts, *batch))


def test_a_layer_that_must_stay_folded_refuses_such_an_expert_unless_it_is_a_dummy():
    family = Family("plain")
    family.spoil(1)
    with pytest.raises(RuntimeError, match=r"folding gate_up of expert 1 would change .* must stay folded"):
        family.prepare(FOLDED)
    assert family.prepare(FOLDED, dummy=True, strict=True).layout == FOLDED


def test_the_operator_compiles_and_a_bound_layer_gives_the_same():
    family = Family("situ-linear")
    experts, batch = family.prepare(), family.tokens(5)
    compiled = torch.compile(family.run, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(experts, *batch), family.run(experts, *batch))
    bound = moe.BoundExperts(experts, gating=Gating(**GATES[family.gate][0]))
    bound(out := torch.empty_like(batch[0]), *batch)
    assert torch.equal(out, family.run(experts, *batch))


@pytest.mark.parametrize(
    ("gate", "prepared", "called", "message"),
    [
        ("plain", {"down_bias": torch.zeros(E, 2 * INNER)}, {}, r"down_bias has shape \[4, 192\]; expected \[4, 160\]"),
        ("plain", {"gate_up_bias": torch.zeros(E, 2 * INNER).int()}, {}, "gate_up_bias has dtype torch.int32"),
        ("plain", {"gated": False}, {}, r"gate_up has shape \[4, 192, 80\]; expected \[4, 96, 80\]"),
        ("plain", {}, {"activation": "relu2"}, "needs experts that were prepared with gated=False"),
        ("relu2", {}, {}, "activation='silu' needs experts that were prepared with gated=True"),
        ("plain", {}, {"activation": "situ", "limit": 7.0}, "limit, alpha and beta do not apply"),
        ("plain", {}, {"activation": "situ", "situ": (0.0, 1.0)}, "is not two positive sizes"),
        ("plain", {}, {"activation": "situ", "situ": 4.0}, "is not a pair of sizes"),
        ("plain", {}, {"situ": (1.0, 2.0)}, "applies to activation='situ' only"),
    ],
)
def test_bad_arguments_are_named(gate, prepared, called, message):
    family = Family(gate)
    x, ids, weights = family.tokens(2)
    with pytest.raises((TypeError, ValueError), match=message):
        mx.fused_experts(x, family.prepare(**prepared), ids, weights, **called)

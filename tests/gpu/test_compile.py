import pytest
import torch
import triton
from torch import nn

import fusion_passes
import mx_kernels as mx
from fusion_passes.cli import main
from fusion_passes.cli.demo import GatedMLP
from fusion_passes.cli.recording import kernels_of
from mx_kernels import ops
from mx_kernels.build import jit
from mx_kernels.spec import reference
from tests.passes.helpers import error

pytestmark = pytest.mark.gpu
HIDDEN, INTERMEDIATE = 576, 1376
DEVICE = torch.device("cuda")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def build(weights="mxfp8", activations="mxfp8"):
    model = GatedMLP(HIDDEN, INTERMEDIATE).to(DEVICE, torch.bfloat16)
    nn.init.uniform_(model.norm.weight, 0.5, 1.5)
    mx.quantize_model(model, weights, activations)
    return model


def rows(m, width=HIDDEN):
    x = torch.randn(m, width, device=DEVICE, dtype=torch.bfloat16)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def assert_matches_oracle(y, model, x):
    """The oracle rounds the norm and the product once. A GPU may round a rare element of a row the other way."""
    gate, up = model.gate_up(reference.rms_norm(x, model.norm.weight, model.norm.eps)[0]).chunk(2, -1)
    expected = model.down(reference.act_mul(gate, up)).float()
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.9, interpolation="lower") < 5e-3
    assert error(y.float(), expected) < 3e-2


@pytest.mark.parametrize("formats", [("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4")], ids="-".join)
def test_a_compiled_mlp_matches_the_oracle_and_launches_only_fused_kernels(formats):
    model = build(*formats)
    compiled = torch.compile(model, backend="mx_fusion", options={"strict": True, "low_m_max": 32})
    for m in (129, 2, 32, 33):
        assert_matches_oracle(compiled(x := rows(m)), model, x)
    low, high = (kernels_of(lambda x=x: compiled(x), DEVICE) for x in (rows(32), rows(33)))
    for kernels in (low, high):
        assert not [name for name in kernels if name.startswith("triton_") or "at::native" in name]
    assert low and set(low) != set(high)


def test_reduce_overhead():
    model = build()
    compiled = torch.compile(model, backend="mx_fusion", mode="reduce-overhead")
    for m in (64, 8) * 4:
        assert_matches_oracle(compiled(x := rows(m)), model, x)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_manual_capture_after_one_warm_up_at_a_large_m():
    model = build()
    compiled = torch.compile(model, backend="mx_fusion")
    compiled(rows(2048))
    captured = []
    for m in (2, 16, 17, 33):
        graph, x = torch.cuda.CUDAGraph(), rows(m)
        with torch.cuda.graph(graph):
            captured.append((graph, x, compiled(x)))
    for graph, x, y in captured:
        x.normal_()
        graph.replay()
        assert torch.equal(y, compiled(x))
        assert_matches_oracle(y, model, x)


class Layer(nn.Module):
    """What follows attention, wide enough for every GEMM that takes on a step."""

    def __init__(self, weights):
        super().__init__()
        self.o, self.mlp = nn.Linear(1024, 1024), GatedMLP(1024, 8192)
        mx.quantize_model(self.to(DEVICE, torch.bfloat16), weights)

    def forward(self, x):
        return self.mlp(self.o(x))


def without_guards(model, **options):
    """One graph for every M, as in vLLM, after its first call."""
    options = fusion_passes.inductor_options(strict=True, low_m_max=32, **options)
    options["guard_filter_fn"] = lambda guards: [False] * len(guards)

    def run(x):
        return model(x)

    run.__code__ = run.__code__.replace()  # Dynamo keeps its graphs on the code.
    (compiled := torch.compile(run, options=options))(rows(100, 1024))
    return compiled


def launches(run, x):
    return [name for name, times in kernels_of(lambda: run(x), DEVICE).items() for _ in times]


@pytest.mark.parametrize("weights", ["mxfp8", "mxfp4"])
def test_gemms_take_on_their_neighbours_where_the_report_says(weights, monkeypatch):
    model = Layer(weights)
    joined, separate = without_guards(model), without_guards(model, disable="epilogue")
    o, gate_up, down = fusion_passes.explain(model, rows(8, 1024), low_m_max=32).gemms
    assert any(1 in span for span in o.quantizes)
    assert any(1 in span for span in gate_up.gates) == (weights == "mxfp4")
    assert any(2049 in span for span in gate_up.gates)
    for module, builder in ((jit, "ensure"), (triton, "compile")):
        monkeypatch.setattr(module, builder, None)
    for m in (1, 2, 3, 32, 33, 2049):
        graph, x = torch.cuda.CUDAGraph(), rows(m, 1024)
        with torch.cuda.graph(graph):
            y = joined(x)
        graph.replay()
        assert torch.equal(y, joined(x))
        # Another tile's order of summation moves a few values across a rounding boundary of MXFP8.
        assert error(y.float(), separate(x).float()) < 2e-2
        ours, theirs = launches(joined, x), launches(separate, x)
        gated = any(m in span for span in gate_up.gates)
        assert len(ours) == len(theirs) - sum(m in span for span in (*o.quantizes, *(down.quantizes if gated else ())))
        assert any("act_mul" in name for name in ours) != gated
        assert m > 1 or len(ours) == 5 - gated
    assert ops.linear.sites and ops.gated_mlp.sites


def test_a_site_takes_an_input_that_is_not_aligned():
    compiled, x = without_guards(Layer("mxfp8")), rows(2, 1024)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert torch.equal(compiled(x), compiled(shifted))


def test_doctor(capsys):
    assert main(["doctor"]) == 0, capsys.readouterr().out

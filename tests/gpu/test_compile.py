import pytest
import torch
from torch import nn

import mx_kernels as mx
from fusion_passes.cli import main
from fusion_passes.cli.demo import GatedMLP
from fusion_passes.cli.recording import kernels_of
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


def rows(m):
    x = torch.randn(m, HIDDEN, device=DEVICE, dtype=torch.bfloat16)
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


def test_doctor(capsys):
    assert main(["doctor"]) == 0, capsys.readouterr().out

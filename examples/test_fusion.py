"""A unit test that your model's graph fuses, and keeps its results. Run it with pytest; it needs no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_passes
import mx_kernels as mx


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gate_up, self.down = nn.RMSNorm(128), nn.Linear(128, 512), nn.Linear(256, 128)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@pytest.fixture
def model():
    torch.manual_seed(0)
    block = Block().bfloat16()
    mx.quantize_model(block, weights="mxfp8")
    return block


def test_the_captured_graph_fuses_and_keeps_its_results(model):
    x = torch.randn(8, 128, dtype=torch.bfloat16)
    graph = fusion_passes.capture(model, x)
    before = graph(x)

    report = fusion_passes.fuse(graph)

    assert [site.pattern for site in report.fused] == ["rms_norm", "silu*mul"] and not report.skipped
    assert graph.operators() == ["rms_norm_and_quant", "gemm", "act_mul_and_quant", "gemm", "add"]
    assert (graph(x) - before).norm() < 0.02 * before.norm()


def test_an_exported_program_fuses_too(model):
    program = torch.export.export(model, (torch.randn(8, 128, dtype=torch.bfloat16),))
    assert len(fusion_passes.fuse(program).fused) == 2

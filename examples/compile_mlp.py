"""Quantize a gated MLP, see what fuses, and compile it."""

import torch
import torch.nn.functional as F
from torch import nn

import fusion_passes
import mx_kernels as mx


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(256, 512), nn.Linear(256, 512), nn.Linear(512, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


device = "cuda" if torch.cuda.is_available() else "cpu"
model = MLP().to(device, torch.bfloat16)
x = torch.randn(8, 256, device=device, dtype=torch.bfloat16)

with torch.no_grad():
    expected = model(x)
    mx.quantize_model(model, weights="mxfp8")
    print(fusion_passes.explain(model, x))
    y = torch.compile(model, backend="mx_fusion")(x)
print(f"relative error against bf16: {(y - expected).norm() / expected.norm():.3f}")

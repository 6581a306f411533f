"""Call the fused quantizer and the GEMM directly, with no compiler."""

import torch
import torch.nn.functional as F

import mx_kernels as mx

device = "cuda" if torch.cuda.is_available() else "cpu"
gate_up = torch.randn(8, 2 * 512, device=device, dtype=torch.bfloat16)
down = torch.randn(256, 512, device=device, dtype=torch.bfloat16)

weight = mx.prepare_weight(*mx.quantize(down, "mxfp8"), "mxfp8")
payload, scales = mx.act_mul_and_quant(gate_up, "mxfp8")
y = mx.gemm(payload, scales, weight)

gate, up = gate_up.chunk(2, dim=-1)
expected = (F.silu(gate) * up) @ down.T
print("an H100 would run this on", mx.select_backend(arch="sm_90", weights="mxfp8", m=8, n=256, k=512))
print(f"relative error against bf16: {(y - expected).norm() / expected.norm():.3f}")

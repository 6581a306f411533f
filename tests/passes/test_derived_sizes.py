"""Values with several symbolic sizes that no node of the graph computes."""

import torch
import torch.nn.functional as F

from mx_kernels import ops
from tests.matrix import matrix
from tests.passes.helpers import Captured, K, linear, randn


def padded(x):
    return F.pad(x, (0, 0, 0, 1, 0, 1, 0, 2))


def doubled(x):
    return torch.cat([torch.cat([x, x], 1)] * 3, 2)


def strided(x):
    return x[::2, 1::3, 1:].contiguous()


@matrix(derive=[padded, doubled, strided], arch=["cpu", "sm_90", "sm_100"], fused=[False, True])
def test_projections_of_differently_shaped_views_share_one_quantization(simulate, derive, arch, fused):
    simulate(arch)
    layers = [linear(K, 32) for _ in range(3)]

    def model(x):
        x = derive(x)
        x = (F.silu(x.float()) * x.float()).to(x.dtype) if fused else x
        return [layer(view) for layer, view in zip(layers, (x.reshape(-1, K), x, x.flatten(0, 1)), strict=True)]

    torch.compiler.reset()
    captured = Captured(model, dynamic=True)
    with torch.no_grad():
        for sizes in ((5, 7, 9), (7, 10, 4)):
            x = randn(*sizes, K)
            torch.testing.assert_close(captured(x), model(x), rtol=0, atol=0)
    assert len(captured.calls(ops.quantize) + captured.calls(ops.act_mul_and_quant)) == len(captured.graphs)

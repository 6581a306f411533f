"""One side of ``benchmarks.against``. It may import any checkout since the last release, so it keeps to its names."""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_passes
import mx_kernels as mx
from mx_kernels.spec import nvfp4

GLOBAL_SCALE = 2.0**-12
DRAWN_ROWS = 509
"""The rest of a weight repeats these. No tile's height divides the number."""


def _weight(count: int, n: int, k: int, format: str, dead: float) -> tuple[Tensor, Tensor]:
    """The payloads and scales of ``count`` matrices, whose values do not depend on the checkout."""
    values = torch.randn(DRAWN_ROWS, k) * k**-0.5
    values[:, torch.randperm(k)[: math.ceil(dead / 100 * k)]] = 0
    if format == "fp8":
        scales = values.abs().amax(1, keepdim=True) / 448
        drawn = (values / scales).to(torch.float8_e4m3fn), scales
    elif format == "nvfp4":
        drawn = nvfp4.quantize(values, torch.tensor(GLOBAL_SCALE))[:2]
    else:
        drawn = mx.quantize(values.bfloat16(), format)
    order = torch.arange(count * n).view(count, n) % DRAWN_ROWS
    payload, scales = (each.view(torch.uint8)[order].view(each.dtype) for each in drawn)
    return payload, scales


def _block(gate_up: Any, down: Any, gain: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    gate, up = gate_up(F.rms_norm(total, gain.shape, gain, 1e-5)).chunk(2, -1)
    return down(F.silu(gate) * up), total


class Side:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.layers: list[Callable[..., Any]] = []

    def source(self) -> list[str]:
        return [mx.__file__, fusion_passes.__file__]

    def load(
        self, format: str, hidden: int, intermediate: int, experts: int, top_k: int, copies: int, dead: float = 0
    ) -> None:
        """With no experts it is a compiled MLP block. Each copy has memory of its own, so that its weights are cold."""
        self.layers, self.calls, self.graph = [], [], None
        self.hidden, self.experts, self.top_k = hidden, experts, top_k
        torch._dynamo.reset()
        block = torch.compile(_block, options=fusion_passes.inductor_options(strict=True), fullgraph=True)
        torch.manual_seed(0)
        with self.device:
            sizes = (2 * intermediate, hidden), (hidden, intermediate)
            drawn = [_weight(experts or 1, n, k, format, dead) for n, k in sizes]
            gain = torch.ones(hidden, dtype=torch.bfloat16)
            overall = torch.full((experts or 1,), GLOBAL_SCALE) if format == "nvfp4" else None
        for _ in range(copies):
            weights = [(payload.clone(), scales.clone()) for payload, scales in drawn]
            if experts:
                more = {"gate_up_global_scales": overall, "down_global_scales": overall}
                prepared = mx.prepare_experts(*itertools.chain(*weights), format, strict=True, **more)
                self.layers.append(functools.partial(mx.fused_experts, experts=prepared))
            else:
                linears = (mx.MXLinear(payload[0], scales[0], global_scale=overall) for payload, scales in weights)
                self.layers.append(functools.partial(block, *linears, gain))

    def prepare(self, m: int, calls: int) -> Any:
        """Makes at least so many calls ready to time, and returns the last one's first rows."""
        torch.manual_seed(m)
        self.calls, self.graph = [], None
        for layer in self.layers * -(-calls // len(self.layers)):
            x = torch.randn(m, self.hidden, dtype=torch.bfloat16, device=self.device)
            if self.experts:
                scores, ids = torch.randn(m, self.experts, device=self.device).topk(self.top_k)
                self.calls.append(functools.partial(layer, x, topk_ids=ids.int(), topk_weights=scores.sigmoid()))
            else:
                residual = torch.randn_like(x)
                for each in (x, residual):
                    torch._dynamo.maybe_mark_dynamic(each, 0)
                self.calls.append(functools.partial(layer, x, residual))
            out = self.calls[-1]()
        return (out if self.experts else out[0])[:64].float().cpu().numpy()

    def microseconds(self) -> float:
        """Of one call. A first replay takes the GPU over from the other side's process."""
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                for call in self.calls:
                    call()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for mark in (start, end):
            self.graph.replay()
            mark.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / len(self.calls)


@torch.no_grad()
def serve(pipe: Connection, side: Side) -> None:
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(side, method)(*arguments))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), Side(sys.argv[2]))

"""What the pass costs at compile time: cold compilations with and without it, and its own time as a model grows."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.fx import Graph, GraphModule

import mx_kernels as mx
from fusion_passes import inspection
from fusion_passes.fusion_pass import FusionPass

HIDDEN, INTERMEDIATE, HEADS, TOKENS = 256, 512, 4, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(HIDDEN, INTERMEDIATE, bias=False) for _ in range(2))
        self.down = nn.Linear(INTERMEDIATE, HIDDEN, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norms[0](x)
        q, k, v = (each(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(-2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def build(layers: int) -> tuple[nn.Module, torch.Tensor]:
    """A model and its input. One uncompiled call builds the GEMM kernels, which is no part of compiling."""
    model = nn.Sequential(*(Layer() for _ in range(layers))).to(DEVICE, torch.bfloat16).requires_grad_(False)
    mx.quantize_model(model)
    model(x := torch.randn(1, TOKENS, HIDDEN, device=DEVICE, dtype=torch.bfloat16))
    return model, x


def cpu_seconds() -> float:
    """Of this process and the compilers that it has run. Unlike the clock, it does not count other people's work."""
    return sum(os.times()[:4])


def compile_seconds(layers: int, backend: str) -> float:
    """Runs in a process of its own. A first, trivial compilation pays for imports and for probing the toolchain."""
    torch._inductor.config.compile_threads = 1  # A pool's time would not be counted until it ended.
    model, x = build(layers)
    with fresh_cache():
        torch.compile(torch.sin)(x)
        start = cpu_seconds()
        torch.compile(model, backend=backend, fullgraph=True)(x)
        return cpu_seconds() - start


def one_layer() -> Graph:
    """The graph that Inductor would give the pass."""
    graphs = []

    def keep(module: GraphModule) -> object:
        graphs.append(module.graph)
        return make_boxed_func(module)

    model, x = build(1)
    torch.compile(model, backend=lambda *given: inspection.through_post_grad(*given, lambda graph: None, keep))(x)
    return graphs[0]


def repeated(layer: Graph, count: int) -> Graph:
    """``count`` copies of a layer, end to end, since tracing hundreds of layers takes minutes."""
    graph, previous = Graph(), None
    for _ in range(count):
        copies = {}
        for node in layer.find_nodes(op="placeholder"):
            is_input = node.meta["val"].shape == (1, TOKENS, HIDDEN)
            copies[node] = previous if is_input and previous else graph.node_copy(node)
        (previous,) = graph.graph_copy(layer, copies)
    graph.output((previous,))
    return graph


def pass_seconds(layer: Graph, count: int) -> float:
    graph, start = repeated(layer, count), time.process_time()
    report = FusionPass().run(graph)
    seconds = time.process_time() - start
    if len(report.fused) != 3 * count:
        raise RuntimeError(f"expected {3 * count} fused sites: {report.summary()}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="of the compiled model")
    parser.add_argument("--growth", type=int, nargs="+", default=[10, 32, 80, 160, 320], help="layers for the pass")
    args = parser.parse_args()

    print(f"torch {torch.__version__} on {DEVICE}\nlayers  CPU seconds in the pass  ms a layer")
    layer = one_layer()
    for count in args.growth:
        seconds = min(pass_seconds(layer, count) for _ in range(3))
        print(f"{count:6}  {seconds:23.2f}  {1e3 * seconds / count:10.1f}", flush=True)

    times = {"inductor": [], "mx_fusion": []}
    for backend in ("inductor", "mx_fusion", "mx_fusion", "inductor"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times[backend].append(pool.submit(compile_seconds, args.layers, backend).result())
        print(f"{args.layers} layers, cold, backend={backend}: {times[backend][-1]:.1f} CPU seconds", flush=True)
    print(f"with the pass / without: {statistics.mean(times['mx_fusion']) / statistics.mean(times['inductor']):.2f}")


if __name__ == "__main__":
    main()

"""Watching a compilation and a run, for the demo."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.profiler import ProfilerActivity, profile

from fusion_passes import backend
from fusion_passes.fusion_pass import FusionPass
from fusion_passes.graph import results
from fusion_passes.report import Report


def _listing(graph: Graph) -> str:
    """One line for each operator. A GEMM's settings are left out."""
    lines = []
    for node in graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            many = isinstance(value := node.meta.get("val"), tuple | list)
            names = [next(iter(results(node, index)), "_") for index in range(len(value))] if many else [node]
            shown = (str(each) if isinstance(each, Node) else repr(each) for each in node.args)
            listed = ", ".join(each for each in shown if not each.startswith("'{"))
            lines.append(f"  {', '.join(map(str, names))} = {str(node.target).removesuffix('.default')}({listed})")
    return "\n".join(lines)


class Recorder:
    """Compiles with the pass, and keeps the first graph's report and listings. Inductor does not cache the graph."""

    def __init__(self, **options: object) -> None:
        self.fusion = FusionPass(**options)
        self.report, self.before, self.after = Report(), "", ""

    def __call__(self, graph: Graph) -> None:
        before, report = _listing(graph), self.fusion.run(graph)
        self.fusion.finish(graph, report)
        if not self.before:
            self.report, self.before, self.after = report, before, _listing(graph)

    def compile(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(model, fullgraph=True, options=backend.install(self, {}))


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def kernels_of(call: Callable[[], Any], device: torch.device) -> dict[str, list[float]]:
    """The microseconds of each launch in one call, by GPU kernel; on a CPU, by operator of this package."""
    on_gpu = device.type == "cuda"
    call()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as recorded:
        call()
        if on_gpu:
            torch.cuda.synchronize()
    times = defaultdict(list)
    for event in recorded.events():
        if event.device_type == torch.autograd.DeviceType.CUDA if on_gpu else event.name.startswith("mx_kernels::"):
            times[event.name].append(event.time_range.elapsed_us())
    return dict(times)


def print_profile(title: str, call: Callable[[], Any], device: torch.device) -> None:
    print(f"\n{'GPU kernels' if device.type == 'cuda' else 'MX operators'} of {title}:\n  calls   total us  name")
    for name, times in sorted(kernels_of(call, device).items(), key=lambda item: -sum(item[1])):
        print(f"  {len(times):5} {sum(times):10.1f}  {name[:160]}")

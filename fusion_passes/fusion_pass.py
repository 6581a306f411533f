"""The post-grad pass: share, fuse, lower, join. An integration subclasses it to add its own operators."""

import dataclasses
import functools
import hashlib
import inspect
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

import mx_kernels
from fusion_passes import codegen, decompose, epilogues, fusion, lowering, no_ops, patterns, sites
from fusion_passes.graph import Editor
from fusion_passes.report import Report
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch, support, tuning
from mx_kernels.plan import options as settings

logger = logging.getLogger("fusion_passes")

GENERATED = (*lowering.QUANTIZERS, ops.gemm, ops.linear, ops.gated_mlp)
codegen.call_directly(GENERATED)


@functools.cache
def _code_hash(subclass: type) -> str:
    """Covers the passes, the integrations, and the operators and dispatch rules that a rewritten graph relies on."""
    files = {*Path(__file__).parent.rglob("*.py"), *Path(mx_kernels.__file__).parent.rglob("*.py")}
    files.add(Path(inspect.getfile(subclass)))
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))).hexdigest()


class FusionPass(CustomGraphPass):
    """Holds only its settings, read once from ``options`` and the environment, so it pickles and copies."""

    def __init__(self, **options: object) -> None:
        self.overrides = settings.encode(**options)
        self.options = settings.from_json(self.overrides)

    def producers(self) -> Sequence[sites.Producer]:
        return patterns.PRODUCERS

    def consumers(self) -> Sequence[sites.Consumer]:
        return (sites.mx_quantize,)

    def lowerings(self) -> Sequence[lowering.Lowering]:
        return (lowering.lower_gemm,)

    def m_range(self, m: Any) -> tuple[int, float]:
        """The least and greatest value that a GEMM's row count, an int or a SymInt, takes in this graph."""
        return lowering.traced_range(m)

    def arch(self, device: torch.device) -> str:
        return machine.device_arch(device)

    def buckets(self, problem: Problem, options: settings.Options) -> dispatch.Buckets:
        return dispatch.buckets(problem, options)

    def options_for(self, own: str) -> settings.Options:
        """The settings of an operator: the pass's Python options, then its ``own`` JSON, then the environment."""
        merged = dataclasses.asdict(self.options) | json.loads(own) | json.loads(self.overrides)
        return settings.from_json(json.dumps(merged))

    def run(self, graph: Graph) -> Report:
        quantized = [each.input for node in graph.nodes for consumer in self.consumers() if (each := consumer(node))]
        decompose.towards(graph, quantized)
        editor, report = Editor(graph), Report()
        if quantized:
            no_ops.remove(editor)
        fusion.share(editor, self.consumers())
        found = list(fusion.fuse(editor, self.producers(), self.consumers(), self.options.disable))
        target = lowering.Target(self.arch, self.options_for, self.m_range, self.buckets)
        for node in [node for node in graph.nodes if node.target in lowering.QUANTIZERS]:
            lowering.write_wanted_layout(editor, node, target)
        lowerings, gemms = self.lowerings(), {}
        for node in list(graph.nodes):
            if gemm := next(filter(None, (lower(editor, node, target) for lower in lowerings)), None):
                gemms[node] = gemm
        epilogues.join(editor, gemms, target)
        report.gemms += gemms.values()
        for site, users in found:
            report.add(dataclasses.replace(site, gemms=tuple(gemms[user] for user in users if user in gemms)))
        return report

    def finish(self, graph: Graph, report: Report) -> None:
        """Logs the outcome. In strict mode, a forward graph that ends up with no fused operator is an error."""
        logger.info(report.summary())
        for site in report.skipped:
            logger.info("skipped %s", site)
        if self.options.strict and not report.fused:
            backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
            fused = (*lowering.FUSED_OPERATORS, ops.gated_mlp)
            if not backward and not any(node.target in fused for node in graph.nodes):
                raise RuntimeError(f"strict mode: nothing was fused: {report.tally().why_nothing_fused()}")

    def __call__(self, graph: Graph) -> None:
        self.finish(graph, self.run(graph))

    def uuid(self) -> str:
        # Inductor's own key names the GPU. Asking for it here would start CUDA in processes that only hash the pass.
        modules = {each.module for arch in ("sm_90", "sm_100", "gfx950") for each in support.candidates(arch)}
        state = (
            type(self).__qualname__,
            _code_hash(type(self)),
            self.overrides,
            self.options.to_json(),
            tuning.fingerprint(self.options),
            sorted(module for module in modules if machine.missing(module) is None),
            self.arch(torch.device("cpu")),
        )
        return hashlib.sha256(repr(state).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        """Lets Dynamo reuse one compilation for layers that are each given equal options."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.options)

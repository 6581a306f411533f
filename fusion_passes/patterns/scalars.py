"""Keeps the numbers that the patterns capture constant under ``dynamic=True``."""

import dataclasses

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

_CURVES = (torch.rsqrt, torch.sigmoid, "rsqrt", "sigmoid")
_CLAMPS = (torch.clamp, torch.clip, "clamp", "clip", "clamp_")


@dataclasses.dataclass(frozen=True)
class SpecializeScalars(CustomGraphPass):
    """A pre-grad pass. Dynamo would make a tensor of a module's float attribute, such as a norm's ``eps``.

    This has it trace again with the number in the graph, as it does itself for an operator that takes only numbers.
    """

    def __call__(self, graph: Graph) -> None:
        steps = [step for node in graph.nodes if node.target in _CURVES for step in node.all_input_nodes]
        steps += (node for node in graph.nodes if node.target in _CLAMPS)
        numbers = (operand.meta.get("example_value") for step in steps for operand in step.all_input_nodes)
        floats = [each for each in numbers if isinstance(each, torch.SymFloat) and not has_free_unbacked_symbols(each)]
        pending = [name for name in map(str, free_symbols(floats)) if not TensorifyState.should_specialize(name)]
        for name in pending:
            TensorifyState.specialize(name)
        if pending:
            raise TensorifyScalarRestartAnalysis

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

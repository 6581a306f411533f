"""Sends a model's 16-bit projections to our low-M GEMM, which fills its pipeline while the kernel before it runs.

Their weights stay as they are, and cuBLAS multiplies them in all but the smallest steps.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from fusion_passes import codegen
from fusion_passes.graph import Editor, is_contiguous, value
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import weights
from fusion_passes.integrations.vllm.passes.producers import ir_norm
from fusion_passes.schemes import Refusal
from fusion_passes.sites import Produced
from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.build import machine
from mx_kernels.ops import router as norms
from mx_kernels.ops.projections import LEAST_BYTES, MOST_TOKENS, project, takes

codegen.call_directly([project, norms.add_rms_norm])


def layers(model: nn.Module) -> list[Any]:
    """Those that vLLM leaves to cuBLAS."""
    found: list[Any] = [each for each in model.modules() if compat.runs_on_cublas(each)]
    return [each for each in found if takes(each.weight) and each.weight.nbytes >= LEAST_BYTES]


def concerns(model: nn.Module, load: state.Load) -> bool:
    return bool(weights.prepared_layers(model) and layers(model))


def _multiply(cache_dir: str | None, layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.compiler.is_compiling():
        return project(x, weight, bias, cache_dir)
    return F.linear(x, weight, bias) if len(x) > MOST_TOKENS else project.body(x, weight, bias, cache_dir)


def obstacle(load: state.Load) -> Refusal | None:
    options, missing = load.options, machine.missing("hopper.cutedsl")
    reasons = {
        f"the GPU is {load.arch}, not sm_90": load.arch != "sm_90",
        f"MX_FUSION_GEMM_BACKEND is {options.gemm_backend}": options.gemm_backend not in ("auto", "cutedsl"),
        "batch invariance is on": options.batch_invariant,
        "weights are offloaded": compat.offloads(load.config),
        str(missing): missing,
    }
    return next((Refusal(reason, False) for reason, holds in reasons.items() if holds), None)


def offer(model: nn.Module, load: state.Load) -> Refusal | None:
    if refusal := obstacle(load):
        return refusal
    options = load.options
    for layer in layers(model):
        if layer.weight.is_cuda:  # A model that is not compiled may first have few tokens while a graph is captured.
            plain.load(*layer.weight.shape, layer.weight.dtype, options.cache_dir, layer.weight.device)
        layer.quant_method = copy.copy(layer.quant_method)  # Layers may share one.
        compat.set_unquantized_gemm(layer.quant_method, functools.partial(_multiply, options.cache_dir))
    return None


def _replace_norm(editor: Editor, normed: Node) -> None:
    norm = ir_norm(normed, dtype := value(normed).dtype)
    if not isinstance(norm, Produced) or not norm.totals or value(normed).dim() != 2:
        return
    x, residual, gain = map(norm.arguments.__getitem__, ("x", "residual", "weight"))
    is_fixed = gain.op == "placeholder" and value(gain).dtype == dtype and is_contiguous(gain)
    # Inductor would have fused a pointwise step into its own norm.
    follows_one = torch.Tag.pointwise in getattr(x.target, "tags", ())
    if is_fixed and not follows_one and norms.takes(dtype, value(normed).shape[1]):
        first = min([*norm.nodes, *norm.totals], key=editor.position.__getitem__)
        call = editor.call(first, norms.add_rms_norm, x, residual, gain, norm.arguments["eps"])
        for old, new in zip(([normed], norm.totals), editor.unpack(first, call), strict=True):
            for each in old:
                editor.replace(each, new)


def start_early(graph: Graph) -> None:
    """Replaces the norm before a projection with one of ours, which lets the projection start while it runs."""
    editor, found = Editor(graph), graph.find_nodes(op="call_function", target=project)
    for normed in dict.fromkeys(each.args[0] for each in found):
        _replace_norm(editor, normed)  # type: ignore[arg-type]

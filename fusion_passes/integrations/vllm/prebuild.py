"""Begins to build a model's CUTLASS and CuTeDSL kernels once its layers exist, so that they build as weights load.

This only foresees what the first forward pass will load. That pass still builds whatever is missing.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear, RowParallelLinear

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import moe_method, quantize_at_load
from fusion_passes.integrations.vllm.layers.moe_kernel import gate_of
from fusion_passes.integrations.vllm.passes import graph_pass, projections, uncompiled
from mx_kernels.backends import Problem
from mx_kernels.backends.experts import Layer
from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.build import jit
from mx_kernels.ops.chains import may_round
from mx_kernels.ops.experts import mx_layout, problem_of
from mx_kernels.plan import dispatch
from mx_kernels.spec.experts import Gating
from mx_kernels.spec.formats import BLOCK, round_up

Need = tuple[Problem, tuple[tuple[str, Any], ...]]
"""A problem, and the step that its GEMM takes on, if any."""


def _dense_layers(model: nn.Module, load: state.Load) -> dict[Any, str]:
    """Those that are ours, or will be once they are quantized, each with its kernels' format."""
    ours = (each for each in model.modules() if hasattr(each, "mx_format") and not hasattr(each, "moe_config"))
    found = {each: source.mx_scheme.format for each in ours if hasattr(source := compat.source_of(each), "mx_scheme")}
    later = () if load.is_draft else quantize_at_load.candidates(model, load)
    return found | {layer: "mxfp8" for _, layer, reason in later if reason is None}


def _mlps(model: nn.Module) -> Iterator[tuple[Any, Gating, Any]]:
    """The gate_up, the activation and the down of each gated MLP."""
    for parent in model.modules():
        gate_ups, downs = (
            [each for each in parent.children() if isinstance(each, kind)]
            for kind in (MergedColumnParallelLinear, RowParallelLinear)
        )
        gatings = filter(None, map(uncompiled.gating_of, parent.modules()))
        if len(gate_ups) == len(downs) == 1 and (gating := next(gatings, None)):
            yield gate_ups[0], Gating(*gating), downs[0]


def _dense_needs(model: nn.Module, load: state.Load, problems: dict[Any, Problem]) -> Iterator[Need]:
    """A GEMM may quantize its own input, unless the pass gives that work to the norm or the activation before it."""
    compiled: set[nn.Module] = set()
    if graph_pass.obstacle(model, load) is None:
        compiled = set(model.modules()).difference(*(each.modules() for each in compat.shared_experts(model)))
    after_norm = () if "norm" in load.options.disable else compiled
    quantized = {each for each in after_norm if isinstance(each, ColumnParallelLinear)}
    for gate_up, gating, down in () if "act" in load.options.disable else _mlps(model):
        if down in compiled and down in problems and gate_up in problems:
            yield problems[gate_up], (("gating", gating),)
        elif down in compiled:
            quantized.add(down)
    for layer, problem in problems.items():
        yield problem, ()
        activations = dispatch.default_activations(load.arch, problem.weights, load.options)
        if layer not in quantized and may_round(activations, problem.weight_layout):
            yield problem, (("rounding", "rceil"),)


def _experts_problem(layer: Any, load: state.Load) -> Layer:
    """The routing's types are a guess, on which only Triton's kernels depend."""
    moe, gating, dtype = layer.moe_config, gate_of(layer), layer.params_dtype
    form = layer.quant_method.mx_scheme.format, mx_layout(load.arch, load.options)
    sizes = moe.hidden_dim, moe.intermediate_size_per_partition
    return Layer(
        **vars(problem_of(load.arch, *form, *sizes, dtype, load.options, gating.gated)),
        experts=moe.num_local_experts,
        mapped=0 if layer.expert_map is None else len(layer.expert_map),
        top_k=moe.experts_per_token,
        weight_on_input=False,
        gating=gating,
        routing_dtypes=(dtype, dtype, dtype),
        adapted=moe.is_lora_enabled,
    )


def builds(model: nn.Module, load: state.Load) -> list[jit.Build]:
    """Those of a model whose weights are not loaded yet. CUTLASS's take longest, and come first."""
    from mx_kernels.tools import warmup  # It imports Triton.

    problems = {}
    for layer, format in _dense_layers(model, load).items():
        n = len(layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight)
        k = round_up(getattr(layer, "input_size_per_partition", None) or layer.embedding_dim, BLOCK)
        problems[layer] = warmup.dense_problem(load.arch, format, n, k, layer.params_dtype, load.options)
    needs = dict.fromkeys(_dense_needs(model, load, problems))
    needs |= {(_experts_problem(each, load), ()): None for each in moe_method.our_layers(model)}
    found = [each for problem, step in needs for each in warmup.libraries(problem, load.options, **dict(step))]
    if needs and "prefetch" not in load.options.disable and projections.obstacle(load) is None:
        dtypes = {each.weight.dtype for each in projections.layers(model) if each not in problems}
        found += (each for dtype in dtypes for each in plain.builds(dtype))
    return sorted(dict.fromkeys(found), key=lambda each: each.suffix != ".so")


def begin(model: nn.Module, load: state.Load) -> None:
    if load.device.type == "cuda" and load.arch == "sm_90":
        jit.begin(builds(model, load), load.options.cache_dir)

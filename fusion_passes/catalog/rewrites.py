"""Which of the plugin's fusions a model will get in a vLLM server that has the usual flags."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusion_passes.catalog import expert_layers, families, projections
from fusion_passes.catalog.configs import is_family, size
from fusion_passes.catalog.placement import Model, Placed
from fusion_passes.schemes import UNQUANTIZED
from mx_kernels.ops import router
from mx_kernels.ops.projections import LEAST_BYTES
from mx_kernels.plan.options import Options

ROTARY_HEADS = (64, 128, 256)
_PLAIN_ROTARY = {"gemma2", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral"}
_PLAIN_ROTARY |= {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"}
"""The model types that are known to run on FlashAttention, and to rotate their heads in halves."""
_PLAIN_ROUTERS = ("gpt_oss", "qwen3_moe")
"""Those whose routers are known to follow an RMSNorm, and to take the top k of a softmax."""
_SOFTMAX_ROUTERS = (*_PLAIN_ROUTERS, "granitemoe", "mixtral", "qwen2_moe")
_FEED_DOWN_DIRECTLY = ("deepseek_v2", "deepseek_v3", "deepseek_v4", "glm_moe_dsa", "kimi_k2", "minimax_m3")
"""Those whose MLPs hand their activation straight to ``down_proj``."""
_FUSED_WITH_NO_GRAPH = ("afmoe", "llama4", "qwen", *_FEED_DOWN_DIRECTLY)
"""Those, and the ones that consult vLLM's manual fusion table."""
_NOT_FUSED_WITH_NO_GRAPH = ("glm", "kimi")
_NOT_COMPILED = "vLLM does not compile this model"
_ONLY_AT_START = "it depends on the model's code in vLLM, so see the server's log"


class Verdict(NamedTuple):
    is_on: bool | None
    """None if the config does not tell."""
    reason: str = ""


def _unless(obstacles: dict[str, bool], is_known: bool = True) -> Verdict:
    otherwise = Verdict(True) if is_known else Verdict(None, _ONLY_AT_START)
    return next((Verdict(False, reason) for reason, holds in obstacles.items() if holds), otherwise)


def _quantizes(layer: Placed, arch: str) -> bool:
    """Where vLLM keeps its own GEMM for MX weights, that quantizes its input on the GPUs which multiply MX."""
    is_native = arch.startswith(("sm_1", "gfx95")) and layer.scheme.weights in ("mxfp8", "mxfp4")
    return layer.refusal is None or (is_native and not layer.scheme.weight_only)


def _producer(kind: str, config: Any, layers: Sequence[Placed], arch: str) -> Verdict:
    dense = [each for each in layers if each.linear and each.linear.kind != "head" and _quantizes(each, arch)]
    sites = [each for each in dense if each.linear and each.linear.after == kind and not each.scheme.rotated]
    in_graph = families.is_compiled(config) and any("shared" not in each.name for each in sites)
    by_table = kind == "act" and is_family(config, *_FUSED_WITH_NO_GRAPH)
    has_no_way = not by_table and (kind == "norm" or is_family(config, *_NOT_FUSED_WITH_NO_GRAPH))
    obstacles = {
        "no dense layer takes quantized activations": not dense,
        f"the MLPs' activation is {families.activation(config)}": kind == "act" and not families.gating(config),
        "its projections follow no RMSNorm": kind == "norm" and not families.has_rms_norm_before_blocks(config),
        _NOT_COMPILED: not families.is_compiled(config) and has_no_way,
        f"no dense layer of ours directly follows {'an activation' if kind == 'act' else 'a norm'}": not sites,
        "shared experts run outside vLLM's graph": not in_graph and has_no_way,
    }
    return _unless(obstacles, is_known=(in_graph or by_table) and families.is_checked(config))


def _common(layers: Sequence[Placed], arch: str) -> dict[str, bool]:
    return {f"the GPU is {arch}, not sm_90": arch != "sm_90", "no layer is ours": all(each.refusal for each in layers)}


def _rotary(config: Any, layers: Sequence[Placed], arch: str) -> Verdict:
    head = size(config, "global_head_dim") or projections.head_size(config)
    rope = getattr(config, "rope_parameters", None) or {}
    part = rope.get("partial_rotary_factor") or getattr(config, "partial_rotary_factor", 1)
    obstacles = _common(layers, arch) | {
        "the model has its own kind of attention": size(config, "kv_lora_rank") > 0 or is_family(config, "deepseek_v4"),
        _NOT_COMPILED: not families.is_compiled(config),
        "the model has no rotary embedding": is_family(config, "nemotron_h", "jamba"),
        f"it has heads of {head} elements": head not in ROTARY_HEADS,
        "it rotates only a part of each head": part != 1,
    }
    return _unless(obstacles, is_known=config.model_type in _PLAIN_ROTARY)


def _projections(config: Any, layers: Sequence[Placed], arch: str, options: Options) -> Verdict:
    """The catalog lists neither routers nor all the 16-bit layers of the models that vLLM does not compile."""
    plain = [each.weights for each in layers if each.linear and each.scheme.weights == UNQUANTIZED.weights]
    has_large = any(2 * count >= LEAST_BYTES for count in plain)
    has_large_router = 2 * families.expert_count(config) * size(config, "hidden_size") >= LEAST_BYTES
    has_unknown = has_large_router or not (all(plain) and families.is_compiled(config))
    obstacles = _common(layers, arch) | {
        f"no 16-bit projection has {LEAST_BYTES / 10**6:g} MB or more": not (has_large or has_unknown),
        f"MX_FUSION_GEMM_BACKEND is {options.gemm_backend}": options.gemm_backend not in ("auto", "cutedsl"),
        "batch invariance is on": bool(options.batch_invariant),
    }
    return _unless(obstacles, is_known=has_large or (has_large_router and config.model_type in _PLAIN_ROUTERS))


def _foreign_experts(layers: Sequence[Placed]) -> dict[str, bool]:
    return {"the experts are not ours": all(each.refusal for each in layers if each.linear is None)}


def _top_k(layers: Sequence[Placed], arch: str) -> Verdict:
    return _unless(_common(layers, arch) | _foreign_experts(layers))


def _router(config: Any, layers: Sequence[Placed], options: Options) -> Verdict:
    obstacles = _foreign_experts(layers) | {
        "the fusion of norms is off, or batch invariance is on": not router.is_wanted(options),
        "the hidden size is too large": not router.takes(torch.bfloat16, expert_layers.hidden(config)),
    }
    return _unless(obstacles)


def verdicts(model: Model, layers: Sequence[Placed], arch: str, options: Options) -> dict[str, Verdict]:
    """By their names in ``MX_FUSION_DISABLE``."""
    found = {kind: _producer(kind, model.config, layers, arch) for kind in ("act", "norm")}
    if model.config.model_type in _PLAIN_ROUTERS:
        found["router"] = _router(model.config, layers, options)
    if model.config.model_type in _SOFTMAX_ROUTERS:
        found["topk"] = _top_k(layers, arch)
    found |= {
        "rotary": _rotary(model.config, layers, arch),
        "prefetch": _projections(model.config, layers, arch, options),
    }
    return found | {
        name: Verdict(False, f"MX_FUSION_DISABLE names {name}") for name in found if name in options.disable
    }

"""Decides each layer once, when vLLM asks for its quantization method: it runs on our kernels, or gets a Refusal.

A layer of ours has ``mx_format``, and once its weights are prepared ``mx_layout`` and ``mx_kernel_format``, which
for FP8 depends on the scales. Any other has ``mx_refusal``.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import linear, moe_method
from fusion_passes.integrations.vllm.layers.exact_loads import ExactLoads
from fusion_passes.integrations.vllm.layers.moe_kernel import MxFusionExperts, is_interleaved
from fusion_passes.schemes import Refusal
from mx_kernels.plan import dispatch
from mx_kernels.spec.formats import BLOCK, round_up

logger = logging.getLogger("fusion_passes")


def _against_request(load: state.Load, requested: str | None, format: str) -> Refusal | None:
    """Why a request for quantized activations keeps vLLM's kernel. The rules see to one for 16 bits."""
    if requested in (None, "16-bit", dispatch.default_activations(load.arch, format, load.options)):
        return None
    return Refusal(f"--quantization-config asks for {requested} activations", False, "drop that request")


def _against_loader(load: state.Load) -> Refusal | None:
    """Our kernels take only a checkpoint's tensors, and no other engine can read them once they are prepared."""
    for name in (load.config.load_config.load_format, load.load_format):
        if name and name not in compat.LOAD_FORMATS:
            reason = f"--load-format {name} may deliver weights that are already prepared for it"
            return Refusal(reason, True, "load the checkpoint itself")
    if load.load_format is None:
        return Refusal("the model is built outside vLLM's usual loader, as in a weight cache daemon", True)
    if compat.exports_weights(load.config):
        return Refusal("model_share exports the weights to other engines", True, "turn its export off")
    if load.config.kernel_config.monokernel:
        return Refusal("--monokernel runs the model's own kernels on its weights", False, "drop that flag", True)
    return None


def _as_asked(load: state.Load, scheme: schemes.Scheme, source: Any, requested: str | None) -> schemes.Scheme:
    """The command line wins over a weight-only checkpoint, by quantizing it again or by asking for our activations."""
    if compat.is_online(source) or requested == dispatch.default_activations(load.arch, scheme.weights, load.options):
        return replace(scheme, activations="quantized")
    return replace(scheme, activations="16-bit") if compat.is_weight_only(source) else scheme


def _scheme(load: state.Load, layer: Any, name: str, source: Any, format: str) -> schemes.Scheme:
    """The config's, with the blocks for which vLLM's method will make room."""
    if isinstance(layer, RoutedExperts):
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        scheme = load.quantization.experts(layer.layer_name, format, [part for part in parts if part])
        # Experts that move between ranks need one format on all, which each rank's own values might not give.
        may_differ = layer.moe_config.moe_parallel_config.enable_eplb and scheme.block == schemes.FP8_BLOCK
    else:
        scheme, may_differ = load.quantization.dense(name, format), False
    if format != "fp8":
        return scheme
    block = compat.block_of(source)
    is_declared = scheme.powers_of_two and block == scheme.block and not compat.is_online(source)
    return replace(scheme, block=block, powers_of_two=is_declared and not may_differ)


def _read_by_model(reasons: dict[str, str], key: str, applies: bool) -> Refusal | None:
    return Refusal(reasons[key], is_fallback=False) if applies and key in reasons else None


def _dense_refusal(load: state.Load, layer: Any, name: str, source: Any, scheme: schemes.Scheme) -> Refusal | None:
    format = scheme.weights
    if isinstance(layer, ParallelLMHead) and (load.is_draft or format == "nvfp4"):
        return Refusal("a draft's head may be its target's" if load.is_draft else "it is an output head", False)
    requested = compat.requested_activations(load.config, layer, name, "linear")
    by_rule = schemes.dense_refusal(
        _as_asked(load, scheme, source, requested),
        load.arch,
        load.options,
        backend=compat.linear_backend(load.config, format, compat.is_weight_only(source), bool(scheme.block)),
        wants_16_bit=requested == "16-bit",
        sizes=[getattr(layer, "input_size_per_partition", layer.input_size)],
    )
    by_model = _read_by_model(compat.FP8_READ_BY_MODELS, name.rpartition(".")[2], format == "fp8")
    return _against_request(load, requested, format) or by_rule or by_model or _against_loader(load)


def _unsupported_experts(load: state.Load, layer: Any, method: Any, scheme: schemes.Scheme) -> Refusal | None:
    """What only a running vLLM knows of a layer. Whatever is not on one of our lists keeps vLLM's kernel."""
    dispatcher, kind = compat.dispatcher(layer.moe_config), type(layer).__name__
    unknown, inputs = compat.unknown_expert_settings(layer), getattr(method, "input_dtype", None)
    moe, step = layer.moe_config, scheme.block[1] if scheme.block else BLOCK
    # We pad or rotate such a share, and an adapter's rows would not follow. vLLM pads gpt-oss's as we do.
    is_rearranged = moe.intermediate_size_per_partition % step and not is_interleaved(layer)
    cases = (
        (kind not in compat.EXPERT_LAYERS, f"{kind} is not a class of layer that we know", ""),
        (unknown, f"the layer sets {' and '.join(unknown)}, which we do not know", ""),
        (inputs not in (None, "mxfp4", "mxfp8"), f"the checkpoint has {inputs} activations", ""),
        (
            scheme.weights == "fp8" and is_interleaved(layer),
            "gpt-oss has a loader of its own for FP8 experts",
            "serve its MXFP4 checkpoint",
        ),
        (
            moe.is_lora_enabled and load.config.lora_config.fully_sharded_loras and moe.tp_size > 1,
            "the LoRA adapters are fully sharded",
            "drop --fully-sharded-loras",
        ),
        (
            moe.is_lora_enabled and is_rearranged,
            f"LoRA is enabled, and a rank's share of an expert is no multiple of {step}",
            "use --enable-expert-parallel, or merge the adapter into the checkpoint",
        ),
        (
            dispatcher not in (None, *compat.DISPATCHERS),
            f"--all2all-backend {dispatcher} does not deliver rows of tokens",
            "choose allgather_reducescatter or deepep_high_throughput",
        ),
        (
            load.config.parallel_config.enable_elastic_ep,
            "elastic expert parallelism is enabled",
            "drop --enable-elastic-ep",
        ),
    )
    return next((Refusal(reason, True, remedy) for holds, reason, remedy in cases if holds), None)


def _experts_refusal(load: state.Load, layer: Any, name: str, method: Any, scheme: schemes.Scheme) -> Refusal | None:
    moe, requested = layer.moe_config, compat.requested_activations(load.config, layer, name, "moe")
    format, shard = scheme.weights, moe.intermediate_size_per_partition
    if compat.is_online(method) != is_interleaved(layer) and format != "nvfp4":
        # 16-bit weights are padded first, and gpt-oss's loader shards in whole blocks.
        shard = round_up(shard, scheme.block[0] if scheme.block else BLOCK)
    by_rule = schemes.experts_refusal(
        _as_asked(load, scheme, method, requested),
        load.arch,
        load.options,
        activation=moe.activation.value,
        backend=moe.moe_backend,
        wants_16_bit=requested == "16-bit",
        sizes=(moe.hidden_dim, shard),
    )
    family = load.model_config.hf_text_config.model_type
    by_model = _read_by_model(compat.FP8_EXPERTS_READ_BY_MODELS, family, scheme.block is not None)
    by_vllm = by_model or _against_loader(load) or _unsupported_experts(load, layer, method, scheme)
    return _against_request(load, requested, format) or by_rule or by_vllm


def unknown_source(load: state.Load, source: Any, has_our_format: bool) -> Refusal:
    """It is a fallback if the weights are in a format of ours, as those of a class in a newer vLLM may be."""
    reason = f"{type(source).__name__} is not a source of MX, NVFP4 or FP8 weights that we read"
    return Refusal(reason, is_fallback=has_our_format and load.arch == "sm_90")


def accept(load: state.Load, layer: Any, name: str, refusal: Refusal) -> None:
    """Strict mode stops here, before any weight is loaded."""
    if refusal.is_fallback and load.options.strict:
        raise RuntimeError(f"strict mode: {name} would keep vLLM's kernel, since {refusal.with_remedy()}")
    layer.mx_refusal = refusal
    if load.load_format is None and refusal.is_fallback and refusal not in load.state.unwatched:
        load.state.unwatched.add(refusal)
        logger.warning("mx-fusion: layers keep vLLM's kernel, since %s", refusal.with_remedy())


@functools.cache
def _subclass(mixin: type, theirs: type) -> type:
    """It keeps their name, by which vLLM's weight loaders tell methods apart."""
    return type(theirs.__name__, (ExactLoads, mixin, theirs), {})


def choose(original: Callable[..., Any], quant_config: Any, layer: Any, prefix: str) -> Any:
    """vLLM's method or scheme still creates and loads the weights. Our mixin prepares them and multiplies."""
    method = original(quant_config, layer, prefix)
    is_experts = isinstance(layer, RoutedExperts)
    if not (is_experts or isinstance(layer, LinearBase | ParallelLMHead)) or not (load := state.current_load()):
        return method
    source = method if is_experts else compat.source_of(layer, method)
    if (format := compat.format_of(source)) is None:
        if is_experts and source is not None:
            accept(load, layer, prefix, unknown_source(load, source, compat.seems_ours(source)))
        return method
    scheme = _scheme(load, layer, prefix, source, format)
    if refusal := (_experts_refusal if is_experts else _dense_refusal)(load, layer, prefix, source, scheme):
        accept(load, layer, prefix, refusal)
        return method
    layer.mx_format, load.state.prepares_weights = format, True
    mixin = moe_method.Mixin if is_experts else linear.Fp8Mixin if format == "fp8" else linear.Mixin
    classes: tuple[Any, Any] = mixin, type(source)
    ours: Any = object.__new__(_subclass(*classes))
    vars(ours).update(vars(source), mx_format=format, mx_load=load, mx_scheme=scheme)
    if is_experts:
        ours.experts_cls = MxFusionExperts
    return compat.with_source(layer, method, source, ours)

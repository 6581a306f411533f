"""Everything that we use of vLLM's that is private, or that differs between its versions.

Names are ``module:attribute``, for ``find``. Nothing here imports vLLM until it is called.
"""

import dataclasses
import importlib.util
import inspect
import itertools
import pkgutil
from typing import Any

from torch import Tensor, nn

from fusion_passes.schemes import FP8_BLOCK, Refusal
from mx_kernels.models.names import JOINED

VERSIONS = ("0.35", "0.36")
"""The two newest releases, on which the tests run."""

_KERNELS, _MOE = "vllm.model_executor.kernels.linear", "vllm.model_executor.layers.fused_moe"
_KEYS = "vllm.model_executor.layers.quantization.utils.quant_utils"

REQUIRED = (
    "vllm.compilation.passes.inductor_pass:InductorPass",
    "vllm.compilation.passes.inductor_pass:get_pass_context",
    f"{_KERNELS}:Mxfp8LinearKernel",
    f"{_KERNELS}:MxFp4LinearKernel",
    f"{_KERNELS}:NvFp4LinearKernel",
)

LOAD_FORMATS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
    "tensorizer",
)
"""Those that deliver a checkpoint's own tensors. A model that vLLM has tensorized never reaches the usual loader."""
DRAFTS_WITH_NO_MODEL = ("ngram", "ngram_gpu", "suffix")
ON_DEVICE = "vllm.model_executor.model_loader.utils:device_loading_context"
REPLACE_PARAMETER = "vllm.model_executor.utils:replace_parameter"
OFFLOADED = "_vllm_is_uva_offloaded"
"""Marks a parameter that lies in host memory. vLLM moves it there again if processing takes the mark away."""

ATTENTION_CONTEXT = "vllm.model_executor.layers.attention.attention:get_attention_context"
LAYER_NAME = "vllm.utils.torch_utils:_resolve_layer_name"
WRITE_CACHE, ATTEND = "vllm.unified_kv_cache_update", "vllm.unified_attention_with_output"
QUANTIZE_FP8 = "_C.static_scaled_fp8_quant"
RMS_NORM, PARAMETER_DATA = "vllm_ir.rms_norm", "torch._C._autograd:_get_data_attr"
ROTATIONS = ("vllm_ir.rotary_embedding", "vllm_ir.rotary_embedding.maybe_inplace")

MANUAL_TABLE = "vllm.model_executor.layers.fusion.fused_act_quant"
INPUT_LAYOUTS = {
    "FlashInferCutedslMxfp8LinearKernel": "swizzle_128x4",
    "FlashInferCutlassMxfp8LinearKernel": "swizzle_128x4",
    "TorchMxFp8LinearKernel": "swizzle_128x4",
    "AiterFlyDSLMxfp8LinearKernel": "row_major",
    "AiterTritonMxfp8LinearKernel": "row_major",
    "RocmDotScaledMxfp8LinearKernel": "row_major",
}
"""How each kernel that takes an MXFP8 input reads its scales. vLLM has one key for both layouts."""

AITER_GEMM = "vllm::rocm_aiter_mxfp4_gemm_dynamic_quant"
AITER_SWITCHES = "vllm._aiter_ops:rocm_aiter_ops"

EXPERTS_LAYER = f"{_MOE}.routed_experts:RoutedExperts"
QUANT_CONFIG = f"{_MOE}.config:FusedMoEQuantConfig"
PADDING_TOKENS = f"{_MOE}.router.base_router:get_moe_padding_mask"
NO_EXCHANGE = f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular"

_DIRECT_MLPS = "DeepseekV2MLP", "DeepseekV4MLP", "MiniMaxM3MLP"
_PLAIN_MOE_BLOCKS = ("vllm.model_executor.models.qwen3_moe:Qwen3MoeSparseMoeBlock",)
"""Those that own their router too, and reach their runner only by calling it. Others read the runner's router, or enter
past its ``forward``, so taking the router out would misroute their tokens."""

_BY_KEY = "by its key"
SOURCES = {
    "CompressedTensorsW8A8Mxfp8": "mxfp8",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "INCMxfp8LinearScheme": "mxfp8",
    "INCMxfp8MoEMethod": "mxfp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "Mxfp8OnlineLinearMethod": "mxfp8",
    "Mxfp8OnlineMoEMethod": "mxfp8",
    "QuarkW8A8Mxfp8MoEMethod": "mxfp8",
    "CompressedTensorsW4A4Mxfp4": "mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "INCMxfp4LinearMethod": "mxfp4",
    "INCMxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "Mxfp4OnlineLinearMethod": "mxfp4",
    "Mxfp4OnlineMoEMethod": "mxfp4",
    "PackedMxfp4MoEMethod": "mxfp4",
    "QuarkOCP_MX_MoEMethod": "mxfp4",
    "CompressedTensorsW4A4Fp4": "nvfp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
    "CompressedTensorsW8A16Fp8": "fp8",
    "CompressedTensorsW8A8Fp8": "fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "FBGEMMFp8LinearMethod": "fp8",
    "Fp8LinearMethod": "fp8",
    "Fp8MoEMethod": "fp8",
    "Fp8PerBlockOnlineLinearMethod": "fp8",
    "Fp8PerBlockOnlineMoEMethod": "fp8",
    "Fp8PerTensorOnlineLinearMethod": "fp8",
    "Fp8PerTensorOnlineMoEMethod": "fp8",
    "Fp8PtpcOnlineLinearMethod": "fp8",
    "Fp8PtpcOnlineMoEMethod": "fp8",
    "ModelOptFp8MoEMethod": "fp8",
    "QuarkW8A8Fp8": "fp8",
    "QuarkW8A8Fp8MoEMethod": "fp8",
    "QuarkW8A8Fp8PerBlock": "fp8",
    "BF16Mxfp8LinearMethod": _BY_KEY,
    "ModelOptLinearMethod": _BY_KEY,
    "QuarkOCP_MX": _BY_KEY,
}
"""The methods and schemes that load row-major weights, with their format. A subclass may not, so names must match."""
_WEIGHT_KEYS = {"kMxfp8Static": "mxfp8", "kMxfp4Static": "mxfp4", "kNvfp4Static": "nvfp4"}
_FP8_BLOCKS = "kFp8Static128BlockSym"
_WEIGHT_KEYS |= dict.fromkeys(("kFp8StaticTensorSym", "kFp8StaticChannelSym", _FP8_BLOCKS), "fp8")
_WEIGHT_KEYS["kFp8StaticTokenSym"] = "fp8"  # 0.35's key for a scale in each row.
_HOLDERS = "quant_method", "scheme", "linear_method"
FP8_READ_BY_MODELS = {"wo_a": "DeepSeek V4 multiplies wo_a group by group, with a kernel of its own"}
"""Linear layers whose FP8 weights a model's own code multiplies, by their last name."""
FP8_EXPERTS_READ_BY_MODELS = {"zaya": "Zaya multiplies small batches by its experts with a kernel of its own"}
"""The same for experts with blocks, by the model's type."""
EXPERT_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts", "DbrxExperts")
"""The classes of layer that add nothing to the experts' arithmetic."""
DISPATCHERS = (
    "allgather_reducescatter",
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
)
"""The all-to-all backends that deliver 16-bit tokens in rows, with global ids."""
_EXPERT_SETTINGS = """
    layer_name params_dtype moe_config quant_config expert_map_manager ckpt_gate_proj_name ckpt_down_proj_name
    ckpt_up_proj_name is_fused_checkpoint_transposed renormalize use_grouped_topk num_expert_group topk_group
    custom_routing_function scoring_func routed_scaling_factor e_score_correction_bias hash_indices_table
    apply_router_weight_on_input

    num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation device
    routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded intermediate_size_per_partition
    intermediate_size_per_partition_unpadded moe_backend max_num_tokens max_capture_size has_bias is_lora_enabled
    has_hash_routing require_decomposed_backend shared_expert_prefix skip_final_all_reduce qat_activation_key
    swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta elastic_ep_max_dp_size

    tp_size pcp_size dp_size ep_size sp_size tp_rank pcp_rank dp_rank ep_rank use_ep all2all_backend enable_eplb
    mori_ep_v2
""".split()  # noqa: SIM905
"""The settings of a layer, its configuration and its parallelism that we honour, check, or can leave to vLLM."""


class MissingHook(RuntimeError):
    pass


def version() -> str:
    return pkgutil.resolve_name("vllm").__version__


def is_supported(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in VERSIONS


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MissingHook(
            f"mx-fusion needs {name}, which vLLM {version()} lacks ({error}). "
            f"Use vLLM {' or '.join(VERSIONS)}, or remove +act_mul_and_quant from custom_ops."
        ) from error


def has_model_share() -> bool:
    """0.35 lacks it."""
    return importlib.util.find_spec("vllm.preload") is not None


def exports_weights(config: Any) -> bool:
    return getattr(getattr(config, "model_share_config", None), "export", False)


def is_draft(config: Any, model_config: Any) -> bool:
    drafts = config.speculative_config
    return bool(drafts) and model_config is drafts.draft_model_config and model_config is not drafts.target_model_config


def compiles_in_pieces(config: Any) -> bool:
    return config.compilation_config.mode.name == "VLLM_COMPILE"


def is_traced(config: Any, model: nn.Module) -> bool:
    whole = config.compilation_config.mode.name == "STOCK_TORCH_COMPILE"
    return whole or not all(getattr(module, "do_not_compile", True) for module in model.modules())


def why_not_compiled(config: Any, model: nn.Module) -> Refusal | None:
    """Why our pass will not see a model's graph."""
    compilation = config.compilation_config
    if config.model_config.enforce_eager and not compiles_in_pieces(config):
        return Refusal("vLLM's compilation is off (--enforce-eager)", False, "drop that flag")
    if not compiles_in_pieces(config):
        return Refusal(f"vLLM's compilation is off (mode {compilation.mode.name})", False)
    if compilation.backend != "inductor":
        return Refusal(f"the compilation backend is {compilation.backend!r}, not Inductor", False, "drop that setting")
    return None if is_traced(config, model) else Refusal(f"vLLM does not compile {type(model).__name__}", False)


def _nested(method: Any) -> list[Any]:
    """A method, and those inside it: a rotation wraps a method, INC's method a scheme, and that a method."""
    inner = next(filter(None, (getattr(method, name, None) for name in _HOLDERS)), None)
    return [method, *(_nested(inner) if inner else ())]


def source_of(layer: nn.Module, method: Any = None) -> Any:
    """The scheme or method that creates a linear layer's weights. ``method`` is for a layer that has none yet."""
    last = _nested(method or getattr(layer, "quant_method", None))[-1]
    return last if is_online(last) or is_dequantized(last) else getattr(layer, "scheme", None) or last


def method_of_experts(layer: Any) -> Any:
    """The one that loads their weights. LoRA wraps it once the model has loaded, so a reload finds it inside."""
    return getattr(layer.quant_method, "old_quant_method", layer.quant_method)


def with_source(layer: nn.Module, method: Any, old: Any, new: Any) -> Any:
    """The layer's method, once ``new`` has taken the place of its source."""
    for holder, name in itertools.product((layer, *_nested(method)), _HOLDERS):
        if getattr(holder, name, None) is old:
            setattr(holder, name, new)
    return new if method is old else method


def format_of(source: Any) -> str | None:
    """The format of a method or scheme whose weights we read."""
    format = SOURCES.get(type(source).__name__)
    if format == _BY_KEY:
        key = source.spec.weight if hasattr(source, "spec") else source.weight_quant_key
        return next((format for name, format in _WEIGHT_KEYS.items() if key == find(f"{_KEYS}:{name}")), None)
    is_other = (
        format and "Quark" in type(source).__name__ and not getattr(source, "weight_dtype", format).endswith(format)
    )
    return None if is_other else format


def seems_ours(method: Any) -> bool:
    """Whether a method that is not in ``SOURCES`` derives from one that is, or is named after one of our formats."""
    names = [each.__name__ for each in type(method).__mro__]
    is_named = any(format in names[0].lower() for format in ("mxfp4", "mxfp8"))
    return names[0] not in SOURCES and (is_named or any(name in SOURCES for name in names))


def is_online(source: Any) -> bool:
    """Whether it quantizes weights as they load."""
    return getattr(source, "uses_meta_device", False)


def is_dequantized(method: Any) -> bool:
    """Whether the model has wrapped a layer's method in one that turns its weight to 16 bits as it loads."""
    return type(method).__name__ == "DequantLinearMethod"


def block_of(source: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale in the checkpoint of an FP8 method or scheme."""
    if hasattr(source, "spec"):
        return FP8_BLOCK if source.spec.weight == find(f"{_KEYS}:{_FP8_BLOCKS}") else None
    block = getattr(source, "weight_block_size", None)
    return (block[0], block[1]) if block else None


def loaded_block(method: Any) -> tuple[int, int]:
    """Those that share one in a rank's experts. They are fewer if its share cuts the checkpoint's blocks."""
    rows, columns = getattr(method, "scale_block_size", None) or method.weight_block_size
    return rows, columns


def hide_weights(source: Any) -> None:
    """Has vLLM read an FP8 layer's weight back through its GEMM, as for latent attention, and not from its tensors."""
    source.use_deep_gemm = True


def is_requantized(layer: nn.Module) -> bool:
    return getattr(source_of(layer), "requantization_source", None) is not None


def is_weight_only(source: Any) -> bool:
    """Whether vLLM has told a linear scheme or method, or one for NVFP4 experts, to leave activations in 16 bits."""
    if spec := getattr(source, "spec", None):
        return spec.activation is None
    if type(source).__name__ == "CompressedTensorsW8A16Fp8":
        return True
    if hasattr(source, "use_a16") or "MoE" in type(source).__name__:
        return getattr(source, "use_a16", False)
    told = getattr(getattr(source, "kernel", None), "config", source)
    return getattr(told, "activation_quant_key", True) is None


def kernel_attribute(source: Any) -> str:
    return next((name for name in ("ocp_mx_linear", "fp8_linear", "linear_kernel") if hasattr(source, name)), "kernel")


def kernel_of(layer: nn.Module) -> Any:
    """What runs a linear layer: a kernel, or a method that has none."""
    source = source_of(layer)
    return getattr(source, kernel_attribute(source), None) or source


def name_of(layer: Any) -> str:
    return getattr(layer, "layer_name", None) or layer.prefix


def checkpoint_name(layer: Any, part: int) -> str:
    """The usual name in a checkpoint of one of the projections that a linear layer joins."""
    parent, dot, last = layer.prefix.rpartition(".")
    parts = (getattr(layer.quant_config, "packed_modules_mapping", None) or {}).get(last) or JOINED.get(last, ())
    return parent + dot + (parts[part] if part < len(parts) else last)


def expert_checkpoint_name(layer: Any, expert: int, matrix: str, part: int) -> str:
    """The same for a part of ``w13`` or ``w2`` of one of this rank's experts."""
    names = [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name] if matrix == "w13" else [layer.ckpt_down_proj_name]
    number = expert if layer.expert_map is None else layer.expert_map.tolist().index(expert)
    return f"{layer.layer_name}.{number}.{names[part]}"


def projection_names(layer: Any) -> set[str]:
    """The last names in a checkpoint of a linear layer, of the projections that it joins, or of an expert's."""
    if hasattr(layer, "moe_config"):
        return {layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name}
    parts = (checkpoint_name(layer, part) for part in range(len(layer.logical_widths) + 1))
    return {name.rpartition(".")[2] for name in parts}


def missing_shards(layer: Any, parameter: str) -> list[int]:
    """The projections that a load has left out of a joined parameter, if it has delivered others."""
    given = getattr(layer, "loaded_shard_ids", {}).get(parameter, ())
    shards = enumerate(layer.shard_ids if given else ())
    return [part for part, each in shards if each not in given and layer._get_shard_size_mapping(each)]


def reads_16_bit_input(layer: nn.Module) -> bool:
    """Whether something, such as a rotation or LoRA, comes between a layer's input and its kernel."""
    return getattr(layer, "requires_unquantized_input", False) or hasattr(layer.quant_method, "quant_method")


def linear_backend(config: Any, format: str, weight_only: bool = False, has_blocks: bool = False) -> str:
    """The backend that the user pinned for a format, or "auto"."""
    keys = {
        "nvfp4": "nvfp4_w4a16" if weight_only else "nvfp4_w4a4",
        "fp8": "w8a16_fp8" if weight_only else "fp8_block_w8a8" if has_blocks else "fp8_w8a8",
    }
    kernels = config.kernel_config
    return (kernels.linear_backend_per_quant or {}).get(keys.get(format, format)) or kernels.linear_backend


def requested_activations(config: Any, layer: Any, name: str | None, kind: str) -> str | None:
    """What ``--quantization-config`` asks for: an MX format, "16-bit", or the name of another. ``kind`` is its key."""
    request = getattr(config.model_config, "quantization_config", None)
    spec = getattr(request, kind, None)
    if name and getattr(request, "targets", None):
        online = getattr(layer.quant_config, "online_quantization_config", None) or layer.quant_config
        target = online._resolve_targets_quant_method_metadata(name, type(layer))
        spec = target and target[3]
    if spec is None or spec.activation is None:
        return "16-bit" if "activation" in getattr(spec, "fields_set", ()) else None
    names = find("vllm.config.quantization:QUANT_KEY_NAMES")
    return next((name for name, key in names.items() if key == spec.activation), str(spec.activation))


def offloads(config: Any) -> bool:
    return config.offload_config.uva.cpu_offload_gb > 0 or config.offload_config.prefetch.offload_group_size > 0


def is_flash_attention(attention: Any) -> bool:
    return type(attention.impl).__name__ == "FlashAttentionImpl"


def why_not_plain_cache(attention: Any) -> Refusal | None:
    """Why its cache is not FlashAttention's ``[pages, heads, slots, key and value]``, in 16 bits or plain FP8."""
    if not is_flash_attention(attention):
        reason = f"attention runs on {type(attention.impl).__name__}"
        return Refusal(reason, False, "it needs --attention-backend FLASH_ATTN")
    if attention.attn_type != "decoder":
        return Refusal(f"the model has {attention.attn_type} attention", False)
    if not has_fp8_cache(attention):
        is_plain = attention.kv_cache_dtype in ("auto", str(attention.dtype).removeprefix("torch."))
        return None if is_plain else Refusal(f"the KV cache is {attention.kv_cache_dtype}", False)
    if any(each.numel() > 1 for each in (attention._q_scale, *cache_scales(attention))):
        return Refusal("the FP8 KV cache has a scale for each head", False)
    return None if attention.query_quant else Refusal("attention does not take FP8 queries with its FP8 cache", False)


def has_fp8_cache(attention: Any) -> bool:
    return attention.kv_cache_dtype in ("fp8", "fp8_e4m3")


def cache_scales(attention: Any) -> tuple[Tensor, Tensor]:
    """Those of its keys and its values. A module takes a microsecond to find each by attribute."""
    return attention._buffers["_k_scale"], attention._buffers["_v_scale"]


def runs_on_cublas(layer: Any) -> bool:
    """Whether it is a 16-bit linear layer for which neither vLLM, the model nor the user has chosen another GEMM."""
    method: Any = getattr(layer, "quant_method", None)
    if type(method) is not find("vllm.model_executor.layers.linear:UnquantizedLinearMethod"):
        return False
    is_default = method._gemm_impl is find("vllm.model_executor.layers.utils:cuda_unquantized_gemm")
    return is_default and getattr(layer, "weight", None) is not None and not getattr(layer, "use_skinny_gemm", False)


def set_unquantized_gemm(method: Any, multiply: Any) -> None:
    """``multiply`` takes the layer, its input, its weight and its bias."""
    method._gemm_impl = multiply


def is_reloaded_in_place(parameter: Tensor) -> bool:
    """Whether a direct reload will view this parameter's storage in the checkpoint's layout again."""
    return hasattr(parameter, "_ckpt")


def is_reloaded_by(model: Any, parameter: Any) -> bool:
    """Whether a direct reload of this model fills a parameter. A draft may hold parameters of its target's."""
    return is_reloaded_in_place(parameter) and parameter._ckpt[0] is model._ckpt_owner


def feeds_down_directly(mlp: nn.Module) -> bool:
    """Whether an MLP that does not consult the manual table hands its activation to ``down_proj`` and nothing else."""
    return type(mlp).__name__ in _DIRECT_MLPS and not getattr(mlp, "use_sequence_parallel", False)


def shared_experts(model: nn.Module) -> list[nn.Module]:
    """The modules that run inside the opaque operator of a layer of experts."""
    return [each for each in model.modules() if type(each).__module__ == f"{_MOE}.runner.shared_experts"]


def mark_input(layer: Any, key: Any) -> None:
    """Tells vLLM's producers in which form a layer takes its input. None means 16 bits."""
    layer._input_quant_key = key


def manual_table() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The producers by activation class and key, and their conditions."""
    return find(f"{MANUAL_TABLE}:_FUSED_ACT_QUANT"), find(f"{MANUAL_TABLE}:_FUSED_ACT_QUANT_SUPPORT")


def _changed(owner: Any, defaults: dict[str, Any]) -> list[str]:
    """None and False both mean that something is off."""
    values = {name: getattr(owner, name, defaults[name]) for name in defaults if name not in _EXPERT_SETTINGS}
    return [
        name for name, value in values.items() if isinstance(value, Tensor) or (value or 0) != (defaults[name] or 0)
    ]


def unknown_expert_settings(layer: Any) -> list[str]:
    """The settings that a layer of experts has changed from their defaults, and that we know nothing of."""
    arguments = inspect.signature(find(EXPERTS_LAYER).__init__).parameters
    found = _changed(layer, {name: each.default for name, each in arguments.items()})
    for config in (layer.moe_config, layer.moe_config.moe_parallel_config):
        found += _changed(config, {each.name: each.default for each in dataclasses.fields(config)})
    return found


def dispatcher(moe: Any) -> str | None:
    """The all-to-all backend through which a layer's ranks exchange tokens, if they do."""
    parallel = moe.moe_parallel_config
    is_used = parallel.use_all2all_kernels or getattr(parallel, "use_passthrough_all2all", False)
    return parallel.all2all_backend if is_used else None


def make_exchange(layer: Any, quant_config: Any) -> Any:
    """vLLM's steps before and after the experts, which send tokens between ranks."""
    make = find(f"{_MOE}.all2all_utils:maybe_make_prepare_finalize")
    return make(layer.moe_config, quant_config, layer._expert_routing_tables(), allow_new_interface=True)


def is_softmax_router(router: Any) -> bool:
    """Its subclasses choose in other ways."""
    return type(router) is find(f"{_MOE}.router.fused_topk_router:FusedTopKRouter") and router.scoring_func == "softmax"


def held_gate(block: nn.Module) -> Any:
    """The plain 16-bit router that a known block leaves to its runner, unless shared experts run beside it, or None."""
    if f"{type(block).__module__}:{type(block).__name__}" not in _PLAIN_MOE_BLOCKS:
        return None
    runner: Any = block.experts
    gate, linear = runner.gate, find("vllm.model_executor.layers.linear:ReplicatedLinear")
    if type(gate) not in (linear, find(f"{_MOE}.router.gate_linear:GateLinear")) or not runs_on_cublas(gate):
        return None
    others = runner._shared_experts, runner.shared_expert_gate, runner.routed_input_transform, gate.bias
    is_plain = getattr(gate, "out_dtype", None) in (None, gate.weight.dtype) and all(each is None for each in others)
    return gate if is_plain else None


def set_routing(router: Any, choose: Any) -> None:
    router._compute_routing = choose

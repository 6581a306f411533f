"""Everything that we use of vLLM's that is private, or that differs between its versions.

Names are ``module:attribute``, for ``hooks`` to find when they are first needed. Nothing here imports vLLM at once, so
a dense model does not depend on the names of the experts.
"""

import dataclasses
import inspect
from typing import Any

from torch import Tensor, nn

from fusion_passes.integrations.vllm import hooks

_LOADERS, _KERNELS = "vllm.model_executor.model_loader", "vllm.model_executor.kernels.linear"
_MOE = "vllm.model_executor.layers.fused_moe"

REQUIRED = (
    "vllm.compilation.passes.inductor_pass:InductorPass",
    "vllm.compilation.passes.inductor_pass:get_pass_context",
    f"{_KERNELS}:Mxfp8LinearKernel",
    f"{_KERNELS}:MxFp4LinearKernel",
    f"{_KERNELS}:NvFp4LinearKernel",
)
COMPILE_MODEL = "vllm.compilation.backends:VllmBackend.__call__"
COMPILE_PIECE = "vllm.compilation.backends:CompilerManager.compile"
WATCH_COMPILATION = "vllm.compilation.decorators:monitor_torch_compile"

LOAD_MODEL = f"{_LOADERS}.base_loader:BaseModelLoader.load_model"
CREATE_MODEL = f"{_LOADERS}.base_loader:initialize_model"
READ_CHECKPOINT = f"{_LOADERS}.default_loader:DefaultModelLoader.get_all_weights"
ON_DEVICE = f"{_LOADERS}.utils:device_loading_context"
SAVERS = {
    "a sharded state": f"{_LOADERS}.sharded_state_loader:ShardedStateLoader.save_model",
    "a tensorized model": f"{_LOADERS}.tensorizer_loader:TensorizerLoader.save_model",
}
PREPARED_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded", "ipc_cache")
"""Those that deliver weights as one of vLLM's kernels has left them, not as a checkpoint has them."""
REPLACE_PARAMETER = "vllm.model_executor.utils:replace_parameter"
OFFLOADED = "_vllm_is_uva_offloaded"
"""Marks a parameter that lies in host memory. vLLM moves it there again if processing takes the mark away."""

CAPTURE_GRAPHS = "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model"
ATTENTION_CONTEXT = "vllm.model_executor.layers.attention.attention:get_attention_context"
LAYER_NAME = "vllm.utils.torch_utils:_resolve_layer_name"
WRITE_CACHE, ATTEND = "vllm.unified_kv_cache_update", "vllm.unified_attention_with_output"
ROTATIONS = ("vllm_ir.rotary_embedding", "vllm_ir.rotary_embedding.maybe_inplace")
"""0.26 has no such operator in its graphs."""

CREATE_LINEAR = "vllm.model_executor.layers.linear:LinearBase.__init__"
NVFP4_SOURCES = (
    "CompressedTensorsW4A4Fp4",
    "ModelOptLinearMethod",
    "ModelOptNvFp4LinearMethod",
    "ModelOptNvFp4W4A16LinearMethod",
)
"""The schemes and methods whose NVFP4 linear layers we read. The last two are 0.26's."""
V41_PREFERS_BF16 = "vllm.models.deepseek_v41.nvidia.quantization:mxfp8_linear_as_bf16"
MANUAL_TABLE = "vllm.model_executor.layers.fusion.fused_act_quant"
"""A module that 0.26 lacks."""
QUANTIZED_ACTIVATION = "vllm.model_executor.layers.fusion.quant_activation:QuantizedActivation"

AITER_GEMMS = ("vllm::gemm_with_dynamic_quant", "vllm::rocm_aiter_mxfp4_gemm_dynamic_quant")
"""One operator's names in 0.26 and 0.35."""
AITER_SWITCHES = "vllm._aiter_ops:rocm_aiter_ops"

EXPERTS_LAYER = f"{_MOE}.routed_experts:RoutedExperts"
CHOOSE_METHOD = f"{EXPERTS_LAYER}._get_quant_method"
METHOD_BASE = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
MODULAR_KERNEL = f"{_MOE}.modular_kernel:"
QUANT_CONFIG = f"{_MOE}.config:FusedMoEQuantConfig"
ALREADY_SUMMED = f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP"
NO_EXCHANGE = f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular"

EXPERT_METHODS = {
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "INCMxfp8MoEMethod": "mxfp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "Mxfp8OnlineMoEMethod": "mxfp8",
    "QuarkW8A8Mxfp8MoEMethod": "mxfp8",
    "CompressedTensorsW4A4Mxfp4MoEMethod": "mxfp4",
    "CompressedTensorsW4A8Mxfp4MoEMethod": "mxfp4",
    "GptOssMxfp4MoEMethod": "mxfp4",
    "INCMxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "Mxfp4OnlineMoEMethod": "mxfp4",
    "QuarkOCP_MX_MoEMethod": "mxfp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
}
"""The methods that load row-major weights. A subclass may not, so names must match."""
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


def kernel_table(format: str) -> list[type]:
    """The linear kernels among which vLLM chooses, in order. Its public ``register_linear_kernel`` adds at the end."""
    table = hooks.find(f"{_KERNELS}:_POSSIBLE_{format.upper()}_KERNELS")
    return table.setdefault(hooks.find("vllm.platforms:current_platform")._enum, [])


def declares_16_bit(kernel_config: Any) -> bool:
    """0.26 does not tell a linear kernel what the checkpoint says of its activations."""
    return getattr(kernel_config, "activation_quant_key", True) is None


def is_weight_only(source: Any) -> bool:
    """Whether an NVFP4 scheme or method was told to leave activations in 16 bits."""
    spec = getattr(source, "spec", None)
    return spec.activation is None if spec else getattr(source, "use_a16", "W4A16" in type(source).__name__)


def source_of(layer: nn.Module) -> Any:
    """The scheme or method that creates a linear layer's weights."""
    holder = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
    while inner := getattr(holder, "quant_method", None) or getattr(holder, "scheme", None):  # a rotation's, or INC's
        holder = inner
    return holder


def kernel_of(layer: nn.Module) -> Any:
    """What runs a linear layer: a kernel, or a scheme that has none, such as 0.26's Quark."""
    source = source_of(layer)
    return getattr(source, "kernel", None) or getattr(source, "ocp_mx_linear", None) or source


def reads_16_bit_input(layer: nn.Module) -> bool:
    """Whether something, such as a rotation or LoRA, comes between a layer's input and its kernel."""
    return getattr(layer, "requires_unquantized_input", False) or hasattr(layer.quant_method, "quant_method")


def linear_backend(config: Any, format: str, weight_only: bool = False) -> str:
    """The backend that the user pinned for a format, or "auto"."""
    kernels, key = config.kernel_config, f"nvfp4_w4a{16 if weight_only else 4}" if format == "nvfp4" else format
    return (getattr(kernels, "linear_backend_per_quant", None) or {}).get(key) or kernels.linear_backend


def requested_activations(config: Any, layer: Any, name: str | None, kind: str) -> str | None:
    """What ``--quantization-config`` asks for: an MX format, "16-bit", or the name of another. ``kind`` is its key.

    0.26 cannot tell a request for 16 bits from none.
    """
    request = getattr(config.model_config, "quantization_config", None)
    spec = getattr(request, kind, None)
    if name and getattr(request, "targets", None):
        online = getattr(layer.quant_config, "online_quantization_config", None) or layer.quant_config
        target = online._resolve_targets_quant_method_metadata(name, type(layer))
        spec = target and target[3]
    if spec is None or spec.activation is None:
        return "16-bit" if "activation" in getattr(spec, "fields_set", ()) else None
    names = hooks.find("vllm.config.quantization:QUANT_KEY_NAMES")
    return next((name for name, key in names.items() if key == spec.activation), str(spec.activation))


def offloads(config: Any) -> bool:
    return config.offload_config.uva.cpu_offload_gb > 0 or config.offload_config.prefetch.offload_group_size > 0


def is_flash_attention(attention: Any) -> bool:
    return type(attention.impl).__name__ == "FlashAttentionImpl"


def has_plain_cache(attention: Any) -> bool:
    """Whether its cache is FlashAttention's ``[pages, heads, slots, key and value]``, in the model's own dtype."""
    is_stored_as_is = attention.kv_cache_dtype in ("auto", str(attention.dtype).removeprefix("torch."))
    return is_flash_attention(attention) and attention.attn_type == "decoder" and is_stored_as_is


def cached_sequences(attention: Any) -> tuple[Tensor, int]:
    """The tensor from which FlashAttention reads this step's lengths, and the bytes of a token's key and value."""
    metadata, _, cache, _ = hooks.find(ATTENTION_CONTEXT)(attention.layer_name)
    return metadata.seq_lens, 2 * attention.num_kv_heads * attention.head_size * cache.element_size()


def is_reloaded_in_place(parameter: nn.Parameter) -> bool:
    """Whether 0.35's direct reload will view this parameter's storage in the checkpoint's layout again."""
    return hasattr(parameter, "_ckpt")


def make_plain(parameter: nn.Parameter) -> None:
    """0.26's parameter classes run Python on every use of a tensor, and are needed only until it is loaded."""
    if type(parameter).__torch_function__ is not nn.Parameter.__torch_function__:
        parameter.__class__ = nn.Parameter


def feeds_down_directly(mlp: nn.Module) -> bool:
    """Whether an MLP that does not consult the manual table hands its activation to ``down_proj`` and nothing else."""
    return type(mlp).__name__ in ("DeepseekV4MLP", "MiniMaxM3MLP") and not getattr(mlp, "use_sequence_parallel", False)


def shared_experts(model: nn.Module) -> list[nn.Module]:
    """The modules that run inside the opaque operator of a layer of experts."""
    return [each for each in model.modules() if type(each).__module__ == f"{_MOE}.runner.shared_experts"]


def mark_input(layer: Any, key: Any) -> None:
    """Tells the manual table in which form a layer takes its input."""
    layer._input_quant_key = key


def manual_table() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The producers by activation class and key, and their conditions."""
    return hooks.find(f"{MANUAL_TABLE}:_FUSED_ACT_QUANT"), hooks.find(f"{MANUAL_TABLE}:_FUSED_ACT_QUANT_SUPPORT")


def _changed(owner: Any, defaults: dict[str, Any]) -> list[str]:
    """None and False both mean that something is off."""
    values = {name: getattr(owner, name, defaults[name]) for name in defaults if name not in _EXPERT_SETTINGS}
    return [
        name for name, value in values.items() if isinstance(value, Tensor) or (value or 0) != (defaults[name] or 0)
    ]


def unknown_expert_settings(layer: Any) -> list[str]:
    """The settings that a layer of experts has changed from their defaults, and that we know nothing of."""
    arguments = inspect.signature(hooks.find(EXPERTS_LAYER).__init__).parameters
    found = _changed(layer, {name: each.default for name, each in arguments.items()})
    for config in (layer.moe_config, layer.moe_config.moe_parallel_config):
        found += _changed(config, {each.name: each.default for each in dataclasses.fields(config)})
    return found


def dispatcher(moe: Any) -> str | None:
    """The all-to-all backend through which a layer's ranks exchange tokens, if they do."""
    parallel = moe.moe_parallel_config
    is_used = parallel.use_all2all_kernels or getattr(parallel, "use_passthrough_all2all", False)
    return parallel.all2all_backend if is_used else None


def token_format() -> Any:
    """Tokens in rows. 0.35 has a second name for that, where rows with no expert may hold anything."""
    formats = hooks.find(MODULAR_KERNEL).FusedMoEActivationFormat
    return getattr(formats, "PaddedStandard", formats.Standard)


def make_exchange(layer: Any, quant_config: Any) -> Any:
    """vLLM's steps before and after the experts, which send tokens between ranks."""
    make = hooks.find(f"{_MOE}.all2all_utils:maybe_make_prepare_finalize")
    return make(layer.moe_config, quant_config, layer._expert_routing_tables(), allow_new_interface=True)

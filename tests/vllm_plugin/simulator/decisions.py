"""Builds a config's model with no weights, and gives what the plugin has decided for each of its layers."""

import contextlib
import importlib
import os
import re
from unittest import mock

import torch
from vllm.distributed import get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from mx_kernels.spec import experts as reference
from tests.vllm_plugin.cases import TOGGLE
from tests.vllm_plugin.simulator import blocks, engine, kernels, moe, rotation


def not_compiled():
    from vllm.config.vllm import DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES

    return sorted(DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES)


@contextlib.contextmanager
def _with_no_gpu(folder):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock))
        sparse = {"is_sparse": True, "supports_dense_mha_prefill": False, "dcp_world_size": 1, "pcp_world_size": 1}
        stack.enter_context(mock.patch.multiple(kernels.CausalAttention, create=True, **sparse))
        if "DeepseekV41" in (folder / "config.json").read_text():
            model = importlib.import_module("vllm.models.deepseek_v41.nvidia.model")
            stack.enter_context(mock.patch.multiple(model, **dict.fromkeys(blocks.V41_KERNELS, lambda *_: False)))
            engram = importlib.import_module("vllm.models.deepseek_v41.common.engram")
            stack.enter_context(mock.patch.object(engram.Engram, "_create_embedding"))
            stack.enter_context(mock.patch.object(model, "NgramHashState"))
        yield


def _shape(layer):
    if isinstance(layer, ParallelLMHead):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    return sum(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)


def decide(folder, arguments, environment):
    """Our dense layers and our experts, each by name with its format and sizes.

    Then whether the model is compiled, whether it has 16-bit projections for our GEMM, and whether one of its MLPs
    feeds a ``down_proj`` of ours directly.
    """
    from fusion_passes.integrations.vllm import compat, state
    from fusion_passes.integrations.vllm.layers import linear, moe_kernel, moe_method
    from fusion_passes.integrations.vllm.passes import projections

    _ROPE_DICT.clear()
    load_general_plugins()
    with mock.patch.dict(os.environ, environment), _with_no_gpu(folder):
        config = EngineArgs(
            model=str(folder),
            skip_tokenizer_init=True,
            language_model_only=True,
            max_model_len=256,
            max_num_seqs=8,
            tensor_parallel_size=get_tp_group().world_size,
            compilation_config={"custom_ops": [TOGGLE]},
            **arguments,
        ).create_engine_config()
        load = state.Load(config, config.model_config, "auto")
        with state.loading(load), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            model = initialize_model(config)
    dense = {
        name: (compat.source_of(each).mx_scheme.format, *_shape(each))
        for name, each in model.named_modules()
        if isinstance(each, LinearBase | ParallelLMHead) and isinstance(compat.kernel_of(each), linear.Kernel)
        if not getattr(each, "is_bmm", False)  # vLLM gives a batched layer a kernel of its own once it has loaded.
    }
    experts = {
        each.layer_name: (
            each.quant_method.mx_scheme.format,
            each.moe_config.num_local_experts,
            each.moe_config.hidden_dim,
            each.moe_config.intermediate_size_per_partition,
            each.moe_config.experts_per_token,
            moe_kernel.gate_of(each),
        )
        for each in moe_method.layers(model)
        if hasattr(each, "mx_format")
    }
    mlps = [model.get_submodule(name.rpartition(".")[0]) for name in dense if name.endswith(".down_proj")]
    is_compiled = compat.why_not_compiled(config, model) is None
    return dense, experts, is_compiled, bool(projections.layers(model)), any(map(compat.feeds_down_directly, mlps))


def fused(case, folder):
    """Compiles and runs a case, and names the fusions that took place."""
    with (
        mock.patch.object(reference, "choose", wraps=reference.choose) as choose,
        moe.watching(),
        rotation.standing_in([]),
        engine.loaded(case, folder) as (model, config, result),
    ):
        engine.forward(model, config, engine.LARGEST)
    counts = re.findall(r"fused (\d+) activation and (\d+) norm", "\n".join(result.lines("INFO")))
    found = {name for pair in counts for name, count in zip(("act", "norm"), pair, strict=True) if int(count)}
    operators = " ".join(name for graph in result.graphs for name in graph)
    found |= {"router"} if "norm_and_route" in operators else set()
    found |= {"topk"} if choose.called else set()
    is_offered = any(hasattr(each, "mx_rotary") for each in model.modules())
    return found | ({"rotary"} if is_offered and "off: the rotary" not in str(result.log) else set())


def rotary_heads():
    from fusion_passes.integrations.vllm.passes import rope

    return tuple(rope.HEAD_SIZES)

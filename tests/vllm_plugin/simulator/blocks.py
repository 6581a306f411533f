"""Loads a family's real model with its attention left out, and runs the expert blocks on given tokens and routes."""

import contextlib
import importlib
import inspect
import itertools
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.v1.worker import workspace

from tests import vendors
from tests.vllm_plugin import moe_cases
from tests.vllm_plugin.results import Routed
from tests.vllm_plugin.simulator import engine, moe


class NoAttention(torch.nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()


V41_KERNELS = (
    "is_hopper",
    "supports_ampere_mhc_overlap",
    "supports_mhc_all_reduce",
    "supports_mhc_overlap",
    "use_ampere_mhc",
)
_V4 = {"_select_dsv4_attn_cls": lambda config: NoAttention}
STAND_INS = {
    "DeepSeekV4": ("deepseek_v4", _V4),
    "DeepSeekV41": ("deepseek_v41", _V4 | dict.fromkeys(V41_KERNELS, lambda *config: False)),
    "KimiK3": ("kimi_k3", {"MultiHeadLatentAttention": NoAttention}),
    "MiniMaxM3": ("minimax_m3", {"MiniMaxM3Attention": NoAttention}),
}
"""Each family's package, with what in its model needs a GPU."""


def inputs(case, tokens=33):
    """Tokens, router weights that are far from 1 and do not add up to it, and ids."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, case.width, generator=generator).bfloat16()
    ids = torch.rand(tokens, moe_cases.EXPERTS, generator=generator).topk(moe_cases.TOP_K).indices
    return x, 0.1 + 0.3 * torch.rand(ids.shape, generator=generator), ids.int()


@contextlib.contextmanager
def loaded(case, folder):
    """Gives the layers of experts, and then what ``engine.loaded`` does."""
    from fusion_passes.integrations.vllm.layers import loaded as checks

    package, stand_ins = STAND_INS[type(case).__name__]
    with (
        mock.patch.multiple(importlib.import_module(f"vllm.models.{package}.nvidia.model"), **stand_ins),
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock),
        mock.patch.object(checks, "_plain_parameters", lambda *_: ()),  # The checkpoint has only the blocks.
        moe.watching() as (layers, _, described),
        engine.loaded(case, folder) as (model, config, result),
    ):
        moe.describe(result, layers, described)
        yield layers, model, config, result


def run(case, folder):
    """The result's ``routed`` calls are whole blocks if the family has a shared expert, and else the experts."""
    x, shares, ids = inputs(case)
    with (
        mock.patch.object(FusedMoERouter, "select_experts", lambda *_, **__: (shares, ids)),
        mock.patch.object(GateLinear, "forward", lambda gate, x: (x, None)),
        loaded(case, folder) as (layers, model, config, result),
    ):
        vendors.calls.clear()
        for index, layer in enumerate(layers):
            block = model.get_submodule(layer.layer_name.removesuffix(".experts"))
            given = [x, ids[:, 0]] if "input_ids" in inspect.signature(block.forward).parameters else [x]
            with set_forward_context(None, config, num_tokens=len(x)), torch.inference_mode():
                output = block(*given) if case.shared_parts else layer.forward_modular(x, shares, ids)
            result.routed.append(Routed(index, x, ids, shares, output))
    result.calls[len(x)] = list(vendors.calls)
    return result


def bare_layer(case, folder, matrices, x, shares, ids, arguments):
    """vLLM's layer of experts with these arguments, under the case's quantization, given each part's ``matrices``.

    Returns its result, and that of vLLM's modular kernel, which a layer on one rank passes by.
    """
    from fusion_passes.integrations.vllm import state

    count, hidden, intermediate = matrices["w2"].values.shape
    with moe.watching(), engine.loaded(case, folder) as (_, config, _), set_current_vllm_config(config):
        sizes = count, ids.shape[1], hidden, intermediate
        with state.loading(state.Load(config, config.model_config, "auto")):
            given = {"params_dtype": x.dtype, "quant_config": config.quant_config, "prefix": "x.experts"}
            runner = fused_moe.FusedMoEFactory(*sizes, **given, **arguments)
        layer, method = runner.routed_experts, runner.routed_experts.quant_method
        for (part, matrix), expert in itertools.product(matrices.items(), range(count)):
            for end, tensor in (("weight", matrix.payload), ("weight_scale", matrix.scales)):
                name = f"{'w2' if part == 'w2' else 'w13'}_{end}"
                layer.weight_loader(getattr(layer, name), tensor[expert], name, part, expert)
        method.process_weights_after_loading(layer)
        workspace.init_workspace_manager(x.device)
        with set_forward_context(None, config), mock.patch.object(method, "mx_exchanges", True):
            modular = layer.forward_modular(x, shares, ids)
        workspace.reset_workspace_manager()
        return layer.forward_modular(x, shares, ids), modular

"""Loads a large family's whole model, with its real attention. That has no CPU kernels, so only projections are run."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

from fusion_passes.compare.random_weights import use_random_weights
from tests.gpu.family_configs import projection_input, projection_outputs
from tests.vllm_plugin.simulator import engine, moe

SPARSE = "vllm.v1.attention.backends.mla.flashmla_sparse.FlashMLASparseBackend"


class Loaded(NamedTuple):
    result: object
    stored: dict
    """The payload and the scales of each FP8 linear layer, as they were loaded."""
    ours: set
    outputs: dict
    """Those that the test on a GPU compares."""
    shared: dict
    """Those of the shared experts, with whether the activation was fused."""
    derived: dict
    """The 16-bit weights that attention has made of FP8 ones."""


@contextlib.contextmanager
def _standing_in(stored):
    answers = {"get_attn_backend_cls": lambda *_, **__: SPARSE, "current_device": lambda _: "cpu"}
    with (
        mock.patch.object(DummyModelLoader, "load_weights", DummyModelLoader.load_weights),
        mock.patch.object(Fp8LinearMethod, "process_weights_after_loading"),  # That of layers which stay vLLM's.
        mock.patch.multiple(torch.cuda, Stream=mock.Mock, Event=mock.Mock),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
        mock.patch.multiple(type(current_platform), create=True, **answers),
        contextlib.ExitStack() as stack,
    ):
        workspace.init_workspace_manager(torch.device("cpu"))
        stack.callback(workspace.reset_workspace_manager)
        use_random_weights()
        draw = DummyModelLoader.load_weights

        def draw_and_keep(loader, model, config):
            draw(loader, model, config)
            for name, layer in model.named_modules():
                if isinstance(layer, LinearBase) and hasattr(layer, "weight_scale_inv"):
                    stored[name] = layer.weight.data.float(), layer.weight_scale_inv.data.float().clone()

        DummyModelLoader.load_weights = draw_and_keep
        yield


def load(case, folder):
    stored = {}
    with _standing_in(stored), moe.watching(), engine.loaded(case, folder) as (model, _, result):
        layers, shared, derived = dict(model.named_modules()), {}, {}
        for name, layer in layers.items():
            if name.endswith(".shared_experts") and hasattr(layer, "down_proj"):
                with torch.inference_mode():
                    x = projection_input(2, layer.gate_up_proj.input_size)
                    shared[name] = layer(x), not torch.is_tensor(layer.act_fn(layer.gate_up_proj(x)[0]))
            if hasattr(layer, "W_UK_T"):
                derived[f"{name}.kv_b_proj"] = torch.cat([layer.W_UK_T, layer.W_UV.mT], 1).flatten(0, 1).detach()
            if hasattr(layer, "wk_weights_proj"):
                derived[f"{name}.wk"] = layer.wk_weights_proj.weight[: layer.head_dim].detach()
        ours = {name for name in stored if hasattr(layers[name], "mx_layout")}
        return Loaded(result, stored, ours, projection_outputs(model, 2), shared, derived)

"""Runs a mixture with adapters that vLLM reads from their folders, several in one batch."""

from unittest import mock

import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.ops.triton_ops import utils
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.v1.worker import workspace

from tests.vllm_plugin.simulator import engine, moe, reloads


def run(case, folder, adapters, owners, reloaded):
    """``owners`` has each token's adapter, counted from 1, or 0."""
    create, managers = LRUCacheWorkerLoRAManager.create_lora_manager, []

    def keep(manager, *args, **kwargs):
        managers.append(manager)
        return create(manager, *args, **kwargs)

    with (
        mock.patch.object(LRUCacheWorkerLoRAManager, "create_lora_manager", keep),
        mock.patch.object(torch.accelerator, "current_device_index", lambda: 0),
        mock.patch.object(utils, "get_max_shared_memory_bytes", lambda device: 227 << 10, create=True),  # 0.35 has none
        moe.watching() as (layers, routed, described),
        engine.loaded(case, folder) as (model, config, result),
    ):
        if reloaded:
            reloads._reload(model, config, case.checkpoint()[1], False)
        requests = {LoRARequest(each.name, number, str(each)) for number, each in enumerate(adapters, 1)}
        workspace.init_workspace_manager(torch.device("cpu"))
        managers[0].set_active_adapters(requests, LoRAMapping(owners, owners[-1:]))
        result.outputs[len(owners)], _ = engine.forward(model, config, len(owners))
        workspace.reset_workspace_manager()
    moe.describe(result, layers, described)
    result.routed = routed
    return result

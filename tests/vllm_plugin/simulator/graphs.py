"""Asks vLLM's own manager of CUDA graphs how it would run each step of a loaded case."""

from unittest import mock

import torch
from vllm.config import replace
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

from tests.vllm_plugin.simulator import engine


def replayed(case, folder, prompts):
    """Each prompt's graph or None, the largest graph that attention knows of, and the report."""
    with (
        engine.loaded(case, folder) as (_, config, result),
        mock.patch.object(type(current_platform), "get_global_graph_pool"),
    ):
        compilation = config.compilation_config
        manager = ModelCudaGraphManager(config, torch.device("cpu"), compilation.cudagraph_mode, {1: 8})
        manager._graphs_captured = True
        steps = [manager.dispatch(1, each, None, 0) for each in prompts]
        known = replace(config).compilation_config.max_cudagraph_capture_size
        return [step.num_tokens if step.cg_mode else None for step in steps], known, result.lines("INFO")

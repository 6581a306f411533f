"""Imports vLLM on a simulated sm_90, and nothing of the plugin, in the process from which such machines are forked."""

import gc
import importlib

from tests.vllm_plugin.simulator import boot

boot.simulate("sm_90")
for name in (
    "torch._inductor.compile_fx",
    "vllm.compilation.passes.pass_manager",
    "vllm.engine.arg_utils",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.qwen3",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.v1.worker.lora_model_runner_mixin",
):
    importlib.import_module(name)
gc.freeze()

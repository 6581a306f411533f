"""Loads a folder with stock vLLM, short of the repacking that needs a GPU."""

import os
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import base_loader, get_model


@mock.patch.dict(os.environ, VLLM_DISABLE_SHARED_EXPERTS_STREAM="1")
def mx_bytes(folder):
    """The parameters that hold payloads or scales, as arrays."""
    arguments = EngineArgs(model=str(folder), skip_tokenizer_init=True, max_model_len=64, enforce_eager=True)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), mock.patch.object(base_loader, "process_weights_after_loading"):
        try:
            parameters = dict(get_model(vllm_config=config).named_parameters())
        finally:
            torch.set_default_dtype(torch.float32)
    return {name: each.data.view(torch.uint8).numpy() for name, each in parameters.items() if each.itemsize == 1}

"""What is special about some of transformers' families."""

from typing import Any

from torch import Tensor, nn

_RESCALED = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}
_PLAIN_IN_VLLM = {"modality_router", "indexer", "compressor"}
"""Gemma 3n's layer whose ``weight`` vLLM reads, and the modules by which sparse attention picks its tokens."""


def _holder(model: nn.Module, name: str) -> tuple[Any, str]:
    parent, _, child = name.rpartition(".")
    return model.get_submodule(parent), child


def is_rewritten(model: nn.Module, name: str) -> bool:
    """Whether the model's forward pass writes to a layer's weight. RWKV's scales some down, for float16's sake."""
    holder, child = _holder(model, name)
    return _RESCALED.get(type(holder).__name__) == child and holder.config.rescale_every > 0


def as_loaded(model: Any, name: str, tensor: Tensor) -> Tensor:
    """Undoes that for one of the model's tensors, since the next reader will do it again."""
    layer, _, kind = name.rpartition(".")
    if kind == "weight" and getattr(model.base_model, "layers_are_rescaled", False) and is_rewritten(model, layer):
        return tensor * 2 ** (_holder(model, layer)[0].layer_id // model.config.rescale_every)
    return tensor


def is_plain_in_vllm(name: str) -> bool:
    return not _PLAIN_IN_VLLM.isdisjoint(name.split("."))


def has_unrolled_experts(module: nn.Module) -> bool:
    """Whether transformers wants this ``[E, K, N]`` stack as linear layers, in any compressed-tensors checkpoint."""
    return type(module).__name__ == "Llama4TextExperts"

"""The calibrated scales of an FP8 KV cache. No layer of ours uses them, but a copy of their checkpoint needs them."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mx_kernels.models.names import Names

logger = logging.getLogger("mx_kernels")

_SPELLINGS = (
    re.compile(r"(.*)\.([qkv])_proj\.output_scale"),
    re.compile(r"(.*)\.([kv])_cache\.scale"),
    re.compile(r"(.*?)(?:\.\w+_proj)?\.([qkv]|kv)_scale"),
)
"""Each gives an attention module, and what the scale is for."""


def is_scale(names: Names, key: str) -> bool:
    """Whether a key is one of them, as compressed-tensors spells it."""
    return key.endswith((".q_scale", ".k_scale", ".v_scale")) and not names.parameter(key)


def take(names: Names, tensors: dict[str, Tensor], is_fp8: bool) -> dict[str, Tensor]:
    """Removes them from ``tensors``, and returns them in that spelling. Those of any other cache are left out."""
    found: dict[str, Tensor] = {}
    for key in list(tensors):
        match = next(filter(None, (each.fullmatch(key) for each in _SPELLINGS)), None)
        if match and not names.parameter(key):
            scale = tensors.pop(key)
            found |= {f"{match[1]}.{part}_scale": scale.clone().reshape(scale.shape or 1) for part in match[2]}
    if found and not is_fp8:
        logger.warning("%s and any like it are not kept, since they are not for a static FP8 KV cache", min(found))
    return found if is_fp8 else {}


def defaults(names: Names, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """A scale of 1 for each layer that lacks one, as vLLM assumes. transformers would use whatever its memory held."""
    given = [key for key in shapes if key.endswith(".k_scale") and is_scale(names, key)]
    found: dict[str, Tensor] = {}
    layers = {key.removesuffix(".k_scale") for key in given}
    own = {names.parameter(f"{layer}.o_proj.weight"): layer for layer in layers}
    kinds = {type(names.model.get_submodule(name.rsplit(".", 2)[0])) for name in own if name}
    for key in shapes if kinds else ():
        name = names.parameter(key) if key.endswith(".o_proj.weight") else None
        if name and type(names.model.get_submodule(name.rsplit(".", 2)[0])) in kinds:
            layer = own.get(name) or key.rsplit(".", 2)[0]
            found |= {f"{layer}.{part}_scale": torch.ones(shapes[given[0]]) for part in "kv"}
    return {key: each for key, each in found.items() if key not in shapes}


def scheme(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """compressed-tensors' ``kv_cache_scheme`` for scales of these shapes."""
    strategy = "tensor" if set(shapes.values()) <= {(), (1,)} else "attn_head"
    return {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": strategy}

"""Reads and checks the block scales and global scales of NVFP4 linear layers and experts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_passes.integrations.vllm import compat
from mx_kernels.spec import checks, nvfp4
from mx_kernels.spec.formats import NVFP4

MULTIPLIER, DIVISOR = "weight_scale_2", "weight_global_scale"
"""The global scale of ModelOpt, and that of compressed-tensors."""
_ROLES = {
    "weight": "payload",
    "weight_packed": "payload",
    "weight_scale": "scales",
    MULTIPLIER: "global",
    DIVISOR: "global",
}


def _rows_of(layer: Any, parts: Tensor, blocks: Tensor) -> Tensor:
    """From a value for each global scale, one for each row of the block scales."""
    if blocks.dim() == 2:
        return parts.repeat_interleave(torch.tensor(layer.logical_widths, device=parts.device))
    parts = parts.reshape(len(blocks), -1)
    return parts.repeat_interleave(blocks.shape[1] // parts.shape[1], 1)


def read(layer: Any, matrix: str, is_dummy: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A payload, its block scales, and global scales that multiply. ``matrix`` begins the names of the parameters."""
    kind = MULTIPLIER if hasattr(layer, matrix + MULTIPLIER) else DIVISOR
    payload, blocks, overall = (getattr(layer, matrix + each).data for each in ("weight", "weight_scale", kind))
    if is_dummy:  # vLLM fills these with both signs.
        blocks = (blocks.view(torch.uint8) & 0x7F).clamp(max=0x7E).view(nvfp4.SCALE_DTYPE)
        overall = overall.abs().nan_to_num(1).clamp(*nvfp4.GLOBAL_RANGE)
    # A quantizer derives the global scale from the largest value, which in a dead expert is zero.
    if (is_zero := overall == (0 if kind == MULTIPLIER else torch.inf)).any():
        cleared = blocks.view(torch.uint8).masked_fill(_rows_of(layer, is_zero, blocks)[..., None], 0)
        blocks, overall = cleared.view(blocks.dtype), overall.masked_fill(is_zero, 1)
    name = f"{compat.name_of(layer)}.{matrix}"
    if half := blocks.shape[-1] % 2:  # A linear layer's shard may end in half of the 32 columns that our kernels take.
        payload = F.pad(payload, (0, half * NVFP4.block // NVFP4.per_byte))
        blocks = F.pad(blocks.view(torch.uint8), (0, half)).view(blocks.dtype)
    nvfp4.check(payload, blocks, (f"{name}weight", f"{name}weight_scale"))
    overall = nvfp4.check_global(name + kind, overall)
    return payload, blocks, overall if kind == MULTIPLIER else overall.reciprocal()


def checked(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors. vLLM would cast block scales of another dtype, and cut those of another shape."""
    matrices: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors:
        stem, _, last = name.rpartition(".")
        if role := _ROLES.get(last):
            (seen := matrices[stem])[role] = name, tensor.dtype, torch.empty(tensor.shape, device="meta")
            if seen.keys() >= {"payload", "scales"} and seen["payload"][1] == NVFP4.dtype:
                (scales_name, dtype, blocks), (*rows, width) = seen["scales"], seen["payload"][2].shape
                if dtype == nvfp4.SCALE_DTYPE:
                    checks.shape(scales_name, blocks, (*rows, width * NVFP4.per_byte // NVFP4.block))
                elif "global" in seen:
                    raise TypeError(f"{scales_name} has dtype {dtype}; NVFP4's block scales are {nvfp4.SCALE_DTYPE}")
        yield name, tensor

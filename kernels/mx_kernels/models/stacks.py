"""Experts are stored one by one, or stacked in one tensor. This turns each form into the other."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mx_kernels.models import families, selection
from mx_kernels.models.fp8 import Fp8
from mx_kernels.models.names import HALVES, ONE_EXPERT, PARTS, Names
from mx_kernels.ops.functional import Stored, dequantize_stored

_JOINED = re.compile(rf"(.*\.experts)\.(?:(\d+)\.)?({'|'.join((*HALVES, *PARTS))})\.(weight\w*|input_\w*scale)")


def unrolled(key: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """An unquantized ``[E, K, N]`` stack as linear layers."""
    prefix, _, whole = key.rpartition(".")
    parts = HALVES.get(whole, [whole])
    for expert, matrix in enumerate(stack.mT):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{prefix}.{expert}.{part}.weight", rows


def dequantized(stack: Stored, dtype: torch.dtype) -> Tensor:
    """The values of ``[E, N, K]``. Each of NVFP4's ``[E, P]`` global scales covers N / P rows."""
    overall = (each.repeat_interleave(stack[0].shape[1] // each.shape[1], 1) for each in stack[2:])
    return dequantize_stored((*stack[:2], *overall), dtype)


def _halves(key: str, tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    """One number stands for both."""
    if count == 1 or tensor.numel() == 1:
        return (tensor,) * count
    if len(tensor) % 2:
        raise ValueError(f"{key} has {len(tensor)} rows for an expert; expected the gate's, and as many for the up")
    return tensor.chunk(2)


def _cut(names: Names, key: str) -> tuple[str, str | None, tuple[str, ...], str] | None:
    """For a key that holds several experts or matrices: its layer, its expert, its matrices, and its last part."""
    if found := _JOINED.fullmatch(key):
        prefix, expert, whole, kind = found.groups()
        parts = HALVES.get(whole, (whole,))
        if (expert is None or len(parts) > 1) and not names.matrix(f"{key.rpartition('.')[0]}.weight", ()):
            return prefix, expert, parts, kind
    return None


def _pieces(names: Names, key: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
    if not (found := _cut(names, key)):
        return [(key, tensor)]
    prefix, expert, parts, kind = found
    if expert is None and tensor.dim() == 0:
        raise ValueError(f"{key} is one number; expected one for each expert")
    return [
        (f"{prefix}.{number}.{part}.{kind}", half)
        for number, each in (enumerate(tensor) if expert is None else [(expert, tensor)])
        for part, half in zip(parts, _halves(key, each, len(parts)), strict=True)
    ]


def fp8_one_by_one(names: Names, key: str, held: Fp8) -> Iterator[tuple[str, Fp8]]:
    """``one_by_one`` for a payload and its scales."""
    if (found := _cut(names, key)) and len(found[2]) > 1:
        held = held.paired(key)
    for (name, payload), (_, scales) in zip(*(_pieces(names, key, each) for each in held), strict=True):
        yield name, replace(held, payload=payload, scales=scales)


def one_by_one(names: Names, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Cuts up compressed-tensors' stacked experts, such as ``experts.gate_up_proj.weight_packed`` of ``[E, N, K]``."""
    result: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        for name, piece in _pieces(names, key, tensor):
            if result.setdefault(name, piece) is not piece:
                raise ValueError(f"the checkpoint has {name} twice: by itself, and as a part of a larger tensor")
    return result


def restack(names: Names, tensors: dict[str, Tensor]) -> None:
    """Stacks, in place, the unquantized experts that transformers has no rule for reading one by one."""
    layers: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
    for key in list(tensors):
        one = ONE_EXPERT.fullmatch(key)
        if one and one[3] in PARTS and not names.parameter(key) and (stack := names.parameter(f"{one[1]}.down_proj")):
            layers[stack.rpartition(".")[0]][int(one[2]), PARTS[one[3]]] = tensors.pop(key)
    for layer, found in layers.items():
        module = names.model.get_submodule(layer)
        transposed = families.has_unrolled_experts(module) or (selection.is_experts(module) and module.is_transposed)
        for whole in ("gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj"):
            count, parts = len(getattr(module, whole)), HALVES.get(whole, [whole])
            wanted = [(expert, part) for expert in range(count) for part in parts]
            if absent := next((each for each in wanted if each not in found), None):
                raise ValueError(f"the checkpoint lacks the {absent[1]} of expert {absent[0]} of {layer}")
            if len({found[each].shape for each in wanted}) > 1:
                raise ValueError(f"the experts of {layer}.{whole} differ in shape")
            joined = torch.cat([found[each] for each in wanted]).unflatten(0, (count, -1))
            tensors |= names.reverted({f"{layer}.{whole}": joined.mT.contiguous() if transposed else joined})

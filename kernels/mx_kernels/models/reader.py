"""Sorts a checkpoint's tensors into plain ones and quantized matrices, and checks each matrix's scales."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mx_kernels.models import dialects, files, kv_cache, stacks, stored
from mx_kernels.models.fp8 import Format, Fp8, Held, Scaling
from mx_kernels.models.names import Names
from mx_kernels.ops.functional import Stored
from mx_kernels.spec import checks, formats, fp8, nvfp4

_GLOBAL_SCALES = ("_global_scale", "_scale_2")
"""What follows a weight's key. compressed-tensors divides by the first, and ModelOpt multiplies by the second."""
_SCALES = re.compile(r"(.*\.weight)_scale(?:_inv)?|(.*_proj)_(?:scales|scale_inv)")
"""Whatever its name says, ``weight_scale_inv`` multiplies."""
_PERHAPS_SCALES = re.compile(r"(.*)\.scale|(.*_proj)_(?:weight_)?scale")
"""Beside a weight that is not quantized, these are a model's own parameters."""
_UNUSED = re.compile(
    r".*([._](input|output|activation)|\.(act|prob|input_global))_scale(_ub)?|.*_zero_point|.*\.weight_shape"
)
"""What a scheme keeps for activations."""
_ALSO_PACKED = (torch.int8, torch.float4_e2m1fn_x2)


def _scale_keys(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The key of each weight's scales, by the key that the weight would have unquantized."""
    found: dict[str, str] = {}
    for name in tensors:
        if match := _SCALES.fullmatch(name):
            key = match[1] or match[2]
        elif (
            not (match := _PERHAPS_SCALES.fullmatch(name))
            or (key := match[2] or f"{match[1]}.weight") not in tensors
            or tensors[key].itemsize > 1
        ):
            continue
        if found.setdefault(key, name) != name:
            raise ValueError(f"the checkpoint has both {found[key]} and {name} for {key}")
    return found


def _fitted(name: str, scales: Tensor, payload: Tensor, scalings: list[Scaling]) -> Fp8:
    """The scales in whichever of the declared ways has their shape. Dialects differ in their dimensions of size 1."""

    def squeezed(shape: tuple[int, ...]) -> list[int]:
        return [size for size in shape if size != 1]

    shapes = {each: (*payload.shape[:-2], *each.shape(*payload.shape[-2:])) for each in scalings}
    scales = scales.squeeze((-3, -1)) if scales.dim() == payload.dim() + 2 else scales  # ModelOpt's blocks
    exact = [each for each, shape in shapes.items() if shape == scales.shape]
    loose = [each for each, shape in shapes.items() if not each.block and squeezed(shape) == squeezed(scales.shape)]
    if scales.dim() == payload.dim() and scales.shape[-1] > 1:  # One for each column is not one for each row.
        loose = []
    if not (fitting := exact or loose):
        expected = " or ".join(f"{list(shape)} for {each}" for each, shape in shapes.items())
        raise ValueError(f"{name} has shape {list(scales.shape)}; expected {expected}")
    if len(blocks := [each for each in fitting if each.block]) > 1:
        raise ValueError(f"{name} has shape {list(scales.shape)}, which fits both {blocks[0]} and {blocks[1]}")
    scaling = (blocks or fitting)[0]
    return Fp8(payload, scales.reshape(shapes[scaling]).clone(memory_format=torch.contiguous_format), scaling)


def _take_fp8(names: Names, tensors: dict[str, Tensor], declared: list[Format]) -> Iterator[tuple[str, Fp8]]:
    """Removes each FP8 payload and its scales from ``tensors``. A stack is given as ``[E, N, K]``."""
    scalings = [each for each in declared if isinstance(each, Scaling)]
    for key, name in _scale_keys(tensors).items() if scalings else ():
        payload, scales = tensors.get(key), formats.scale_bytes_of(tensors[name])
        if payload is None or payload.dtype in (torch.uint8, *_ALSO_PACKED):
            continue
        if payload.dtype != formats.FP8.dtype or payload.dim() not in (2, 3):
            kind = f"{payload.dtype} {list(payload.shape)}"
            raise ValueError(f"the checkpoint has {name}, but {key} is {kind}; expected a {formats.FP8.dtype} matrix")
        if scales.dtype == torch.uint8:
            if "mxfp8" in declared and scales.shape == (*payload.shape[:-1], payload.shape[-1] // formats.BLOCK):
                continue
            scales = scales.view(torch.float8_e8m0fnu)
        scales, matrix = fp8.check_scales(name, scales), names.matrix(key, tuple(payload.shape))
        if matrix and matrix.transposed:
            payload, scales = payload.mT, scales.mT if scales.dim() == 3 else scales
        _refuse_extras(tensors, key)
        del tensors[key], tensors[name]
        held = replace(_fitted(name, scales, payload, scalings), transposed=bool(matrix and matrix.transposed))
        if matrix and matrix.part == "gate_up_proj":
            held = held.paired(key)
        yield from stacks.fp8_one_by_one(names, key, held)


def _refuse_extras(tensors: dict[str, Tensor], key: str) -> None:
    if (name := f"{key.removesuffix('weight')}pre_quant_scale") in tensors:
        raise ValueError(f"{name} rescales the layer's input, which MXLinear does not do")
    if f"{key}_g_idx" in tensors:
        raise ValueError(f"{key}_g_idx reorders columns, so its scales are not for consecutive blocks")


def _take_global_scale(tensors: dict[str, Tensor], key: str, payload_key: str) -> Tensor | None:
    """An NVFP4 weight's, as a factor, or None if that is zero."""
    usual = key + _GLOBAL_SCALES[payload_key == key]
    name = next((key + each for each in _GLOBAL_SCALES if key + each in tensors), usual)
    scale, divides = tensors.pop(name, None), name.endswith(_GLOBAL_SCALES[0])
    if scale is not None and scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one number")
    if scale is not None and scale.is_floating_point() and scale.item() == (torch.inf if divides else 0):
        return None
    scale = nvfp4.check_global(name, scale)
    return (scale.reciprocal() if divides else scale).reshape(1)


def _take_mx(tensors: dict[str, Tensor]) -> dict[str, Stored]:
    """Removes each payload and its scales from ``tensors``, and returns them by the unquantized key."""
    taken: dict[str, Stored] = {}
    for key, scales_key in _scale_keys(tensors).items():
        payload_key = next((each for each in (f"{key}_packed", f"{key}_blocks", key) if each in tensors), None)
        if payload_key is None:
            raise ValueError(f"the checkpoint has {scales_key}, but no weight for it")
        _refuse_extras(tensors, key)
        payload, scales = tensors.pop(payload_key), formats.scale_bytes_of(tensors.pop(scales_key))
        payload = payload.view(torch.uint8) if payload.dtype in _ALSO_PACKED else payload
        payload = payload.flatten(-2) if payload_key.endswith("_blocks") and payload.dim() == 4 else payload
        if scales.dtype == nvfp4.SCALE_DTYPE or any(key + each in tensors for each in _GLOBAL_SCALES):
            if (overall := _take_global_scale(tensors, key, payload_key)) is None:
                # A dead expert's. Its block scales came from 0 / 0, and may be anything.
                payload, scales, overall = torch.zeros_like(payload), torch.zeros_like(scales), torch.ones(1).float()
            nvfp4.check(payload, scales, (payload_key, scales_key))
            taken[key] = payload, scales, overall
        else:
            checks.quantized(payload, scales, "row_major", (payload_key, scales_key))
            taken[key] = payload, scales
    if stray := next((key for key in tensors if key.endswith(("weight_global_scale", "weight_scale_2"))), None):
        raise ValueError(f"the checkpoint has {stray}, but no matrix with a weight_scale for it")
    return taken


def read(folder: Path, names: Names, declared: list[Format]) -> tuple[dict[str, Tensor], dict[str, Held]]:
    """The plain tensors, and the quantized matrices by the key that each would have unquantized.

    The files are mapped, so only the scales are read here. Those of activations are left out, and those of the KV
    cache are among the plain tensors.
    """
    tensors = dict(files.Tensors(folder, "mmap"))
    ending = "_scale_inv" if any(key.endswith("_scale_inv") for key in tensors) else "_scale"
    cache = kv_cache.take(names, tensors, dialects.has_fp8_cache(files.quantization_config(folder)))
    tensors = {key: each for key, each in tensors.items() if not _UNUSED.fullmatch(key) or names.parameter(key)}
    found: list[tuple[str, Held]] = list(_take_fp8(names, tensors, declared))
    tensors = stacks.one_by_one(names, tensors)
    weights: dict[str, Held] = {}
    for key, held in found + list(_take_mx(tensors).items()):
        if weights.setdefault(key, held) is not held or key in tensors:
            raise ValueError(f"the checkpoint has {key} twice: by itself, and as a part of a larger tensor")
        if declared and (format := stored.format_of(held)) not in declared:
            raise ValueError(
                f"{key} is {format}, but {folder} quantizes its weights with {', '.join(map(str, declared))}"
            )
    layers = {matrix.layer for matrix in names.matrices(dict.fromkeys(weights, ())).values()}
    for key, tensor in tensors.items():
        matrix = names.matrix(key, tuple(tensor.shape))
        if (matrix and tensor.itemsize == 1) or tensor.dtype == formats.FP8.dtype:
            raise ValueError(f"{folder} lacks {key}{ending}")
        if matrix and matrix.layer in layers:
            raise ValueError(f"{key} in {folder} is not MX, but other weights of {matrix.layer} are")
    return tensors | cache, weights

"""Reads the MX and NVFP4 matrices of compressed-tensors, ModelOpt and gpt-oss, and refuses any other scheme."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mx_kernels.models import files
from mx_kernels.ops.functional import Stored
from mx_kernels.spec import checks, formats, nvfp4

_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_GLOBAL_SCALES = ("_global_scale", "_scale_2")
"""What follows a weight's key. compressed-tensors divides by the first, and ModelOpt multiplies by the second."""


def declaration(format: formats.Format) -> dict[str, Any]:
    return {"type": "float", "num_bits": 8 // format.per_byte, "group_size": format.block}


def check_scheme(folder: Path, scheme: Any) -> list[dict[str, Any]]:
    """Returns what compressed-tensors' groups declare of their weights."""
    if not isinstance(scheme, dict):
        raise ValueError(f"{folder / files.CONFIG} has quantization_config={scheme!r}; expected a JSON object")
    if (method := scheme.get("quant_method")) not in ("compressed-tensors", "modelopt", "mxfp4"):
        hint = "" if method else "; load it with transformers and call quantize_model"
        raise ValueError(
            f"{folder} has quant_method={method!r}, not 'compressed-tensors', 'modelopt' or gpt-oss's 'mxfp4'{hint}"
        )
    if method == "modelopt":
        inner = scheme.get("quantization")
        algorithm = (inner if isinstance(inner, dict) else scheme).get("quant_algo")
        if str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
            raise ValueError(
                f"{folder} has ModelOpt's quant_algo={algorithm!r}, not {' or '.join(_MODELOPT_ALGORITHMS)}"
            )
        return []
    declared, known = [], [declaration(each) for each in formats.WEIGHT_FORMATS.values()]
    for name, group in (scheme.get("config_groups") or {}).items():
        weights = group.get("weights") or {} if isinstance(group, dict) else {}
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
        if weights and found not in known:
            raise ValueError(f"{folder} quantizes {name} with {found}, which is neither MXFP8 nor MXFP4 nor NVFP4")
        if weights.get("symmetric") is False:
            raise ValueError(f"{folder} quantizes {name} with zero points, which no MX format has")
        declared += [found] if weights else []
    for name, group in (scheme.get("transform_config") or {}).get("config_groups", {}).items():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in group.get("apply", [])):
            raise ValueError(f"{folder} needs the transform {name} at run time, which MXLinear does not apply")
    return declared


def wants_mxfp8_activations(scheme: dict[str, Any]) -> bool:
    """Whether compressed-tensors' groups all declare 8-bit ones."""
    groups = [each for each in (scheme.get("config_groups") or {}).values() if isinstance(each, dict)]
    return bool(groups) and all((each.get("input_activations") or {}).get("num_bits") == 8 for each in groups)


def _take_global_scale(tensors: dict[str, Tensor], key: str, payload_key: str) -> Tensor | None:
    """An NVFP4 weight's, as a factor, or None if that is zero. Its input's is dropped: activations become MXFP8."""
    layer, usual = key.removesuffix("weight"), key + _GLOBAL_SCALES[payload_key == key]
    if f"{layer}pre_quant_scale" in tensors:
        raise ValueError(f"{layer}pre_quant_scale rescales the layer's input, which MXLinear does not do")
    for unused in ("input_scale", "input_global_scale"):
        tensors.pop(layer + unused, None)
    name = next((key + each for each in _GLOBAL_SCALES if key + each in tensors), usual)
    scale, divides = tensors.pop(name, None), name.endswith(_GLOBAL_SCALES[0])
    if scale is not None and scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one number")
    if scale is not None and scale.is_floating_point() and scale.item() == (torch.inf if divides else 0):
        return None
    scale = nvfp4.check_global(name, scale)
    return (scale.reciprocal() if divides else scale).reshape(1)


def take_mx_weights(tensors: dict[str, Tensor]) -> dict[str, Stored]:
    """Removes each payload and its scales from ``tensors``, and returns them by the unquantized key."""
    taken: dict[str, Stored] = {}
    for scales_key in [key for key in tensors if key.endswith((".weight_scale", "_proj_scales"))]:
        key = scales_key.rpartition("_")[0]
        payload_key = next((each for each in (f"{key}_packed", f"{key}_blocks", key) if each in tensors), None)
        if payload_key is None:
            raise ValueError(f"the checkpoint has {scales_key}, but no weight for it")
        if f"{key}_g_idx" in tensors:
            raise ValueError(f"{key}_g_idx reorders columns, so its scales are not for consecutive blocks")
        payload, scales = tensors.pop(payload_key), formats.scale_bytes_of(tensors.pop(scales_key))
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

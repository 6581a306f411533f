"""Loads an MX or NVFP4 checkpoint into a transformers model, without the compressed-tensors package."""

import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mx_kernels.linear import MXLinear
from mx_kernels.models import experts, files, selection
from mx_kernels.models.convert import guard_saving
from mx_kernels.models.names import Matrix, Names, read_skeleton, transformers
from mx_kernels.ops.functional import Stored
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats, nvfp4

logger = logging.getLogger("mx_kernels")

_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_GLOBAL_SCALES = ("_global_scale", "_scale_2")
"""What follows a weight's key. compressed-tensors divides by the first, and ModelOpt multiplies by the second."""
Parts = dict[str, tuple[Matrix, Stored]]
"""A layer's MX matrices, by the key that each would have unquantized."""


def _declaration(format: formats.Format) -> dict[str, Any]:
    return {"type": "float", "num_bits": 8 // format.per_byte, "group_size": format.block}


def _check_scheme(folder: Path, scheme: Any) -> list[dict[str, Any]]:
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
    declared, known = [], [_declaration(each) for each in formats.WEIGHT_FORMATS.values()]
    for name, group in (scheme.get("config_groups") or {}).items():
        weights = group.get("weights") or {} if isinstance(group, dict) else {}
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
        if weights and found not in known:
            raise ValueError(f"{folder} quantizes {name} with {found}, which is neither MXFP8 nor MXFP4 nor NVFP4")
        declared += [found] if weights else []
    for name, group in (scheme.get("transform_config") or {}).get("config_groups", {}).items():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in group.get("apply", [])):
            raise ValueError(f"{folder} needs the transform {name} at run time, which MXLinear does not apply")
    return declared


def _take_global_scale(tensors: dict[str, Tensor], key: str, payload_key: str) -> Tensor:
    """An NVFP4 weight's, as a factor. That of its input is dropped, since activations become MXFP8."""
    layer, usual = key.removesuffix("weight"), key + _GLOBAL_SCALES[payload_key == key]
    if f"{layer}pre_quant_scale" in tensors:
        raise ValueError(f"{layer}pre_quant_scale rescales the layer's input, which MXLinear does not do")
    for unused in ("input_scale", "input_global_scale"):
        tensors.pop(layer + unused, None)
    name = next((key + each for each in _GLOBAL_SCALES if key + each in tensors), usual)
    scale = nvfp4.check_global(name, tensors.pop(name, None))
    if scale.numel() != 1:
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one number")
    return (scale.reciprocal() if name.endswith(_GLOBAL_SCALES[0]) else scale).reshape(1)


def _take_mx_weights(tensors: dict[str, Tensor]) -> dict[str, Stored]:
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
            nvfp4.check(payload, scales, (payload_key, scales_key))
            taken[key] = payload, scales, _take_global_scale(tensors, key, payload_key)
        else:
            checks.quantized(payload, scales, "row_major", (payload_key, scales_key))
            taken[key] = payload, scales
    if stray := next((key for key in tensors if key.endswith(("weight_global_scale", "weight_scale_2"))), None):
        raise ValueError(f"the checkpoint has {stray}, but no matrix with a weight_scale for it")
    return taken


def _by_layer(folder: Path, names: Names, weights: dict[str, Stored]) -> dict[str, Parts]:
    layers: dict[str, Parts] = defaultdict(dict)
    for key, stored in weights.items():
        shape = (*stored[0].shape[:-1], stored[0].shape[-1] * formats.format_of(stored[0]).per_byte)
        if (matrix := names.matrix(key, shape)) is None:
            if names.is_dropped(key):
                continue
            what = "experts" if ".experts." in key else "a plain Linear"
            raise ValueError(f"{key} has MX weights, but is not {what} of {type(names.model).__name__}")
        if shape != matrix.shape:
            raise ValueError(f"{key} in {folder} has shape {list(shape)}, but the config implies {list(matrix.shape)}")
        layers[matrix.layer][key] = matrix, stored
    return layers


def _stack(folder: Path, layer: str, module: Any, parts: Parts) -> dict[str, Stored]:
    """Joins the experts of a layer into its two stacks."""
    found = {(matrix.part, matrix.expert): pair for matrix, pair in parts.values()}
    if len({(each[0].dtype, len(each)) for each in found.values()}) > 1:
        raise ValueError(f"the experts of {layer} in {folder} are not all in one format")
    stacks = {}
    for name, (count, *_) in selection.projections(module).items():
        if (name, None) in found:
            stacks[name] = found[name, None]
            continue
        halves = ("gate_proj", "up_proj") if name == "gate_up_proj" and (name, 0) not in found else (name,)
        wanted = [(part, expert) for expert in range(count) for part in halves]
        if absent := next((each for each in wanted if each not in found), None):
            raise ValueError(f"{folder} lacks an MX {absent[0]} for expert {absent[1]} of {layer}")
        kinds = zip(*(found[each] for each in wanted), strict=True)
        stacks[name] = tuple(torch.cat(pieces).unflatten(0, (count, -1)) for pieces in kinds)
    return stacks


def _placeholders(names: Names, layer: str, parts: Parts, dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights of one element, which stand for a layer's while transformers loads the rest."""
    module, shapes = names.model.get_submodule(layer), {}
    if isinstance(module, nn.Linear):
        shapes = dict.fromkeys(parts, module.weight.shape)
    for name in (f"{layer}.{each}" for each in (selection.projections(module) if not shapes else ())):
        # Under its own name a stack would meet any transposition that is meant for the checkpoint's.
        shapes[name] = names.keys(name).get(name, names.tensors[name]).shape
    return {key: torch.zeros(1, dtype=dtype).expand(shape) for key, shape in shapes.items()}


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    activations: str | None = None,
    rounding: str = "rceil",
    dtype: torch.dtype = torch.bfloat16,
    revision: str | None = None,
    **options: Any,
) -> nn.Module:
    """A language model on the CPU, whose quantized layers and experts hold the checkpoint's own bytes.

    ``checkpoint`` is a folder or a Hugging Face Hub name. ``dtype`` is for the other weights.
    """
    library = transformers()
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    checks.float_dtype("dtype", dtype)
    settings.resolve(activations=activations, **options)

    folder = files.folder_of(checkpoint, revision, weights=False)
    declared = _check_scheme(folder, files.quantization_config(folder) or {})
    names = Names(read_skeleton(folder))
    tensors = dict(files.Tensors(folder := files.folder_of(checkpoint, revision), "mmap"))
    weights = _take_mx_weights(tensors)
    for key, stored in weights.items() if declared else ():
        format = formats.NVFP4 if len(stored) == 3 else formats.format_of(stored[0])
        if format.block not in (each["group_size"] for each in declared):
            raise ValueError(f"{key} is {format.name}, but {folder} quantizes its weights with {declared}")
    layers = _by_layer(folder, names, weights)
    if not layers:
        raise ValueError(f"{folder} holds no MX weights")
    for key, tensor in tensors.items():
        if tensor.dtype == formats.MXFP8.dtype and names.parameter(key):
            raise ValueError(f"{folder} lacks {key}_scale")
        if (matrix := names.matrix(key, tuple(tensor.shape))) and matrix.layer in layers:
            raise ValueError(f"{key} in {folder} is not MX, but other weights of {matrix.layer} are")
    for layer, parts in layers.items():
        module = names.model.get_submodule(layer)
        if selection.is_experts(module) and (reason := experts.refusal(module)):
            raise ValueError(f"{layer} has MX experts, but {reason}")
        if not selection.is_experts(module) and type(module) is not nn.Linear:
            raise ValueError(f"{layer} has MX weights, but is not a plain Linear of {type(names.model).__name__}")
        tensors |= _placeholders(names, layer, parts, dtype)

    config = names.model.config
    config._experts_implementation = None
    model, report = type(names.model).from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {', '.join(sorted(report['missing_keys'])[:5])}")
    for key, shape, expected in sorted(report["mismatched_keys"]):
        raise ValueError(f"{key} in {folder} has shape {list(shape)}, but the config implies {list(expected)}")
    for layer, parts in layers.items():
        module = model.get_submodule(layer)
        if selection.is_experts(module):
            experts.attach(module, _stack(folder, layer, module, parts), activations=activations, **options)
        else:
            ((_, (payload, scales, *overall)),) = parts.values()
            given = {"activations": activations, "rounding": rounding, "dtype": dtype, **options}
            linear = MXLinear(payload, scales, module.bias, global_scale=next(iter(overall), None), **given)
            model.set_submodule(layer, linear.eval())
    if (path := folder / "generation_config.json").exists():
        model.generation_config = library.GenerationConfig.from_dict(files.read_json(path))
    guard_saving(model)
    logger.info("loaded %d MX layers from %s", len(layers), folder)
    return model

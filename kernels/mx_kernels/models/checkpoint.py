"""Loads an MX checkpoint into a transformers model, without the compressed-tensors package."""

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
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats
from mx_kernels.spec.reference import Quantized

logger = logging.getLogger("mx_kernels")

_FUSED_TRANSFORMS = ("weight_input", "weight_output")
Parts = dict[str, tuple[Matrix, Quantized]]
"""A layer's MX matrices, by the key that each would have unquantized."""


def _check_scheme(folder: Path, scheme: Any) -> None:
    if not isinstance(scheme, dict):
        raise ValueError(f"{folder / files.CONFIG} has quantization_config={scheme!r}; expected a JSON object")
    if (method := scheme.get("quant_method")) not in ("compressed-tensors", "mxfp4"):
        hint = "" if method else "; load it with transformers and call quantize_model"
        raise ValueError(f"{folder} has quant_method={method!r}, not 'compressed-tensors' or gpt-oss's 'mxfp4'{hint}")
    for name, group in (scheme.get("config_groups") or {}).items():
        weights = group.get("weights") or {} if isinstance(group, dict) else {}
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
        if weights and tuple(found.values()) not in (("float", 8, formats.BLOCK), ("float", 4, formats.BLOCK)):
            raise ValueError(f"{folder} quantizes {name} with {found}, which is neither MXFP8 nor MXFP4")
    for name, group in (scheme.get("transform_config") or {}).get("config_groups", {}).items():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in group.get("apply", [])):
            raise ValueError(f"{folder} needs the transform {name} at run time, which MXLinear does not apply")


def _take_mx_weights(tensors: dict[str, Tensor]) -> dict[str, Quantized]:
    """Removes each payload and its scales from ``tensors``, and returns them by the unquantized key."""
    taken = {}
    for scales_key in [key for key in tensors if key.endswith((".weight_scale", "_proj_scales"))]:
        key = scales_key.rpartition("_")[0]
        payload_key = next((each for each in (f"{key}_packed", f"{key}_blocks", key) if each in tensors), None)
        if payload_key is None:
            raise ValueError(f"the checkpoint has {scales_key}, but no weight for it")
        if f"{key}_g_idx" in tensors:
            raise ValueError(f"{key}_g_idx reorders columns, so its scales are not for consecutive blocks")
        payload, scales = tensors.pop(payload_key), formats.scale_bytes_of(tensors.pop(scales_key))
        payload = payload.flatten(-2) if payload_key.endswith("_blocks") and payload.dim() == 4 else payload
        checks.quantized(payload, scales, "row_major", (payload_key, scales_key))
        taken[key] = payload, scales
    return taken


def _by_layer(folder: Path, names: Names, weights: dict[str, Quantized]) -> dict[str, Parts]:
    layers: dict[str, Parts] = defaultdict(dict)
    for key, (payload, scales) in weights.items():
        shape = (*scales.shape[:-1], scales.shape[-1] * formats.BLOCK)
        if (matrix := names.matrix(key, shape)) is None:
            if names.is_dropped(key):
                continue
            what = "experts" if ".experts." in key else "a plain Linear"
            raise ValueError(f"{key} has MX weights, but is not {what} of {type(names.model).__name__}")
        if shape != matrix.shape:
            raise ValueError(f"{key} in {folder} has shape {list(shape)}, but the config implies {list(matrix.shape)}")
        layers[matrix.layer][key] = matrix, (payload, scales)
    return layers


def _stack(folder: Path, layer: str, module: Any, parts: Parts) -> dict[str, Quantized]:
    """Joins the experts of a layer into its two stacks."""
    found = {(matrix.part, matrix.expert): pair for matrix, pair in parts.values()}
    if len({payload.dtype for payload, _ in found.values()}) > 1:
        raise ValueError(f"the experts of {layer} in {folder} are not all in one format")
    stacks = {}
    for name, (count, n, _) in selection.projections(module).items():
        if (name, None) in found:
            stacks[name] = found[name, None]
            continue
        halves = ("gate_proj", "up_proj") if name == "gate_up_proj" and (name, 0) not in found else (name,)
        wanted = [(part, expert) for expert in range(count) for part in halves]
        if absent := next((each for each in wanted if each not in found), None):
            raise ValueError(f"{folder} lacks an MX {absent[0]} for expert {absent[1]} of {layer}")
        payload, scales = (torch.cat([found[each][i] for each in wanted]).view(count, n, -1) for i in range(2))
        stacks[name] = payload, scales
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
    _check_scheme(folder, files.quantization_config(folder) or {})
    names = Names(read_skeleton(folder))
    tensors = dict(files.Tensors(folder := files.folder_of(checkpoint, revision), "mmap"))
    layers = _by_layer(folder, names, _take_mx_weights(tensors))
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
            ((_, pair),) = parts.values()
            linear = MXLinear(*pair, module.bias, activations=activations, rounding=rounding, dtype=dtype, **options)
            model.set_submodule(layer, linear.eval())
    if (path := folder / "generation_config.json").exists():
        model.generation_config = library.GenerationConfig.from_dict(files.read_json(path))
    guard_saving(model)
    logger.info("loaded %d MX layers from %s", len(layers), folder)
    return model

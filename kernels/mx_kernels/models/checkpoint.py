"""Loads an MX, NVFP4 or FP8 checkpoint into a transformers model, without the compressed-tensors package."""

import functools
import logging
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mx_kernels.linear import MXLinear
from mx_kernels.models import (
    dialects,
    drafts,
    experts,
    families,
    files,
    fit,
    kv_cache,
    reader,
    selection,
    stacks,
    stored,
)
from mx_kernels.models.convert import guard_saving
from mx_kernels.models.fp8 import Fp8, Held, like
from mx_kernels.models.names import HALVES, Matrix, Names, read_skeleton, transformers
from mx_kernels.ops.functional import dequantize_stored
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats

logger = logging.getLogger("mx_kernels")

UNREAD = "_mx_unread"
"""A loaded model's attribute for the checkpoint's tensors that it has no place for, so that saving loses none."""
FP8_CACHE = "_mx_asks_for_fp8_cache"
Parts = dict[str, tuple[Matrix, Held]]
"""A layer's MX matrices, by the key that each would have unquantized."""


def _is_unread(names: Names, draft_layers: range, key: str) -> bool:
    return names.is_dropped(key) or (drafts.is_draft(key, draft_layers) and not names.parameter(key))


def _unfit_for_fp8(model: Any, layer: str, has_blocks: bool) -> str | None:
    if selection.is_experts(module := model.get_submodule(layer)):
        if has_blocks and module.has_gate and not module.is_concatenated:
            return "its blocks hold interleaved rows of the gate and up"
        return experts.refusal(module)
    if type(module) is not nn.Linear:
        return f"it is a {type(module).__name__}, not a plain torch.nn.Linear"
    return "the model rescales its weight in place" if families.is_rewritten(model, layer) else None


def _dequantize_fp8(
    names: Names, draft_layers: range, weights: dict[str, Held], dtype: torch.dtype, strict: bool
) -> dict[str, Tensor]:
    """Takes from ``weights`` the FP8 ones that no layer of ours can hold, and returns their values."""
    own = {key: x for key, x in weights.items() if isinstance(x, Fp8) and not _is_unread(names, draft_layers, key)}
    layers = {key: each.layer for key, each in names.matrices(dict.fromkeys(own, ())).items()}
    unfit, reasons = functools.cache(functools.partial(_unfit_for_fp8, names.model)), {}
    for key, held in own.items():
        if key not in layers:
            reasons[key] = "it is neither a linear layer's weight nor experts that fused_experts could run"
        elif reason := held.objection() or unfit(layers[key], bool(held.scaling.block)):
            reasons[layers[key]] = reason
    for reason, layer in {reason: layer for layer, reason in reversed(reasons.items())}.items():
        if strict:
            raise RuntimeError(f"strict mode: {layer} is FP8, but {reason}")
        logger.warning("load_model dequantizes %s and any like it: %s", layer, reason)
    values = {key: held.values(dtype) for key, held in own.items() if layers.get(key, key) in reasons}
    for key in values:
        del weights[key]
    return values


def _by_layer(folder: Path, names: Names, draft_layers: range, weights: dict[str, Held]) -> dict[str, Parts]:
    """Leaves out the matrices of draft layers, and any others that transformers knowingly skips."""
    layers: dict[str, Parts] = defaultdict(dict)
    matrices = names.matrices({key: stored.shape_of(each) for key, each in weights.items()})
    fit.check_once(matrices)
    for key, held in weights.items():
        if (matrix := matrices.get(key)) is None:
            if _is_unread(names, draft_layers, key):
                continue
            what = "experts" if ".experts." in key else "a plain Linear"
            raise ValueError(f"{key} has MX weights, but is not {what} of {type(names.model).__name__}")
        if (shape := stored.shape_of(held)) != matrix.shape:
            raise ValueError(f"{key} in {folder} has shape {list(shape)}, but the config implies {list(matrix.shape)}")
        layers[matrix.layer][key] = matrix, held
    return layers


def _stack(folder: Path, layer: str, module: Any, parts: Parts) -> dict[str, Held]:
    """Joins the experts of a layer into its two stacks."""
    found = {(matrix.part, matrix.expert): pair for matrix, pair in parts.values()}
    if len(set(map(stored.format_of, found.values()))) > 1:
        raise ValueError(f"the experts of {layer} in {folder} are not all in one format")
    joined = {}
    for name, (count, *_) in selection.projections(module).items():
        if (name, None) in found:
            joined[name] = found[name, None]
            continue
        halves = HALVES[name] if name in HALVES and (name, 0) not in found else (name,)
        wanted = [(part, expert) for expert in range(count) for part in halves]
        if absent := next((each for each in wanted if each not in found), None):
            raise ValueError(f"{folder} lacks an MX {absent[0]} for expert {absent[1]} of {layer}")
        kinds = zip(*(found[each] for each in wanted), strict=True)
        joined[name] = like(found[wanted[0]], (torch.cat(pieces).unflatten(0, (count, -1)) for pieces in kinds))
    return joined


def _placeholders(names: Names, layer: str, parts: Parts, dtype: torch.dtype) -> dict[str, Tensor]:
    """Weights of one element, which stand for a layer's while transformers loads the rest."""
    module, shapes = names.model.get_submodule(layer), {}
    if isinstance(module, nn.Linear):
        shapes = dict.fromkeys(parts, module.weight.shape)
    for name in (f"{layer}.{each}" for each in (selection.projections(module) if not shapes else ())):
        # Under its own name a stack would meet any transposition that is meant for the checkpoint's.
        shapes[name] = names.keys(name).get(name, names.tensors[name]).shape
    return {key: torch.zeros(1, dtype=dtype).expand(shape) for key, shape in shapes.items()}


def _install(folder: Path, model: Any, layers: dict[str, Parts], linear: dict[str, Any], **options: Any) -> None:
    """Puts the MX bytes in the place of the placeholders. ``linear`` has the arguments that only MXLinear takes."""
    aliases = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        aliases[module].append(name)
    for layer, parts in {model.get_submodule(name): (name, each) for name, each in layers.items()}.values():
        module = model.get_submodule(layer)
        if selection.is_experts(module):
            held_by_name: dict[str, Any] = _stack(folder, layer, module, parts)
            if experts.refusal(module) is None:
                experts.attach(module, held_by_name, **options)
                continue
            for name, each in held_by_name.items():
                values = stacks.dequantized(each, linear["dtype"])
                setattr(module, name, nn.Parameter(values.mT.contiguous() if module.is_transposed else values))
            continue
        ((_, held),) = parts.values()
        if not isinstance(held, Fp8) and families.is_rewritten(model, layer):
            module.weight = nn.Parameter(dequantize_stored(held, linear["dtype"]))
            continue
        payload, scales, *overall = held
        more = {"block": held.scaling.block} if isinstance(held, Fp8) else {"global_scale": next(iter(overall), None)}
        replacement = MXLinear(payload, scales, module.bias, **more | linear, **options)
        for name in aliases[module]:
            model.set_submodule(name, replacement.eval())


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    activations: str | None = None,
    rounding: str = "rceil",
    dtype: torch.dtype = torch.bfloat16,
    revision: str | None = None,
    **options: Any,
) -> nn.Module:
    """The model that the config names, on the CPU, whose quantized layers and experts hold the checkpoint's bytes.

    ``checkpoint`` is a folder or a Hugging Face Hub name. ``dtype`` is for the other weights.
    """
    library = transformers()
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    checks.float_dtype("dtype", dtype)
    resolved = settings.resolve(activations=activations, **options)

    folder = files.folder_of(checkpoint, revision, weights=False)
    declared = dialects.check_scheme(folder, scheme := files.quantization_config(folder) or {})
    if resolved.activations == "auto" and dialects.wants_mxfp8_activations(scheme):
        activations = "mxfp8"
    names = Names(read_skeleton(folder))
    tensors, weights = reader.read(folder := files.folder_of(checkpoint, revision), names, declared)
    draft_layers = drafts.numbers(files.read_json(folder / files.CONFIG))
    tensors |= (dequantized := _dequantize_fp8(names, draft_layers, weights, dtype, resolved.strict))
    stacks.restack(names, tensors)
    if not (layers := _by_layer(folder, names, draft_layers, weights)) and not dequantized:
        raise ValueError(f"{folder} holds no MX weights")
    placed = {key for parts in layers.values() for key in parts}
    unread: dict[str, Any] = {key: each for key, each in weights.items() if key not in placed}
    unread |= {key: each for key, each in tensors.items() if not names.parameter(key)}
    tensors = {key: each for key, each in tensors.items() if not kv_cache.is_scale(names, key)}
    for layer, parts in layers.items():
        module = names.model.get_submodule(layer)
        if selection.is_experts(module) and (reason := experts.refusal(module)):
            if resolved.strict:
                raise RuntimeError(f"strict mode: {layer} has MX experts, but {reason}")
            logger.warning("load_model dequantizes the experts of %s: %s", layer, reason)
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
    _install(folder, model, layers, {"rounding": rounding, "dtype": dtype}, activations=activations, **options)
    for name, parameter in model.named_parameters():
        if parameter.numel() > 1 and not any(parameter.stride()):
            raise ValueError(f"{folder} lacks {name}, which is tied to a weight that it holds quantized")
    vars(model).update({UNREAD: unread, FP8_CACHE: dialects.asks_for_fp8_cache(scheme)})
    if model.can_generate() and (path := folder / files.GENERATION).exists():
        model.generation_config = library.GenerationConfig.from_dict(files.read_json(path))
    guard_saving(model)
    logger.info("loaded %d MX layers from %s", len(layers), folder)
    return model

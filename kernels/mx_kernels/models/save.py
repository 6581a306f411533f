"""Writes a transformers model that has MX layers as a checkpoint."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mx_kernels.linear import MXLinear
from mx_kernels.models import experts, files, selection, stored
from mx_kernels.models.names import Matrix, Names, skeleton, transformers


def _matrices(names: Names, name: str) -> dict[str, Matrix]:
    """The keys that the family's checkpoints have for one of the model's matrices or stacks."""
    found = {key: names.matrix(key, tuple(each.shape)) for key, each in names.keys(name).items()}
    if not all(found.values()):
        raise ValueError(f"{name} cannot be saved as MX: {type(names.model).__name__}'s checkpoints rearrange it")
    return {key: matrix for key, matrix in found.items() if matrix}


def _plain(model: nn.Module, names: Names, replaced: set[str]) -> dict[str, Tensor]:
    """The tensors that are not MX, by the model's names. Of tied ones only the first is kept."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    tensors, seen = {}, set()
    for name, expected in names.tensors.items():
        if name in replaced:
            continue
        if name not in own or own[name].shape != expected.shape:
            raise ValueError(f"the model has no {name} of shape {list(expected.shape)}, which its config implies")
        if id(own[name]) not in seen:
            tensors[name] = own[name].detach()
        seen.add(id(own[name]))
    if extra := next((name for name, _ in model.named_parameters() if name not in names.tensors), None):
        raise ValueError(f"the model has {extra}, which a {type(model).__name__} with its config would not load")
    return tensors


def _pieces(model: Any, key: str, matrix: Matrix, name: str, pair: tuple[Tensor, ...]) -> Iterator[tuple[str, Tensor]]:
    if matrix.expert is not None:
        pair = tuple(each[matrix.expert] for each in pair)
        if name == "gate_up_proj" and matrix.part != name:
            pair = tuple(each.chunk(2)[matrix.part == "up_proj"] for each in pair)
    return stored.tensors(model, key, matrix, pair)


def save_model(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a transformers model from ``quantize_model`` or ``load_model`` to a folder that is new or empty.

    The format is compressed-tensors, or for gpt-oss its own. A tokenizer is saved by its own ``save_pretrained``.
    """
    if not isinstance(model, transformers().PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model. Others have state_dict")
    files.check_unused(target := Path(folder).expanduser())
    modules = dict(model.named_modules(remove_duplicate=False))
    holders = {name: each for name, each in modules.items() if isinstance(each, MXLinear)}
    holders |= {name[:-3]: each for name, each in modules.items() if isinstance(each, experts.MXExperts)}
    if not holders:
        raise ValueError("the model has no MX layers; call quantize_model first, or use save_pretrained")
    if absent := next((name for name, x in (*model.named_parameters(), *model.named_buffers()) if x.is_meta), None):
        raise ValueError(f"{absent} is on the meta device; a model that is offloaded or not loaded cannot be saved")

    names = Names(skeleton(type(model), model.config))
    matrices, replaced = {}, set()
    for layer in holders:
        module = names.model.get_submodule(layer)
        if selection.is_experts(module) and (reason := stored.unfit_experts(names.model, module)):
            raise ValueError(f"{layer} cannot be saved: {reason}")
        parts = selection.projections(module) if selection.is_experts(module) else ["weight"]
        matrices[layer] = {part: _matrices(names, f"{layer}.{part}") for part in parts}
        replaced |= {f"{layer}.{each}" for part in parts for each in (part, f"{part}_bias")}
    plain = names.reverted(_plain(model, names, replaced))
    left = {key: names.parameter(key) for key, each in plain.items() if each.dim() > 1}
    scheme = stored.quantization_config(names.model, {name: each.weights for name, each in holders.items()}, left)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from plain.items()
        for layer, holder in holders.items():
            module = modules[layer]
            held: Any = {"weight": tuple(holder._saved().values())} if holder is module else experts.detached(module)
            for part, value in held.items():
                if isinstance(value, Tensor):
                    yield from names.reverted({f"{layer}.{part}": value}).items()
                for key, matrix in matrices[layer].get(part, {}).items():
                    yield from _pieces(names.model, key, matrix, part, value)

    with files.staged(target) as stage:
        files.write_tensors(stage, tensors())
        if model.can_generate():
            model.generation_config.to_json_file(stage / "generation_config.json")
        config = names.model.config
        config.architectures = [type(model).__name__]
        for each in (config, *(getattr(config, name) for name in config.sub_configs)):
            if each is not None:
                each.dtype = model.dtype
        files.write_json(stage / files.CONFIG, json.loads(config.to_json_string()) | {"quantization_config": scheme})

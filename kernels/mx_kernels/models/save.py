"""Writes a transformers model that has MX layers as a checkpoint."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mx_kernels.linear import MXLinear
from mx_kernels.models import experts, families, files, output, selection, stored, writer
from mx_kernels.models.checkpoint import FP8_CACHE, UNREAD
from mx_kernels.models.fp8 import Format, Fp8, Held, like
from mx_kernels.models.names import Matrix, Names, skeleton, transformers
from mx_kernels.models.writer import Entry


def _known_class(model: Any) -> Any:
    """The model's class or its nearest base that transformers has, since no reader could find another."""
    library = transformers()
    for each in type(model).__mro__:
        is_model = issubclass(each, library.PreTrainedModel) and not each.__name__.endswith("PreTrainedModel")
        if is_model and getattr(library, each.__name__, None) is each:
            return each
    raise TypeError(f"model is a {type(model).__name__}, which is none of transformers' own models; use its state_dict")


def _matrices(names: Names, name: str) -> dict[str, Matrix]:
    """The keys that the family's checkpoints have for one of the model's matrices or stacks."""
    shapes = {key: tuple(each.shape) for key, each in names.keys(name).items()}
    if len(found := names.matrices(shapes)) < len(shapes):
        raise ValueError(
            f"{name} cannot be saved as MX, since {type(names.model).__name__}'s checkpoints rearrange it; leave it "
            "with quantize_model's ignore"
        )
    return found


def _parts(names: Names, layer: str, holder: Any) -> list[str]:
    """The skeleton's parameters that an MX layer stands for."""
    if isinstance(holder, MXLinear):
        parts, shape = ["weight"], (holder.out_features, holder.in_features)
        fits = getattr(names.tensors.get(f"{layer}.weight"), "shape", None) == shape
    elif fits := f"{layer}.down_proj" in names.tensors:
        if reason := stored.unfit_experts(names.model, module := names.model.get_submodule(layer)):
            raise ValueError(f"{layer} cannot be saved: {reason}")
        parts = list(shapes := selection.projections(module))
        fits = shapes["down_proj"] == (len(holder.down), holder.hidden, holder.intermediate)
    if not fits:
        raise ValueError(f"the model has {layer}, and its config implies no layer of that name and shape")
    return parts


def _plain(model: nn.Module, names: Names, replaced: set[str]) -> dict[str, Tensor]:
    """The tensors that are not MX, by the model's names. Of those that the config ties, only the first is kept."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for name, expected in names.tensors.items():
        if name not in replaced and (name not in own or own[name].shape != expected.shape):
            raise ValueError(f"the model has no {name} of shape {list(expected.shape)}, which its config implies")
    if extra := next((name for name, _ in model.named_parameters() if name not in names.tensors), None):
        raise ValueError(f"the model has {extra}, which a {type(model).__name__} with its config would not load")
    ties = names.ties()
    all_hold = all(own.get(name) is own.get(group[0]) for group in ties for name in group)
    skipped = replaced | {name for group in ties for name in group[1:] if all_hold}
    return {name: families.as_loaded(model, name, own[name].detach()) for name in names.tensors if name not in skipped}


def _piece(matrix: Matrix, part: str, held: Held) -> Held:
    if matrix.expert is not None:
        held = like(held, (each[matrix.expert] for each in held))
        if part == "gate_up_proj" and matrix.part != part:
            held = like(held, (each.chunk(2)[matrix.part == "up_proj"] for each in held))
    return held


def _format(holder: Any) -> Format:
    if holder.weights != "fp8":
        return holder.weights
    payload, scales, *_ = holder._form().values()
    return Fp8.of(payload, scales, holder.block).scaling


def _held(layer: MXLinear) -> Held:
    tensors = tuple(layer._saved().values())
    return Fp8.of(tensors[0], tensors[1], layer.block) if layer.weights == "fp8" else tensors


def _config(model: Any, names: Names) -> dict[str, Any]:
    config = names.model.config
    config.architectures = [type(names.model).__name__]
    for each in (config, *(getattr(config, name) for name in config.sub_configs)):
        if each is not None:
            each.dtype = model.dtype
    content = json.loads(config.to_json_string())
    content.pop("auto_map", None)  # It names code that the model did not come from, and that the folder will not have.
    return content


def save_model(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a transformers model from ``quantize_model`` or ``load_model`` to a folder that is new or empty.

    The format is compressed-tensors, or for gpt-oss its own. A tokenizer is saved by its own ``save_pretrained``.
    """
    if not isinstance(model, transformers().PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; expected a transformers model. Others have state_dict")
    output.check_unused(target := Path(folder).expanduser())
    modules = dict(model.named_modules(remove_duplicate=False))
    holders = {name: each for name, each in modules.items() if isinstance(each, MXLinear)}
    holders |= {name[:-3]: each for name, each in modules.items() if isinstance(each, experts.MXExperts)}
    if not holders:
        raise ValueError("the model has no MX layers; call quantize_model first, or use save_pretrained")
    if absent := next((name for name, x in (*model.named_parameters(), *model.named_buffers()) if x.is_meta), None):
        raise ValueError(f"{absent} is on the meta device; a model that is offloaded or not loaded cannot be saved")

    names = Names(skeleton(_known_class(model), model.config), getattr(model, "_weight_conversions", None) or ())
    entries, replaced = {}, set()
    places: dict[str, tuple[str, str, Matrix | None]] = {}
    for layer, holder in holders.items():
        for part in _parts(names, layer, holder):
            replaced |= {name := f"{layer}.{part}", f"{name}_bias"}
            for key, matrix in _matrices(names, name).items():
                shape = (matrix.shape[0], *matrix.shape[:0:-1]) if matrix.transposed else matrix.shape
                entries[key], places[key] = Entry(shape, _format(holder)), (layer, part, matrix)
            for key, bias in names.keys(f"{name}_bias").items() if f"{name}_bias" in names.tensors else ():
                entries[key], places[key] = Entry(tuple(bias.shape)), (layer, f"{part}_bias", None)
    given: dict[str, Any] = names.reverted(_plain(model, names, replaced)) | getattr(model, UNREAD, {})
    for key, each in given.items():
        is_plain = isinstance(each, Tensor)
        entries[key] = Entry(tuple(each.shape)) if is_plain else Entry(stored.shape_of(each), stored.format_of(each))

    @functools.lru_cache(maxsize=1)
    def held_by(layer: str) -> dict[str, Any]:
        module = modules[layer]
        return {"weight": _held(module)} if module is holders[layer] else experts.detached(module)

    def read(key: str) -> Any:
        if key in given:
            return given[key]
        layer, part, matrix = places[key]
        return _piece(matrix, part, held_by(layer)[part]) if matrix else held_by(layer)[part]

    def add_files(stage: Path) -> None:
        if model.can_generate():
            model.generation_config.to_json_file(stage / files.GENERATION)

    contents = writer.Contents("the model", _config(model, names), entries, read, getattr(model, FP8_CACHE, False))
    writer.write(target, names, contents, add_files)

"""Checks that a checkpoint's tensors are those that its config implies, without reading their values."""

import math
import re
from collections import Counter
from typing import Any

import torch

from mx_kernels.models import files, selection
from mx_kernels.models.names import Matrix, Names, skeleton

Shapes = dict[str, tuple[int, ...]]


def _mismatch(key: str, shape: Any, expected: Any) -> ValueError:
    return ValueError(f"{key} has shape {list(shape)}, but {files.CONFIG} implies {list(expected)}")


def check_once(matrices: dict[str, Matrix]) -> None:
    """Several spellings of a key lead to one layer, and loaders differ in which of them they keep."""
    first: dict[tuple[object, ...], str] = {}
    for key, matrix in matrices.items():
        if (other := first.setdefault((matrix.layer, matrix.part, matrix.expert), key)) != key:
            raise ValueError(f"{other} and {key} are two weights for {matrix.layer}")


def _filled(origin: object, names: Names, shapes: Shapes, matrices: dict[str, Matrix]) -> set[str]:
    """The model's tensors that ``matrices`` fill."""
    held: Counter[str] = Counter()
    for key, matrix in matrices.items():
        *count, n, k = matrix.shape
        if shapes[key] != (expected := (*count, k, n) if matrix.transposed else matrix.shape):
            raise _mismatch(key, shapes[key], expected)
        part = matrix.part
        if matrix.expert is not None:
            part = list(selection.projections(names.model.get_submodule(matrix.layer)))[part == "down_proj"]
        held[f"{matrix.layer}.{part}"] += math.prod(matrix.shape)
    for name, size in held.items():
        if size != (wanted := names.tensors[name].numel()):
            raise ValueError(f"{origin} {'lacks' if size < wanted else 'repeats'} some of the experts of {name}")
    return set(held)


def _rearranged(origin: object, names: Names, shapes: Shapes) -> set[str]:
    """The model's tensors that transformers' own loader makes of these, on the meta device."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig
    from transformers.utils.logging import set_tqdm_hook

    model = skeleton(type(names.model), names.model.config)
    tensors = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    how = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=get_model_conversion_mapping(model))
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        report, *_ = convert_and_load_state_dict_in_model(model, tensors, how)
    finally:
        set_tqdm_hook(hook)
    for mismatch in sorted(report.mismatched_keys):
        raise _mismatch(*mismatch)
    for name in report.conversion_errors:
        raise ValueError(f"the tensors that {origin} has for {name} do not have the shapes that {files.CONFIG} implies")
    return names.tensors.keys() - report.missing_keys


def check(origin: object, names: Names, shapes: Shapes, matrices: dict[str, Matrix]) -> None:
    check_once(matrices)
    filled, converted = _filled(origin, names, shapes, matrices), {}
    for key, shape in shapes.items():
        if key in matrices or (name := names.parameter(key)) is None:
            continue
        if names.is_converted(key):
            converted[key] = shape
        elif shape != names.tensors[name].shape:
            raise _mismatch(key, shape, names.tensors[name].shape)
        else:
            filled.add(name)
    missing = names.tensors.keys() - filled - (_rearranged(origin, names, converted) if converted else set())
    missing -= {name for group in names.ties() if not missing.issuperset(group) for name in group}
    optional = names.model._keys_to_ignore_on_load_missing or ()
    if missing := {name for name in missing if not any(re.search(each, name) for each in optional)}:
        raise ValueError(f"{origin} lacks {', '.join(sorted(missing)[:5])}")

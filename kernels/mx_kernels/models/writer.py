"""The one way in which checkpoints are written. Its config follows from its tensors, or nothing is written."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mx_kernels.models import declaration, drafts, families, files, fit, kv_cache, output, selection, stacks, stored
from mx_kernels.models.fp8 import Format, Fp8, Held, Scaling
from mx_kernels.models.names import Matrix, Names, scale_sharers, skeleton_of
from mx_kernels.spec import formats, fp8

logger = logging.getLogger("mx_kernels")


class Entry(NamedTuple):
    """A tensor with the shape that it would have in an unquantized checkpoint, and the format to hold it in."""

    shape: tuple[int, ...]
    format: Format | None = None


class Contents(NamedTuple):
    origin: object
    """What messages call the source."""
    config: dict[str, Any]
    entries: dict[str, Entry]
    """By the keys of an unquantized checkpoint, in the order of writing."""
    read: Callable[[str], Any]
    """Gives a key's tensor, or its bytes and scales if its entry has a format."""
    asks_for_fp8_cache: bool
    """Whether the source does. If not, its KV cache's scales are kept but not declared, so vLLM's default stays."""


def scale_group(matrix: Matrix) -> tuple[object, ...]:
    """The same for matrices that vLLM joins, and for which it keeps one of NVFP4's global scales."""
    return scale_sharers(matrix.layer), matrix.expert, matrix.part == "down_proj"


def _has_broken_tie(names: Names, contents: Contents) -> bool:
    """Whether two modules that the config ties have different weights."""
    keys = {names.parameter(key): key for key in contents.entries}
    for group in names.ties():
        modules = {names.model.get_submodule(name.rpartition(".")[0]): keys[name] for name in group if name in keys}
        if len(modules) > 1:
            if any(contents.entries[key].format for key in modules.values()):
                return True
            first, *rest = map(contents.read, modules.values())
            if not all(torch.equal(first, each) for each in rest):
                return True
    return False


def _config(names: Names, contents: Contents) -> dict[str, Any]:
    """The source's config, less what the tensors do not bear out."""
    config = copy.deepcopy(contents.config)
    config.pop(files.NAMED_WEIGHTS, None)
    for level in drafts.levels(config):
        for name in files.QUANTIZATION:
            level.pop(name, None)
    config["architectures"] = config.get("architectures") or [type(names.model).__name__]
    if _has_broken_tie(names, contents):
        for level in drafts.levels(config):
            level["tie_word_embeddings"] = False
    declared = drafts.numbers(config)
    if declared and not any(drafts.is_draft(key, declared) for key in contents.entries):
        logger.warning("%s declares a draft layer and holds none, so the new config declares none", contents.origin)
        drafts.undeclare(config)
    return config


def _misreadings(names: Names, entries: dict[str, Entry], matrices: dict[str, Matrix]) -> Iterator[str]:
    """What transformers gets wrong in any compressed-tensors checkpoint with such tensors."""
    held = {key: each for key, each in matrices.items() if entries[key].format}
    key, matrix = next(((key, each) for key, each in held.items() if each.part != "weight"), ("", None))
    format = entries[key or next(iter(held))].format
    if matrix and names.parameter(stored.split(key, matrix, 0)[0] if matrix.expert is None else key) is None:
        yield f"has no rule for quantized {names.model.config.model_type} experts, and leaves them random"
    elif matrix and format == "mxfp8":
        yield "takes the scales of MXFP8 experts for plain factors"
    elif matrix and format == "nvfp4":
        yield "leaves out the global scales of NVFP4 experts"
    elif matrix and isinstance(format, Scaling) and format.block:
        yield "fails on FP8 experts with block scales"
    if cut := next((key for key in entries if names.pieces(key) > 1), None):
        yield f"fails on a tensor that it must cut up, such as {cut}"
    elif format in ("mxfp4", "nvfp4") and (
        plain := next((key for key in entries if key not in held and names.pieces(key)), None)
    ):
        yield f"fails on an unquantized tensor that it must rearrange, such as {plain}, beside 4-bit ones"


def _check_values(key: str, tensor: Tensor, is_weight: bool) -> None:
    """A buffer may hold integers, or an infinite bound."""
    if tensor.dtype not in (*formats.FLOAT_DTYPES, torch.float64):
        if is_weight:
            raise TypeError(f"{key} has dtype {tensor.dtype}; expected bfloat16, float16 or float32")
    elif tensor.numel():
        ends = torch.stack(tensor.aminmax())
        if ends.isnan().any() or (is_weight and ends.isinf().any()):
            raise ValueError(f"{key} holds NaN or Inf")


def _check_bytes(key: str, value: Held) -> None:
    if isinstance(value, Fp8):
        has_nan = any((each.view(torch.uint8) & 0x7F == 0x7F).any() for each in value.payload.split(1024))
    else:
        has_nan = len(value) == 2 and bool((value[1] == formats.NAN_SCALE).any())
    if has_nan:
        raise ValueError(f"{key} holds NaN or Inf")


def _why_not_fp8(names: Names, contents: Contents, matrices: dict[str, Matrix]) -> Iterator[tuple[str, str]]:
    """The FP8 matrices that compressed-tensors' readers would not take, though their own dialect's did."""
    model, declared = names.model, drafts.numbers(contents.config)
    keys = [key for key, each in contents.entries.items() if isinstance(each.format, Scaling)]
    plain = selection.sixteen_bit(model, [matrices[key].layer for key in keys if key in matrices])
    is_mixed = len({each.format for each in contents.entries.values()} - {None}) > 1
    for key in keys:
        if (matrix := matrices.get(key)) is None:
            if names.parameter(key) or not drafts.is_draft(key, declared) or families.is_plain_in_vllm(key):
                yield key, "it is not a linear layer or an expert that every loader takes quantized"
            elif is_mixed:
                yield key, "it is in a draft layer, whose format a config with several cannot name"
        elif matrix.layer in plain:
            yield key, plain[matrix.layer]
        elif stored.is_gpt_oss(model):
            yield key, "gpt-oss's format has no FP8"
        elif matrix.part != "weight" and (reason := stored.unfit_experts(model, model.get_submodule(matrix.layer))):
            yield key, reason


def _widened(names: Names, contents: Contents, matrices: dict[str, Matrix]) -> Contents:
    """With those in bfloat16."""
    reasons = dict(_why_not_fp8(names, contents, matrices))
    for reason, key in {reason: key for key, reason in reversed(reasons.items())}.items():
        logger.warning("%s and any like it are written in bfloat16, and not in FP8, since %s", key, reason)

    def read(key: str) -> Any:
        return contents.read(key).values(torch.bfloat16) if key in reasons else contents.read(key)

    entries = {key: Entry(each.shape) if key in reasons else each for key, each in contents.entries.items()}
    return contents._replace(entries=entries, read=read)


def _with_whole_cache(names: Names, contents: Contents) -> Contents:
    """With the KV cache's scales for every layer, or for none."""
    cache = {key for key in contents.entries if kv_cache.is_scale(names, key)}
    if cache and stored.is_gpt_oss(names.model):
        logger.warning("%s and any like it are not kept, since gpt-oss's format has no KV cache scales", min(cache))
        return contents._replace(entries={key: each for key, each in contents.entries.items() if key not in cache})
    added = kv_cache.defaults(names, {key: each.shape for key, each in contents.entries.items()})
    entries = contents.entries | {key: Entry(tuple(each.shape)) for key, each in added.items()}
    return contents._replace(entries=entries, read=lambda key: added[key] if key in added else contents.read(key))


def _is_published_transposed(names: Names, key: str, matrix: Matrix) -> bool:
    """Whether the family's checkpoints have a stack the other way. transformers goes by shape, and vLLM does not."""
    if len(matrix.shape) < 3 or matrix.transposed:
        return False
    count, n, k = matrix.shape
    is_told_apart = all(n != k for _, n, k in selection.projections(names.model.get_submodule(matrix.layer)).values())
    return is_told_apart and getattr(names.matrix(key, (count, k, n)), "transposed", False)


def _tensors(names: Names, contents: Contents, matrices: dict[str, Matrix]) -> Iterator[tuple[str, Tensor]]:
    model = names.model
    shared: dict[object, dict[object, str]] = defaultdict(dict)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, entry in contents.entries.items():
        value, name = contents.read(key), names.parameter(key)
        if entry.format:
            _check_bytes(key, value)
            if entry.format == "nvfp4" and key in matrices:
                shared[scale_group(matrices[key])][tuple(value[2].flatten().tolist())] = key
            yield from stored.tensors(model, key, matrices.get(key), value)
            continue
        if kv_cache.is_scale(names, key):
            value = fp8.check_scales(key, value)
        is_weight = name in parameters if name else key.endswith(".weight")
        _check_values(key, value, is_weight and (not name or parameters[name].is_floating_point()))
        if name and families.has_unrolled_experts(model.get_submodule(name.rpartition(".")[0])):
            yield from stacks.unrolled(key, value)
        else:
            yield key, value.mT if key in matrices and _is_published_transposed(names, key, matrices[key]) else value
    if unequal := next((list(each.values()) for each in shared.values() if len(each) > 1), None):
        logger.warning(
            "stock vLLM keeps one global scale for matrices that it joins, and those of %s differ",
            " and ".join(unequal),
        )


def write(
    target: Path,
    names: Names,
    contents: Contents,
    add_files: Callable[[Path], object],
    modes: tuple[int, int] = (0o777, 0o666),
) -> int:
    """Returns the tensors' size in bytes. ``modes`` are the widest for a new folder, and for its weights and config."""
    config = _config(names, contents)
    names = Names(skeleton_of(config, contents.origin))  # The model that a reader will build.
    shapes = {key: each.shape for key, each in contents.entries.items()}
    matrices = names.matrices(shapes)
    fit.check(contents.origin, names, shapes, matrices)
    contents = _widened(names, contents, matrices)
    if not any(each.format for each in contents.entries.values()):
        raise ValueError(f"{contents.origin} has no layer that a checkpoint can hold quantized")
    contents = _with_whole_cache(names, contents)
    cache = {key: each.shape for key, each in contents.entries.items() if kv_cache.is_scale(names, key)}
    held = {key: each.format for key, each in contents.entries.items() if len(each.shape) > 1 and key not in cache}
    config["quantization_config"] = declaration.quantization_config(names, config, held, matrices)
    if cache and contents.asks_for_fp8_cache:
        config["quantization_config"]["kv_cache_scheme"] = kv_cache.scheme(cache)
    for fault in () if stored.is_gpt_oss(names.model) else _misreadings(names, contents.entries, matrices):
        logger.warning("Read this checkpoint with load_model or vLLM: transformers 5.27 %s", fault)
    with output.staged(target, modes[0]) as stage:
        size = output.write_tensors(stage, _tensors(names, contents, matrices))
        files.write_json(stage / files.CONFIG, config)
        output.set_modes(stage, modes[1])
        add_files(stage)
    return size

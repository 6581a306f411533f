"""Quantizes a checkpoint into a new one, a tensor at a time, without ever holding the model."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from mx_kernels.models import (
    companions,
    declaration,
    dialects,
    drafts,
    files,
    fit,
    kv_cache,
    reader,
    selection,
    stored,
    writer,
)
from mx_kernels.models.fp8 import Format, Fp8, Held, Scaling
from mx_kernels.models.names import Matrix, Names, read_skeleton
from mx_kernels.models.output import check_unused
from mx_kernels.ops.functional import Stored, dequantize_stored, quantize_weight
from mx_kernels.spec import checks, formats, nvfp4

_PIECE = 1 << 22
_QUANTIZED = "is quantized already, and the input must be bfloat16, float16, float32 or FP8"


@dataclass
class Outcome:
    left: dict[str, str]
    """The reason for each layer that was not quantized."""
    errors: dict[str, float] = field(default_factory=dict)
    """The relative L2 error of each layer that was. A stack of experts is one layer."""
    other_files: list[str] = field(default_factory=list)
    """The source's files and folders that are not the model's, and were not copied."""
    other_tensors: list[str] = field(default_factory=list)
    """The keys that neither the model nor a draft layer has a place for. They were copied as they are."""
    bytes_before: int = 0
    bytes_after: int = 0


class _Source:
    """A checkpoint with 16-bit, 32-bit or FP8 weights, by the keys and the shapes of an unquantized one."""

    def __init__(self, folder: Path, names: Names, declared: list[Format]) -> None:
        source = files.Tensors(folder)
        self.paths, self.shapes = source.paths, source.shapes
        self.read: Callable[[str], Tensor | Fp8] = source.read
        self.scalings: dict[str, Scaling] = {}
        if not declared:
            return
        tensors, weights = reader.read(folder, names, declared)
        if not weights:
            raise ValueError(f"{folder} declares FP8 weights, and holds none with a scale")
        self.shapes = {key: tuple(each.shape) for key, each in tensors.items()}
        for key, held in weights.items():
            if not isinstance(held, Fp8):
                raise ValueError(f"{folder} {_QUANTIZED}, since {key} is {stored.format_of(held)}")
            self.shapes[key] = tuple((held.payload.mT if held.transposed else held.payload).shape)
            self.scalings[key] = held.scaling
        self.read = (tensors | weights).__getitem__  # type: ignore[assignment]

    def values(self, key: str) -> Tensor:
        """FP8's are in float32, so that they are rounded only once more."""
        return held.values(torch.float32) if isinstance(held := self.read(key), Fp8) else held


def _declared(folder: Path) -> list[Format]:
    """The formats of an FP8 checkpoint, or none for an unquantized one."""
    if not (scheme := files.quantization_config(folder)):
        return []
    try:
        declared = dialects.check_scheme(folder, scheme)
    except ValueError as problem:
        raise ValueError(f"{folder} {_QUANTIZED}: {problem}") from None
    if not any(isinstance(each, Scaling) for each in declared):
        raise ValueError(f"{folder} {_QUANTIZED}")
    return declared


def _left(names: Names, matrices: dict[str, Matrix], ignore: list[str], only_experts: bool) -> dict[str, str]:
    model = names.model
    aliases = defaultdict(list, {each[0]: each for each in selection.layers_of(model)})
    for key, matrix in matrices.items():
        aliases[matrix.layer].append(key.removesuffix(".weight") if matrix.part == "weight" else matrix.layer)
        if matrix.expert is not None:
            aliases[matrix.layer][-1] = key.rsplit(".", 3)[0]
    layers = [list(dict.fromkeys(each)) for each in aliases.values()]
    if complaint := selection.unmatched(ignore, [name for each in layers for name in each]):
        raise ValueError(complaint)
    found = selection.reasons(model, layers, ignore, functools.partial(stored.unfit_experts, model))
    parts: dict[str, int] = defaultdict(int)
    for matrix in matrices.values():
        parts[matrix.layer] += math.prod(matrix.shape)
    left = {}
    for name, *_ in layers:
        layer = model.get_submodule(name)
        if name in found:
            left[name] = found[name]
        elif only_experts and not selection.is_experts(layer):
            left[name] = "only experts were asked for"
        else:
            shapes = selection.projections(layer).values() if selection.is_experts(layer) else [layer.weight.shape]
            if parts[name] != sum(map(math.prod, shapes)):
                left[name] = "transformers rearranges its weight as it loads"
    quantized = [name for name, *_ in layers if name not in left]
    return left | {
        name: f"vLLM joins it with {other.rpartition('.')[2]}, which is left"
        for name, other in declaration.half_joined(quantized, left).items()
    }


def _global_scales(source: _Source, chosen: dict[str, Matrix]) -> Callable[[str, Tensor], Tensor]:
    """Gives NVFP4's global scale for a matrix, or those of a stack. Matrices that vLLM joins share one."""
    groups, found = defaultdict(list), {}
    for key, matrix in chosen.items():
        groups[writer.scale_group(matrix)].append(key)

    def scales_of(key: str, weight: Tensor) -> Tensor:
        if weight.dim() == 3:
            own = torch.stack([nvfp4.global_scale_for([(key, each)]) for each in weight])
            return own[:, None].expand(-1, 1 + (chosen[key].part == "gate_up_proj"))
        if (group := writer.scale_group(chosen[key])) not in found:
            found[group] = nvfp4.global_scale_for((x, weight if x == key else source.values(x)) for x in groups[group])
        return found[group]

    return scales_of


def _quantize(
    key: str, weight: Tensor, format: str, rounding: str, device: str, overall: Tensor | None
) -> tuple[Stored, Tensor]:
    """The bytes of ``[..., N, K]`` on the host, and the sums of squares of the error and of the weight."""
    checks.float_dtype(key, weight.dtype)
    payload, scales = formats.empty_quantized(weight, formats.weight_format(format), "row_major")
    squares, rows = torch.zeros(2, dtype=torch.float64), max(1, _PIECE // weight.shape[-1])
    stacks = [each.view(-1, *each.shape[-2:]) for each in (weight, payload, scales)]
    for index, matrices in enumerate(zip(*stacks, strict=True)):
        own = None if overall is None else torch.atleast_2d(overall)[index, 0]
        for piece, *outputs in zip(*(each.split(rows) for each in matrices), strict=True):
            piece = piece.to(device).contiguous()
            quantized = quantize_weight(piece, format, rounding, own)
            error = dequantize_stored(quantized, torch.float32).sub_(piece)
            squares += torch.stack([error.norm(dim=1), piece.float().norm(dim=1)]).double().square().sum(1).cpu()
            for output, result in zip(outputs, quantized[:2], strict=True):
                output.copy_(result)
    return (payload, scales) if overall is None else (payload, scales, overall), squares


def quantize_checkpoint(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    weights: str = "mxfp8",
    rounding: str = "even",
    *,
    ignore: Sequence[str] = (),
    only_experts: bool = False,
    device: str = "cpu",
    revision: str | None = None,
) -> Outcome:
    """What ``mx-fusion quantize`` does."""
    formats.weight_format(weights)
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    check_unused(target := Path(output).expanduser())
    folder = files.folder_of(checkpoint, revision, weights=False)
    names = Names(read_skeleton(folder))
    declared = _declared(folder)
    folder = files.fetch(checkpoint, revision, lambda found: [*files.weight_names(found), *companions.patterns(found)])
    config, beside = files.read_json(folder / files.CONFIG), companions.own(folder)
    source = _Source(folder, names, declared)
    matrices = names.matrices(source.shapes)
    outcome = Outcome(_left(names, matrices, list(ignore), only_experts))
    chosen = {key: matrix for key, matrix in matrices.items() if matrix.layer not in outcome.left}
    if not chosen:
        fit.check(checkpoint, names, source.shapes, matrices)
        causes = "; ".join(f"{name}: {why}" for why, name in {why: x for x, why in outcome.left.items()}.items())
        raise ValueError(f"{checkpoint} has no {'experts' if only_experts else 'layer'} to quantize ({causes})")
    outcome.other_files = companions.others(checkpoint, folder, [folder / files.CONFIG, *source.paths, *beside])
    unknown = (key for key in source.shapes if not (key in matrices or names.parameter(key) or names.is_dropped(key)))
    unknown = (key for key in unknown if not kv_cache.is_scale(names, key))
    outcome.other_tensors = [key for key in unknown if not drafts.is_draft(key, drafts.numbers(config))]
    asks_for_fp8_cache = dialects.asks_for_fp8_cache(files.quantization_config(folder) or {})
    scales_of = _global_scales(source, chosen)
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    unread = set(source.shapes)

    def read(key: str) -> Tensor | Held:
        given = source.read(key)
        if key in unread:
            unread.remove(key)
            outcome.bytes_before += sum(each.nbytes for each in (given if isinstance(given, Fp8) else [given]))
            progress.update(math.prod(source.shapes[key]))
        if (matrix := chosen.get(key)) is None:
            return given
        tensor = source.values(key) if isinstance(given, Fp8) else given
        weight = tensor.mT if matrix.transposed else tensor
        overall = scales_of(key, weight) if weights == "nvfp4" else None
        quantized, sums = _quantize(key, weight, weights, rounding, device, overall)
        squares[matrix.layer] += sums
        return quantized

    held = source.scalings | dict.fromkeys(chosen, weights)
    entries = {key: writer.Entry(shape, held.get(key)) for key, shape in source.shapes.items()}
    total = sum(map(math.prod, source.shapes.values()))
    with tqdm(total=total, desc="Quantizing", unit=" weights", unit_scale=True, mininterval=1, delay=1) as progress:
        outcome.bytes_after = writer.write(
            target,
            names,
            writer.Contents(checkpoint, config, entries, read, asks_for_fp8_cache),
            functools.partial(companions.copy, beside, folder),
            (folder.stat().st_mode & 0o777, (folder / files.CONFIG).stat().st_mode),
        )
    outcome.errors = {layer: (error / size).nan_to_num().sqrt().item() for layer, (error, size) in squares.items()}
    return outcome

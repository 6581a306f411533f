"""Quantizes a checkpoint into a new one, a tensor at a time, without ever holding the model."""

import functools
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from mx_kernels.models import files, selection, stored
from mx_kernels.models.names import EXPERT_NAMES, JOINED, Matrix, Names, joined_in, read_skeleton
from mx_kernels.ops.functional import Stored, dequantize_stored, quantize_weight
from mx_kernels.spec import checks, formats, nvfp4

logger = logging.getLogger("mx_kernels")

_PIECE = 1 << 22


@dataclass
class Outcome:
    left: dict[str, str]
    """The reason for each layer that was not quantized."""
    errors: dict[str, float] = field(default_factory=dict)
    """The relative L2 error of each layer that was. A stack of experts is one layer."""
    bytes_before: int = 0
    bytes_after: int = 0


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
    found = selection.reasons(model, layers, ignore, False, functools.partial(stored.unfit_experts, model))
    parts: dict[str, int] = defaultdict(int)
    for matrix in matrices.values():
        parts[matrix.layer] += math.prod(matrix.shape)
    left, towers = {}, stored.towers(model)
    for name, *_ in layers:
        layer = model.get_submodule(name)
        if any(f"{name}.".startswith(f"{tower}.") for tower in towers):
            left[name] = "it is outside the language model"
        elif name in found:
            left[name] = found[name]
        elif only_experts and not selection.is_experts(layer):
            left[name] = "only experts were asked for"
        else:
            shapes = selection.projections(layer).values() if selection.is_experts(layer) else [layer.weight.shape]
            if parts[name] != sum(map(math.prod, shapes)):
                left[name] = "transformers rearranges its weight as it loads"
    return left


def _check_complete(folder: Path, names: Names, shapes: dict[str, tuple[int, ...]], found: dict[str, Matrix]) -> None:
    """Refuses weights that are at odds with the config, before any time is spent on them."""
    held: dict[tuple[str, bool], int] = defaultdict(int)
    for key, matrix in found.items():
        *count, n, k = matrix.shape
        if shapes[key] != (expected := (*count, k, n) if matrix.transposed else matrix.shape):
            raise ValueError(f"{key} has shape {list(shapes[key])}, but {files.CONFIG} implies {list(expected)}")
        if matrix.expert is not None:
            held[matrix.layer, matrix.part == "down_proj"] += n * k
    for (layer, is_down), size in held.items():
        part, shape = list(selection.projections(names.model.get_submodule(layer)).items())[is_down]
        if size != math.prod(shape):
            raise ValueError(f"{folder} lacks some of the experts of {layer}.{part}")
    present = {names.parameter(key) for key in shapes} | {
        matrix.layer for matrix in found.values() if not matrix.native
    }
    owners: dict[int, set[str]] = defaultdict(set)
    for name, parameter in names.model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] |= {name, name.rpartition(".")[0]}
    for name, parameter in names.model.named_parameters():
        if not owners[id(parameter)] & present and not names.is_cut(name):
            raise ValueError(f"{folder} lacks {name}")


def _warn(names: Names, chosen: dict[str, Matrix], left: dict[str, str], expert_names: Sequence[str]) -> None:
    """Says which loaders will not take the result."""
    for matrix in chosen.values():
        parent, _, name = matrix.layer.rpartition(".")
        others = [f"{parent}.{each}" for group in JOINED.values() if name in group for each in group]
        if other := next((each for each in others if each in left), None):
            logger.warning(
                "vLLM will refuse this checkpoint: it joins %s with %s, which is not MX", matrix.layer, other
            )
            break
    key, stack = next(((key, each) for key, each in chosen.items() if len(each.shape) == 3), ("", None))
    if stack and not stored.is_gpt_oss(names.model):
        written = stored.split(key, stack, 0, expert_names)[0]
        if tuple(expert_names) != EXPERT_NAMES:
            logger.warning("vLLM 0.35 skips keys such as %s with no error; this checkpoint is for 0.26", written)
        if names.parameter(written) is None:
            logger.warning(
                "transformers has no rule that loads %s experts from keys such as %s, and would leave them random",
                names.model.config.model_type,
                written,
            )


def _global_scales(source: files.Tensors, chosen: dict[str, Matrix]) -> Callable[[str, Tensor], Tensor]:
    """Gives NVFP4's global scale for a matrix, or those of a stack. Matrices that vLLM joins share one."""

    def group_of(matrix: Matrix) -> tuple[object, ...]:
        return joined_in(matrix.layer), matrix.expert, matrix.part == "down_proj"

    groups, found = defaultdict(list), {}
    for key, matrix in chosen.items():
        groups[group_of(matrix)].append(key)

    def scales_of(key: str, weight: Tensor) -> Tensor:
        if weight.dim() == 3:
            own = torch.stack([nvfp4.global_scale_for([(key, each)]) for each in weight])
            return own[:, None].expand(-1, 1 + (chosen[key].part == "gate_up_proj"))
        if (group := group_of(chosen[key])) not in found:
            found[group] = nvfp4.global_scale_for((x, weight if x == key else source.read(x)) for x in groups[group])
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
    if overall is not None:
        return (payload, scales, overall), squares
    if (scales == formats.NAN_SCALE).any():
        raise ValueError(f"{key} holds NaN or Inf")
    return (payload, scales), squares


def quantize_checkpoint(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    weights: str = "mxfp8",
    rounding: str = "even",
    *,
    ignore: Sequence[str] = (),
    only_experts: bool = False,
    expert_names: Sequence[str] = EXPERT_NAMES,
    device: str = "cpu",
    revision: str | None = None,
) -> Outcome:
    """What ``mx-fusion quantize`` does. ``expert_names`` name the matrices of experts that were stored stacked."""
    formats.weight_format(weights)
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    files.check_unused(target := Path(output).expanduser())
    folder = files.folder_of(checkpoint, revision, weights=False)
    config: dict[str, Any] = files.read_json(folder / files.CONFIG)
    names = Names(model := read_skeleton(folder))
    if files.quantization_config(folder):
        raise ValueError(f"{checkpoint} is quantized already; start from its bfloat16, float16 or float32 original")
    source = files.Tensors(folder := files.folder_of(checkpoint, revision))
    matrices = {key: found for key, shape in source.shapes.items() if (found := names.matrix(key, shape))}
    _check_complete(folder, names, source.shapes, matrices)
    outcome = Outcome(_left(names, matrices, list(ignore), only_experts))
    chosen = {key: matrix for key, matrix in matrices.items() if matrix.layer not in outcome.left}
    if not chosen:
        causes = "; ".join(f"{name}: {why}" for why, name in {why: x for x, why in outcome.left.items()}.items())
        raise ValueError(f"{checkpoint} has no {'experts' if only_experts else 'layer'} to quantize ({causes})")
    plain = {key: names.parameter(key) for key, shape in source.shapes.items() if len(shape) > 1 and key not in chosen}
    layers = {matrix.layer: weights for matrix in chosen.values()}
    config["quantization_config"] = stored.quantization_config(model, layers, plain)
    if unknown := [key for key, name in plain.items() if not (name or key in matrices or names.is_dropped(key))]:
        logger.warning("%s and %d more are not in the model; they are copied as they are", unknown[0], len(unknown) - 1)
    _warn(names, chosen, outcome.left, expert_names)
    if weights == "nvfp4" and any(each.part != "weight" for each in chosen.values()):
        logger.warning("transformers 5.27 leaves out the global scales of NVFP4 experts; load these with load_model")
    scales_of = _global_scales(source, chosen)
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def converted() -> Iterator[tuple[str, Tensor]]:
        total = sum(map(math.prod, source.shapes.values()))
        with tqdm(total=total, desc="Quantizing", unit=" weights", unit_scale=True, mininterval=1) as progress:
            for key, tensor in source:
                outcome.bytes_before += tensor.nbytes
                if matrix := chosen.get(key):
                    weight = tensor.mT if matrix.transposed else tensor
                    overall = scales_of(key, weight) if weights == "nvfp4" else None
                    quantized, sums = _quantize(key, weight, weights, rounding, device, overall)
                    squares[matrix.layer] += sums
                    yield from stored.tensors(model, key, matrix, quantized, expert_names)
                else:
                    yield key, tensor
                progress.update(tensor.numel())

    with files.staged(target) as stage:
        files.copy_companions(folder, stage)
        outcome.bytes_after = files.write_tensors(stage, converted())
        files.write_json(stage / files.CONFIG, config)
    outcome.errors = {layer: (error / size).nan_to_num().sqrt().item() for layer, (error, size) in squares.items()}
    return outcome

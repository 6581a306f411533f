"""Reads and checks the scales of FP8 linear layers and experts, and brings them into a form that the kernels take."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from fusion_passes.integrations.vllm import compat
from fusion_passes.schemes import FP8_BLOCK, Scheme
from mx_kernels.spec import fp8
from mx_kernels.spec.formats import BLOCK, MXFP8, ceil_div

OF_BLOCKS = "weight_scale_inv"
"""DeepSeek's name for the scales of blocks. They multiply, as all others do."""
_STORED_NAMES = "weight_scale", OF_BLOCKS, "scale"


@functools.cache
def _decoding(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def decoding(layer: Any, param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.dtype == torch.uint8:
            loaded_weight = loaded_weight.view(torch.float8_e8m0fnu).to(param.dtype)
        return load(layer, param, loaded_weight, *args, **kwargs)

    return decoding


def decode_bytes(layer: Any) -> None:
    """Has a new layer read scales that arrive as bytes as E8M0. vLLM would copy the byte for 2^-7 as 120.0.

    Some checkpoints store them so, and DeepSeek V4's loaders turn every expert's E8M0 scales to bytes, as MXFP4 needs.
    """
    for name, scales in layer.named_parameters(recurse=False):
        load = getattr(scales, "weight_loader", None)
        if "weight_scale" in name and scales.is_floating_point() and isinstance(load, MethodType):
            scales.weight_loader = MethodType(_decoding(load.__func__), load.__self__)  # A reload binds it anew.


def _read(layer: Any, matrix: str, scheme: Scheme, is_dummy: bool) -> Tensor:
    """``matrix`` begins the names of the parameters. From here on, the scales are also its ``weight_scale``."""
    name = matrix + (OF_BLOCKS if scheme.block and hasattr(layer, matrix + OF_BLOCKS) else "weight_scale")
    layer.register_parameter(f"{matrix}weight_scale", getattr(layer, name))
    return fp8.check_scales(f"{compat.name_of(layer)}.{name}", getattr(layer, name).data, is_dummy)


def _powers_of_two(layer: Any, scheme: Scheme, is_dummy: bool) -> bool | None:
    """None leaves it to the values. Later weights must keep the first ones' format, for the graphs that read them."""
    if hasattr(layer, "mx_kernel_format"):
        return layer.mx_kernel_format == MXFP8.name
    return None if scheme.powers_of_two and not is_dummy else scheme.powers_of_two


def of_linear(layer: Any, scheme: Scheme, is_dummy: bool) -> dict[str, Any]:
    """Arguments of ``prepare_in_layout``. Projections that are stored apart have their own scales or rows of blocks."""
    scales = _read(layer, "", scheme, is_dummy)
    if scheme.block:
        grid = scales.reshape(len(scales), -1)  # ModelOpt's have four dimensions.
        rows = sum(ceil_div(width, scheme.block[0]) for width in layer.logical_widths)
        widths = layer.logical_widths if hasattr(layer, "mx_is_stored_apart") and rows == len(grid) else None
        powers_of_two = _powers_of_two(layer, scheme, is_dummy)
        return {"scales": grid, "block": scheme.block, "widths": widths, "powers_of_two": powers_of_two}
    by_projection = 1 < scales.numel() == len(layer.logical_widths)
    return {"scales": scales.flatten(), "widths": layer.logical_widths if by_projection else None}


def _rolled(tensor: Tensor, count: int, dim: int, parts: int = 1) -> Tensor:
    """Moves the first ``count`` entries of each of a dimension's ``parts`` to its end."""
    raw = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return raw.unflatten(dim, (parts, -1)).roll(-count, dim + 1).flatten(dim, dim + 1).view(tensor.dtype)


def of_experts(layer: Any, scheme: Scheme, given: dict[str, Any], is_dummy: bool) -> dict[str, Any]:
    """The arguments of ``prepare_in_layout`` that are added to those ``given``, or replace them.

    Where a rank's share cuts a block, vLLM repeats the scales on a finer grid. The kernels need the checkpoint's runs
    of columns back. So a share that begins inside a block has that part moved to its end, in the rows of gate and up
    and in the columns of down alike, which leaves the experts' results as they are.
    """
    first, second = (_read(layer, matrix, scheme, is_dummy) for matrix in ("w13_", "w2_"))
    if not scheme.block:
        return {"gate_up_scales": first, "down_scales": second}
    rows, fine = compat.loaded_block(compat.method_of_experts(layer))
    columns, moe = scheme.block[1], layer.moe_config
    found: dict[str, Any] = {"block": (rows, columns), "powers_of_two": _powers_of_two(layer, scheme, is_dummy)}
    if fine != columns and (cut := -moe.tp_rank * moe.intermediate_size_per_partition % columns):
        parts = 1 + given["gated"]
        found |= {name: _rolled(given[name], cut, 1, parts) for name in ("gate_up", "gate_up_bias") if name in given}
        found["down"] = _rolled(given["down"], cut, 2)
        first, second = _rolled(first, cut // rows, 1, parts), _rolled(second, cut // fine, 2)
    step = columns // fine
    return found | {"gate_up_scales": first[..., ::step].contiguous(), "down_scales": second[..., ::step].contiguous()}


def _check_shape(name: str, scales: torch.Size, payload: torch.Size, blocks: set[tuple[int, int]]) -> None:
    """A matrix that is stored joined, such as ``qkv_proj``, may have rows of scales for each of its parts."""
    (n, k), sizes = payload, [size for size in scales if size != 1]
    is_joined = name.split(".")[-2] in compat.JOINED
    grids = sorted([ceil_div(n, rows), ceil_div(k, columns)] for rows, columns in blocks)
    given = list(scales[::2] if len(scales) == 4 else scales)  # ModelOpt's have four dimensions.
    fits = (given == grid or (is_joined and given[1:] == grid[1:]) for grid in grids)
    if sizes not in ([], [n]) and not any(fits):
        raise ValueError(
            f"{name} has shape {list(scales)}; a weight of {[n, k]} takes one scale, one for each row, or "
            f"{' or '.join(map(str, grids))} for its blocks"
        )


class Checked:
    """A checkpoint's tensors. vLLM would cut scales that are too many, and fails on others without naming them."""

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], declared: Iterable[Scheme], layers: list[Any]) -> None:
        """Only matrices that are named like those of the ``layers`` are held to a shape."""
        self.tensors, self.projections = iter(tensors), set[str]()
        self.joining: dict[str, list[Any]] = defaultdict(list)
        for layer in layers:
            self.projections |= (names := compat.projection_names(layer))
            for name in names - {compat.name_of(layer).rpartition(".")[2]}:
                self.joining[name].append(layer)
        self.blocks = {FP8_BLOCK, *(each.block for each in declared if each.block)}
        self.seen: dict[str, dict[str, Any]] = defaultdict(dict)
        self.loading: str | None = None

    def __iter__(self) -> "Checked":
        return self

    def __next__(self) -> tuple[str, Tensor]:
        self.loading = None
        name, tensor = next(self.tensors)
        stem, _, last = name.rpartition(".")
        if (projection := stem.rpartition(".")[2]) in self.projections:
            for layer in self.joining.pop(projection, ()):
                layer.mx_is_stored_apart = True
            seen = self.seen[stem]
            if last == "weight" and tensor.dtype == MXFP8.dtype and tensor.dim() == 2:
                seen["payload"] = tensor.shape
            elif last in _STORED_NAMES:  # Bytes may be the scales of an MXFP8 layer, whose payload looks the same.
                seen["scales"] = name, tensor.shape, self.blocks | ({(1, BLOCK)} if tensor.itemsize == 1 else set())
            if len(seen) == 2:
                (scales_name, shape, blocks), payload = seen.pop("scales"), seen.pop("payload")
                _check_shape(scales_name, shape, payload, blocks)
        self.loading = f"{name}, of shape {list(tensor.shape)}"
        return name, tensor

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if self.loading is None or isinstance(error, torch.OutOfMemoryError):
                raise
            cause = str(error) or "its layer needs another shape"
            raise ValueError(f"vLLM could not load {self.loading}: {cause}") from error

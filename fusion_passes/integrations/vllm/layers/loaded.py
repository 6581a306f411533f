"""Fails a load that leaves a tensor unfilled. In a quantized model, vLLM would serve whatever the memory held.

Before a load, the weights and scales of our layers are filled with a mark: NaN, or for FP4, which has none, zeros of
alternating sign. A mark that outlasts the load shows a missing tensor, shard or expert, or one that was too small.
The model's 16-bit tensors are checked by name, as vLLM does in a model that is not quantized.
"""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import fp8_scales, nvfp4_scales
from fusion_passes.integrations.vllm.layers.moe_kernel import is_interleaved
from fusion_passes.schemes import Refusal
from mx_kernels.spec.formats import ceil_div

_NAN_BYTE, _FP4_ZEROS = 0xFF, 0x80
_GLOBAL_SCALES = nvfp4_scales.MULTIPLIER, nvfp4_scales.DIVISOR
_MARKED = {
    *(
        matrix + each
        for matrix in ("", "w13_", "w2_")
        for each in ("weight", "weight_packed", "weight_scale", fp8_scales.OF_BLOCKS, *_GLOBAL_SCALES)
    ),
    "w13_bias",
    "w2_bias",
}


def _mark_of(layer: Any, name: str, tensor: Tensor) -> float:
    if tensor.itemsize > 1:
        return torch.nan
    return _NAN_BYTE if "scale" in name or layer.mx_format in ("mxfp8", "fp8") else _FP4_ZEROS


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.data.view(torch.uint8) if tensor.itemsize == 1 else tensor.data


def _mark(layer: Any, is_loaded: Callable[[str, Tensor], bool]) -> None:
    """vLLM itself checks the tensors of a layer that it quantizes for a second time."""
    if not hasattr(layer, "mx_format") or compat.is_requantized(layer):
        return
    held = layer.named_parameters(recurse=False)
    marked = {name: each for name, each in held if name in _MARKED and not each.is_meta and is_loaded(name, each)}
    for name, each in marked.items():
        _comparable(each).fill_(_mark_of(layer, name, each))
    layer.mx_marked = list(marked)


def _is(tensor: Tensor, mark: float) -> Tensor:
    return tensor == mark if tensor.itemsize == 1 else tensor.isnan()


def _unfilled(matrices: Tensor, mark: float) -> Tensor:
    """For each row of ``[..., rows, columns]``, whether a mark is left. A single FP4 byte may equal it by chance."""
    if mark != _FP4_ZEROS:
        return _is(matrices.amax(-1), mark)
    rows, last_blocks = (torch.aminmax(each, dim=-1) for each in (matrices, matrices[..., -8:]))
    is_narrow = ((last_blocks.min == mark) & (last_blocks.max == mark)).all(-1, keepdim=True)
    return ((rows.min == mark) & (rows.max == mark)) | is_narrow


def _first(unfilled: Tensor) -> list[int] | None:
    return unfilled.nonzero()[0].tolist() if unfilled.any() else None


def _is_fp8_scale(layer: Any, name: str) -> bool:
    return layer.mx_format == "fp8" and "scale" in name


def _dense_gap(layer: Any, name: str, tensor: Tensor, mark: float) -> tuple[list[int], str] | None:
    """The index of the first mark in the layer's parameter, and the checkpoint's name for what belongs there."""
    padding = layer.padding_size if isinstance(layer, MergedColumnParallelLinear) else 0
    widths = getattr(layer, "output_partition_sizes", None) or [len(layer.weight)]
    block = compat.block_of(compat.source_of(layer)) if _is_fp8_scale(layer, name) else None
    if name in _GLOBAL_SCALES or (_is_fp8_scale(layer, name) and not block and tensor.numel() == len(widths)):
        index = _first(tensor.flatten()[: tensor.numel() - bool(padding)].isnan())
        part = index[0] if index else 0
        if padding:
            tensor[-1:] = 1
    else:
        step = block[0] if block else 1
        rows = ceil_div(sum(widths) - padding, step) if block else len(tensor) - padding
        index = _first(_unfilled(tensor[:rows].reshape(rows, -1), mark))
        part = bisect.bisect(list(itertools.accumulate(widths)), index[0] * step if index else 0)
        tensor[rows:] = bool(block)
    return (index, f"{compat.checkpoint_name(layer, part)}.{name}") if index else None


def _experts_gap(layer: Any, name: str, tensor: Tensor, mark: float) -> tuple[list[int], str] | None:
    """The same for experts, whose hidden and intermediate sizes may both be padded."""
    moe, (matrix, _, kind) = layer.moe_config, name.partition("_")
    padded, hidden = moe.intermediate_size_per_partition, (moe.hidden_dim_unpadded, moe.hidden_dim)
    # gpt-oss's loader gives each rank a padded share, which leaves less for the last.
    own = min(moe.intermediate_size_per_partition_unpadded, moe.intermediate_size - moe.tp_rank * padded)
    block = compat.block_of(compat.method_of_experts(layer)) if _is_fp8_scale(layer, kind) else None
    if block:
        index = _first(_unfilled(tensor, mark))
        part = index[1] * layer.moe_config.w13_num_shards // tensor.shape[1] if index and matrix == "w13" else 0
    elif kind in _GLOBAL_SCALES or (_is_fp8_scale(layer, kind) and tensor[0].numel() <= 2):
        index = _first(tensor.isnan())
        part = index[-1] if index and tensor.dim() > 1 else 0
    else:
        rows, columns = ((own, padded), hidden) if matrix == "w13" else (hidden, (own, padded))
        if matrix == "w13" and is_interleaved(layer):
            rows = 2 * own, 2 * padded
        parts = tensor.view(len(tensor), tensor.shape[1] // rows[1], rows[1], -1)
        width = (
            1 if kind == "bias" or _is_fp8_scale(layer, kind) else max(0, parts.shape[-1] * columns[0] // columns[1])
        )
        required = parts[:, :, : max(0, rows[0]), :width]
        found = _first(_unfilled(required, mark)) if required.numel() else None
        index, part = ([found[0], found[1] * rows[1] + found[2]], found[1]) if found else (None, 0)
        for expert in tensor if required.shape != parts.shape else ():
            expert.masked_fill_(_is(expert, mark) & (mark != _FP4_ZEROS), 0)
    return (index, f"{compat.expert_checkpoint_name(layer, index[0], matrix, part)}.{kind}") if index else None


def check(layer: Any) -> None:
    """Raises if a mark is left where the checkpoint should have written, and clears the marks in padding."""
    find_gap = _experts_gap if hasattr(layer, "moe_config") else _dense_gap
    for name in vars(layer).pop("mx_marked", ()):
        tensor = getattr(layer, name)
        if gap := find_gap(layer, name, _comparable(tensor), _mark_of(layer, name, tensor)):
            raise ValueError(
                f"{compat.name_of(layer)}.{name}{gap[0]} is missing from the checkpoint, or NaN. Look for {gap[1]}: it "
                "may be absent or too small, or have a name that vLLM's loader for this model passes over."
            )


def _plain_parameters(model: nn.Module, is_draft: bool) -> Iterator[tuple[str, Any, str]]:
    """Those of linear layers, norms and embeddings that get no mark. A draft may be given its target's embeddings."""
    kinds = LinearBase if is_draft else (LinearBase, VocabParallelEmbedding)
    for path, layer in model.named_modules():
        if isinstance(layer, kinds) or type(layer).__name__.endswith("RMSNorm"):
            for name, each in layer.named_parameters(recurse=False):
                is_plain = name == "bias" or (name == "weight" and not hasattr(layer, "mx_format"))
                if is_plain and each.numel() and not each.is_meta:
                    yield f"{path}.{name}", layer, name


def _start_of(tensor: Tensor) -> Tensor:
    return tensor.data[(0,) * (tensor.dim() - 1)][:64].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _load_all(model: nn.Module, is_draft: bool, load_weights: Callable[[], Collection[str] | None]) -> Any:
    """Not every model names all that it loads, so a tensor is missing only if it is also unchanged."""
    plain = list(_plain_parameters(model, is_draft))
    before = {path: _start_of(getattr(layer, name)) for path, layer, name in plain}
    if (named := load_weights()) is None:
        return None
    every = dict(model.named_parameters(remove_duplicate=False))
    reached = {id(every[path]) for path in named if path in every}
    missing = []
    for path, layer, name in plain:
        if path in every and id(every[path]) not in reached and torch.equal(before[path], _start_of(every[path])):
            missing.append(path)
        missing += (f"{compat.checkpoint_name(layer, part)}.{name}" for part in compat.missing_shards(layer, name))
    if missing:
        more = f" and {len(missing) - 5} more tensors" if len(missing) > 5 else ""
        raise ValueError(
            f"{', '.join(missing[:5])}{more}: missing from the checkpoint, or passed over by vLLM's loader"
        )
    return named


def _watch_loads(model: Any, load: state.Load, formats: set[str]) -> None:
    load_weights, is_filled = model.load_weights, load.has_dummy_weights
    fp8_layers = [layer for layer in model.modules() if getattr(layer, "mx_format", None) == "fp8"]

    @functools.wraps(load_weights)
    def watched(weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_filled
        was_filled, is_filled = is_filled, True
        weights = nvfp4_scales.checked(weights) if "nvfp4" in formats else weights
        with contextlib.ExitStack() as stack:
            if fp8_layers:
                weights = checked = fp8_scales.Checked(weights, load.quantization.schemes, fp8_layers)
                stack.enter_context(checked.naming_failures())
            call = functools.partial(load_weights, weights, *args, **kwargs)
            return call() if was_filled else _load_all(model, load.is_draft, call)

    model.load_weights = watched


def _give_up_dequantized(model: Any) -> None:
    """A model wraps such a layer's method after it has been chosen, as DeepSeek V3.2 does for its indexer's ``wk``."""
    for layer in model.modules():
        if compat.is_dequantized(getattr(layer, "quant_method", None)):
            vars(layer).pop("mx_format", None)
            layer.mx_refusal = Refusal("the model turns their weights to 16 bits as it loads", is_fallback=False)


def watch(model: nn.Module, load: state.Load) -> None:
    """Readies a model that has just been created."""
    _give_up_dequantized(model)
    formats = {str(layer.mx_format) for layer in model.modules() if hasattr(layer, "mx_format")}
    for layer in () if load.has_dummy_weights else model.modules():
        _mark(layer, lambda name, tensor: True)
    if formats or load.options.quantize:
        _watch_loads(model, load, formats)


def materialize_layer(original: Callable[..., None], layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    absent = {name for name, each in layer.named_parameters(recurse=False) if each.is_meta}
    original(layer, *args, **kwargs)
    if absent:
        _mark(layer, lambda name, tensor: name in absent)


def begin_direct_reload(original: Callable[[nn.Module], None], model: nn.Module) -> None:
    original(model)
    for layer in model.modules():
        _mark(layer, lambda name, tensor: compat.is_reloaded_by(model, tensor))

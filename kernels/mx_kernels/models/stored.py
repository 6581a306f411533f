"""How a checkpoint holds quantized matrices, and the ``quantization_config`` that says so.

The format is compressed-tensors. gpt-oss has one of its own, which is the only one that its loaders read.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from mx_kernels.models import selection
from mx_kernels.models.fp8 import BY_TENSOR, Format, Fp8, Held, like
from mx_kernels.models.names import HALVES, Matrix
from mx_kernels.spec import formats

_FORMATS = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
_PRESETS = {"mxfp8": "MXFP8", "mxfp4": "MXFP4", "nvfp4": "NVFP4A16"}
"""NVFP4 activations would need a global scale from calibration, so its weights are written alone."""
_FP8_PRESETS = {"tensor": "FP8", "channel": "FP8_DYNAMIC", "block": "FP8_BLOCK"}
GPT_OSS: dict[str, Any] = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def format_of(held: Held) -> Format:
    if isinstance(held, Fp8):
        return held.scaling
    return formats.NVFP4.name if len(held) == 3 else formats.format_of(held[0]).name


def shape_of(held: Held) -> tuple[int, ...]:
    """That of the values, ``[..., N, K]``."""
    payload, *_ = held
    return *payload.shape[:-1], payload.shape[-1] * formats.format_of(payload).per_byte


def is_gpt_oss(model: Any) -> bool:
    return model.config.model_type == "gpt_oss"


def unfit_experts(model: Any, experts: Any) -> str | None:
    """Why no loader would read this stack of experts from an MX checkpoint, or None."""
    if not is_gpt_oss(model) and (experts.has_bias or not experts.is_concatenated):
        return "compressed-tensors has no form for experts with biases or interleaved rows"
    return selection.unfit_experts(experts)


def _group(format: Format, targets: list[str]) -> Any:
    from compressed_tensors.quantization import preset_name_to_scheme

    if isinstance(format, str):
        group = preset_name_to_scheme(_PRESETS[format], targets)
        group.format = _FORMATS[format]
        if format == "mxfp4":  # The preset's own have 4 bits, which costs far more accuracy than the weights do.
            group.input_activations = preset_name_to_scheme(_PRESETS["mxfp8"], targets).input_activations
        return group
    group = preset_name_to_scheme(_FP8_PRESETS[format.strategy], targets)
    group.format = "float-quantized"
    group.input_activations.dynamic, group.input_activations.observer = True, None  # No input's scale is kept.
    if format.block:
        group.weights.block_structure, group.input_activations.group_size = list(format.block), format.block[1]
    return group


def compressed_tensors(targets: Mapping[Format, list[str]], ignore: Iterable[str] = ("lm_head",)) -> dict[str, Any]:
    """The ``quantization_config`` of a model that has these layers in each format, but for ``ignore``."""
    try:
        from compressed_tensors.quantization import QuantizationConfig
    except ImportError as problem:
        raise ImportError("writing needs compressed-tensors: pip install 'mx-fusion-passes[quantize]'") from problem
    groups = {f"group_{number}": _group(*each) for number, each in enumerate(targets.items())}
    overall, *others = {each.format for each in groups.values()}
    config = QuantizationConfig(
        config_groups=groups,
        format="mixed-precision" if others else overall,
        quantization_status="compressed",
        ignore=list(ignore),
    )
    return config.model_dump(mode="json", exclude_none=True)


def split(key: str, matrix: Matrix, expert: int) -> list[str]:
    """The keys under which an expert of a stack is written: its gate's and its up's, or the one of another part."""
    prefix = key.rpartition(".")[0] if key.endswith(f".{matrix.part}") else matrix.layer
    return [f"{prefix}.{expert}.{part}.weight" for part in HALVES.get(matrix.part, [matrix.part])]


def tensors(model: Any, key: str, matrix: Matrix | None, held: Held) -> Iterator[tuple[str, Tensor]]:
    """What stands for ``key`` in the checkpoint, from its bytes. Only a stack needs its ``matrix``."""
    payload, scales, *overall = held
    if matrix is None or payload.dim() == 2:
        yield f"{key}_packed" if formats.format_of(payload) == formats.MXFP4 else key, payload
        yield f"{key}_scale", scales.flatten() if format_of(held) == BY_TENSOR else scales
        for each in overall:
            if len(distinct := each.unique()) > 1:
                raise ValueError(f"{key} has several global scales, and a checkpoint holds one for a matrix")
            yield f"{key}_global_scale", distinct.reciprocal()
    elif is_gpt_oss(model):
        yield f"{key}_blocks", payload.unflatten(-1, (scales.shape[-1], -1))
        yield f"{key}_scales", scales
    else:
        for expert in range(len(payload)):
            keys = split(key, matrix, expert)
            for part, *own in zip(keys, *(each[expert].chunk(len(keys)) for each in held), strict=True):
                yield from tensors(model, part, None, like(held, tuple(own)))

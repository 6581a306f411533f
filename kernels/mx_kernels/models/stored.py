"""How a checkpoint holds MX matrices, and the ``quantization_config`` that says so.

The format is compressed-tensors. gpt-oss has one of its own, which is the only one that its loaders read.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from mx_kernels.models import selection
from mx_kernels.models.names import HALVES, Matrix
from mx_kernels.ops.functional import Stored
from mx_kernels.spec import formats

_FORMATS = {"mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
_PRESETS = {"mxfp8": "MXFP8", "mxfp4": "MXFP4", "nvfp4": "NVFP4A16"}
"""NVFP4 activations would need a global scale from calibration, so its weights are written alone."""
_EXPERTS = r"re:.*\.experts\..*"
GPT_OSS: dict[str, Any] = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def format_of(stored: Stored) -> formats.Format:
    return formats.NVFP4 if len(stored) == 3 else formats.format_of(stored[0])


def shape_of(stored: Stored) -> tuple[int, ...]:
    """That of the values, ``[..., N, K]``."""
    return *stored[0].shape[:-1], stored[0].shape[-1] * formats.format_of(stored[0]).per_byte


def is_gpt_oss(model: Any) -> bool:
    return model.config.model_type == "gpt_oss"


def unfit_experts(model: Any, experts: Any) -> str | None:
    """Why no loader would read this stack of experts from an MX checkpoint, or None."""
    if not is_gpt_oss(model) and (experts.has_bias or not experts.is_concatenated):
        return "compressed-tensors has no form for experts with biases or interleaved rows"
    return selection.unfit_experts(experts)


def compressed_tensors(
    format: str, ignore: Iterable[str] = ("lm_head",), experts: str | None = None, targets: Sequence[str] = ("Linear",)
) -> dict[str, Any]:
    """The ``quantization_config`` of a model with ``targets`` in ``format``, but for ``ignore`` and the ``experts``."""
    try:
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    except ImportError as problem:
        raise ImportError("writing needs compressed-tensors: pip install 'mx-fusion-passes[quantize]'") from problem
    by_format, groups = {experts: [_EXPERTS]} if experts else {}, {}
    if targets:  # For vLLM, the class of linear layers takes in the experts.
        by_format[format] = [*targets, *(by_format.get(format, ()) if "Linear" not in targets else ())]
    for number, (each, target) in enumerate(by_format.items()):
        groups[f"group_{number}"] = scheme = preset_name_to_scheme(_PRESETS[each], target)
        scheme.format = _FORMATS[each]
        if each == "mxfp4":  # The preset's own have 4 bits, which costs far more accuracy than the weights do.
            scheme.input_activations = preset_name_to_scheme(_PRESETS["mxfp8"], target).input_activations
    overall = _FORMATS[format] if len(groups) == 1 else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=overall, quantization_status="compressed", ignore=list(ignore)
    )
    return config.model_dump(mode="json", exclude_none=True)


def split(key: str, matrix: Matrix, expert: int) -> list[str]:
    """The keys under which an expert of a stack is written: its gate's and its up's, or the one of another part."""
    prefix = key.rpartition(".")[0] if key.endswith(f".{matrix.part}") else matrix.layer
    return [f"{prefix}.{expert}.{part}.weight" for part in HALVES.get(matrix.part, [matrix.part])]


def tensors(model: Any, key: str, matrix: Matrix | None, stored: Stored) -> Iterator[tuple[str, Tensor]]:
    """What stands for ``key`` in the checkpoint, from its MX bytes. Only a stack needs its ``matrix``."""
    payload, scales, *overall = stored
    if matrix is None or payload.dim() == 2:
        yield f"{key}_packed" if formats.format_of(payload) == formats.MXFP4 else key, payload
        yield f"{key}_scale", scales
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
            for part, *own in zip(keys, *(each[expert].chunk(len(keys)) for each in stored), strict=True):
                yield from tensors(model, part, None, tuple(own))

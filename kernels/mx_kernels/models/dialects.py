"""What the configs of compressed-tensors, ModelOpt, Quark, ``fp8`` and gpt-oss declare. Any other scheme is refused.

A config says which formats a checkpoint may hold. Which layer has which is read from its tensors.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mx_kernels.models import files
from mx_kernels.models.fp8 import BY_CHANNEL, BY_TENSOR, Format, Scaling
from mx_kernels.spec import formats, fp8

Scheme = dict[str, Any]
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_NONE_OF_OURS = "which is neither MXFP8 nor MXFP4 nor NVFP4 nor FP8 by tensor, channel or block"
_MODELOPT: dict[str, Format] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("FP8", "W8A16_FP8"), BY_TENSOR),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), Scaling("block", (128, 128))),
    "FP8_PER_CHANNEL_PER_TOKEN": BY_CHANNEL,
    "MXFP8": "mxfp8",
}


def _in_blocks(folder: Path, fields: Scheme, name: str) -> Scaling:
    """Older releases of compressed-tensors write the shape as "128x128"."""
    sizes = given = fields.get(name)
    if isinstance(given, str) and re.fullmatch(r"\d+x\d+", given):
        sizes = [int(each) for each in given.split("x")]
    try:
        return Scaling("block", fp8.check_block(sizes))
    except ValueError:
        raise ValueError(f"{folder} has {name}={given!r}; expected two positive whole numbers") from None


def _compressed_tensors(folder: Path, scheme: Scheme) -> Iterator[Format]:
    known = {("float", 8 // each.per_byte, each.block): name for name, each in formats.WEIGHT_FORMATS.items()}
    for name, group in (scheme.get("config_groups") or {}).items():
        if not (weights := isinstance(group, dict) and group.get("weights")):
            continue
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
        kind, bits, size = found.values()
        strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
        if (kind, bits) == ("float", 8) and strategy in ("tensor", "channel", "block"):
            yield _in_blocks(folder, weights, "block_structure") if strategy == "block" else Scaling(strategy)
        elif format := next((each for fields, each in known.items() if fields == (kind, bits, size)), None):
            yield format
        else:
            raise ValueError(f"{folder} quantizes {name} with {found}, {_NONE_OF_OURS}")
        if weights.get("symmetric") is False:
            raise ValueError(f"{folder} quantizes {name} with zero points, which none of our formats has")
    for name, group in (scheme.get("transform_config") or {}).get("config_groups", {}).items():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in group.get("apply", [])):
            raise ValueError(f"{folder} needs the transform {name} at run time, which MXLinear does not apply")


def _modelopt(folder: Path, scheme: Scheme) -> Iterator[Format]:
    inner = files.fields_of(scheme)
    algorithms = [inner.get("quant_algo")]
    if str(algorithms[0]).upper() == "MIXED_PRECISION" and inner.get("quantized_layers"):
        algorithms = [each.get("quant_algo") for each in inner["quantized_layers"].values()]
    for algorithm in (*algorithms, inner.get("moe_quant_algo") or algorithms[0]):
        if str(algorithm).upper() not in _MODELOPT:
            raise ValueError(f"{folder} has ModelOpt's quant_algo={algorithm!r}, not {' or '.join(_MODELOPT)}")
        yield _MODELOPT[str(algorithm).upper()]


def _quark(folder: Path, scheme: Scheme) -> Iterator[Format]:
    for step in scheme.get("algo_config") or ():
        if step.get("name") == "rotation" and (step.get("online_r1_rotation") or step.get("r4", True)):
            raise ValueError(f"{folder} needs Quark's rotation at run time, which MXLinear does not apply")
    layers = {"its layers": scheme.get("global_quant_config") or {}, **(scheme.get("layer_quant_config") or {})}
    for name, layer in (layers | (scheme.get("layer_type_quant_config") or {})).items():
        if not (weight := layer.get("weight")):
            continue
        fields = weight if isinstance(weight, dict) else {}
        dtype, how = fields.get("dtype"), str(fields.get("qscheme")).removeprefix("per_")
        if how == "channel" and fields.get("ch_axis") in (1, -1):
            raise ValueError(f"{folder} quantizes {name} with a scale for each column; ours are for each row")
        if dtype == "fp8_e4m3" and how in ("tensor", "channel", "block") and fields.get("symmetric") is not False:
            yield _in_blocks(folder, fields, "block_size") if how == "block" else Scaling(how)
        elif dtype in ("fp8_e4m3", "fp4") and (fields.get("group_size"), fields.get("scale_format")) == (32, "e8m0"):
            yield "mxfp4" if dtype == "fp4" else "mxfp8"
        else:
            raise ValueError(f"{folder} quantizes {name} with {weight}, {_NONE_OF_OURS}")


def _fp8(folder: Path, scheme: Scheme) -> Iterator[Format]:
    """Its experts may be in 4 bits, as DeepSeek V4's are. Each family says so in its own way."""
    if (element := scheme.get("fmt") or "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise ValueError(f"{folder} has fmt={element!r}; FP8 weights are read only in 'e4m3'")
    yield _in_blocks(folder, scheme, "weight_block_size") if scheme.get("weight_block_size") else BY_TENSOR
    if scheme.get("weight_block_size") == [1, formats.BLOCK]:
        yield "mxfp8"
    yield from ("mxfp4", "nvfp4")


_METHODS: dict[str, Callable[[Path, Scheme], Iterator[Format]]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _fp8,
    "fbgemm_fp8": lambda *_: iter([BY_CHANNEL]),
    "mxfp8": lambda *_: iter(["mxfp8"]),
    "mxfp4": lambda *_: iter(["mxfp4"]),
}


def check_scheme(folder: Path, scheme: Any) -> list[Format]:
    """Returns the formats that it declares for weights."""
    if not isinstance(scheme, dict):
        raise ValueError(f"{folder / files.CONFIG} has quantization_config={scheme!r}; expected a JSON object")
    if not isinstance(method := files.method_of(scheme), str) or method not in _METHODS:
        hint = "" if method else "; load it with transformers and call quantize_model"
        raise ValueError(f"{folder} has quant_method={method!r}, not {' or '.join(map(repr, _METHODS))}{hint}")
    try:
        return list(dict.fromkeys(_METHODS[method](folder, scheme)))
    except (AttributeError, KeyError, TypeError) as problem:
        raise ValueError(f"{folder} has a malformed quantization_config: {problem!r}") from None


def wants_mxfp8_activations(scheme: Scheme) -> bool:
    """Whether compressed-tensors' groups all declare 8-bit ones."""
    groups = [each for each in (scheme.get("config_groups") or {}).values() if isinstance(each, dict)]
    return bool(groups) and all((each.get("input_activations") or {}).get("num_bits") == 8 for each in groups)


def _declared_cache(scheme: Scheme) -> Any:
    inner = files.fields_of(scheme)
    return inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")


def asks_for_fp8_cache(scheme: Scheme) -> bool:
    """Whether vLLM gives the checkpoint an FP8 KV cache by default. It heeds only these two methods in that."""
    is_heeded = files.method_of(scheme) in ("compressed-tensors", "modelopt")
    return is_heeded and bool(_declared_cache(scheme)) and has_fp8_cache(scheme)


def has_fp8_cache(scheme: Scheme) -> bool:
    """Whether any scales that it holds for the KV cache are static ones of e4m3, as they are if it does not say."""
    declared = _declared_cache(scheme) or "fp8"
    if isinstance(declared, dict):
        is_plain = not declared.get("dynamic") and declared.get("symmetric") is not False
        return is_plain and (declared.get("type"), declared.get("num_bits")) == ("float", 8)
    layers = scheme.get("global_quant_config") or {}, *(scheme.get("layer_quant_config") or {}).values()
    outputs = [each["output_tensors"] for each in layers if isinstance(each.get("output_tensors"), dict)]  # Quark's
    kinds = {(each.get("dtype"), each.get("qscheme")) for each in outputs}
    return str(declared).lower() in ("fp8", "static") and kinds <= {("fp8_e4m3", "per_tensor")}

"""FP8 checkpoints as each tool writes them. A source is a tool, a kind of ``oracle.fp8``, and maybe "weight-only"."""

import re

import torch

from tests.vllm_plugin import oracle

BLOCK = [128, 128]
_ALGORITHMS = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}


def _fp8(kind, weight_only, spared, quantized):
    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": spared}
    if kind != "tensor":
        config |= {"activation_scheme": "dynamic", "weight_block_size": BLOCK}
    return config | ({"scale_fmt": "ue8m0"} if kind == "powers" else {})


def _compressed_tensors(kind, weight_only, spared, quantized):
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = common | {"strategy": kind, "dynamic": False, "block_structure": BLOCK if kind == "block" else None}
    inputs = {
        "tensor": {"strategy": "tensor", "dynamic": False},
        "channel": {"strategy": "token", "dynamic": True},
        "block": {"strategy": "group", "group_size": 128, "dynamic": True},
    }[kind]
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None if weight_only else common | inputs}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": spared}
    return config | {"config_groups": {"group_0": group}}


def _modelopt(kind, weight_only, spared, quantized):
    excluded = [name for name in spared if not name.endswith(".gate")]  # It would match gate_up_proj too.
    return {"quant_method": "modelopt", "quant_algo": "W8A16_" * weight_only + _ALGORITHMS[kind], "ignore": excluded}


def _mixed(kind, weight_only, spared, quantized):
    layers = {re.sub(r"(?<=\.experts)\..*", "", name): {"quant_algo": _ALGORITHMS[kind]} for name in quantized}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _quark(kind, weight_only, spared, quantized):
    weight = {"dtype": "fp8_e4m3", "qscheme": f"per_{kind}", "is_dynamic": False, "symmetric": True}
    inputs = weight | {"is_dynamic": kind != "tensor"}
    if kind == "block":
        weight, inputs = weight | {"block_size": BLOCK}, inputs | {"qscheme": "per_group", "group_size": 128}
    return {
        "quant_method": "quark",
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": spared,
    }


def _fbgemm(kind, weight_only, spared, quantized):
    return {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": spared}


def _inc(kind, weight_only, spared, quantized):
    sizes = {"bits": 8, "group_size": BLOCK, "data_type": "fp", "sym": True}
    return {"quant_method": "auto-round", "packing_format": "auto_round:fp8", **sizes}


CONFIGS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mixed": _mixed,
    "quark": _quark,
    "fbgemm": _fbgemm,
    "inc": _inc,
}


def _scales(tool, kind, layer, scales):
    """The tensors beside a weight, by their last names."""
    is_modelopt = tool in ("modelopt", "mixed")
    if kind == "tensor":
        return {"weight_scale": scales.reshape([1] if tool == "compressed-tensors" else [])}
    if kind == "channel":
        return {"weight_scale": scales.flatten() if is_modelopt or tool == "quark" else scales}
    if is_modelopt and ".experts." not in layer:
        return {"weight_scale": scales[:, None, :, None]}
    return {"weight_scale" if tool in ("compressed-tensors", "quark") else "weight_scale_inv": scales}


def values(source, name, weight):
    """What a checkpoint holds of a projection. One that vLLM quantizes itself is taken to be near the original."""
    return weight.double() if source.startswith("online") else oracle.fp8(weight, name, source.split()[1]).values


def checkpoint(source, tensors, spared):
    """The quantization config, and the tensors. ``spared`` has names, and expressions after ``re:``."""
    (tool, kind, *rest), layers = source.split(), [name.removesuffix(".weight") for name in tensors]
    named = [each for each in spared if not each.startswith("re:")]
    named += (name for name in layers for each in spared if each.startswith("re:") and re.match(each[3:], name))
    quantized = [name for name in layers if name.endswith(("_proj", "lm_head")) and name not in named]
    for layer in quantized:
        matrix = oracle.fp8(tensors[f"{layer}.weight"], layer, kind)
        stored = {"weight": matrix.payload, **_scales(tool, kind, layer, matrix.scales)}
        if kind == "tensor" and not rest:
            stored["input_scale"] = torch.full_like(stored["weight_scale"], 0.01)
        tensors |= {f"{layer}.{name}": each.contiguous() for name, each in stored.items()}
    return CONFIGS[tool](kind, bool(rest), spared if tool == "compressed-tensors" else named, quantized), tensors

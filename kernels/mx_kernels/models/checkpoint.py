"""Loads a compressed-tensors MX checkpoint into a transformers model, without the compressed-tensors package."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mx_kernels.linear import MXLinear
from mx_kernels.plan import options as settings
from mx_kernels.spec import checks, formats

logger = logging.getLogger("mx_kernels")

_FUSED_TRANSFORMS = ("weight_input", "weight_output")


def _folder(name: str | os.PathLike[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if (path := Path(name).expanduser()).is_dir():
        return path
    if isinstance(name, os.PathLike) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"checkpoint={os.fspath(name)!r} is not a folder")
    return Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"]))


def _check_scheme(folder: Path, scheme: dict[str, Any]) -> None:
    if (method := scheme.get("quant_method")) != "compressed-tensors":
        hint = "" if method else "; load it with transformers and call quantize_model"
        raise ValueError(f"{folder} has quant_method={method!r}, not 'compressed-tensors'{hint}")
    for name, group in scheme.get("config_groups", {}).items():
        weights = group.get("weights") or {}
        found = {key: weights.get(key) for key in ("type", "num_bits", "group_size")}
        if weights and tuple(found.values()) not in (("float", 8, formats.BLOCK), ("float", 4, formats.BLOCK)):
            raise ValueError(f"{folder} quantizes {name} with {found}, which is neither MXFP8 nor MXFP4")
    for name, group in (scheme.get("transform_config") or {}).get("config_groups", {}).items():
        if any(each["location"] not in _FUSED_TRANSFORMS for each in group.get("apply", [])):
            raise ValueError(f"{folder} needs the transform {name} at run time, which MXLinear does not apply")


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors = {}
    for name in sorted(files):
        try:
            tensors.update(load_file(folder / name))
        except SafetensorError as problem:
            raise ValueError(f"{folder / name} is damaged: {problem}") from None
    return tensors


def _take_mx_weights(tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Removes each layer's payload and scales from ``tensors``, and returns them by the layer's name."""
    taken = {}
    for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        key = f"{layer}.weight_packed" if f"{layer}.weight_packed" in tensors else f"{layer}.weight"
        if key not in tensors:
            raise ValueError(f"the checkpoint has {layer}.weight_scale, but no weight for it")
        if ".experts." in layer:
            raise ValueError(f"{layer} is an expert, which transformers does not keep as a Linear; serve it with vLLM")
        if f"{layer}.weight_g_idx" in tensors:
            raise ValueError(f"{layer}.weight_g_idx reorders columns, so its scales are not for consecutive blocks")
        payload, scales = tensors.pop(key), formats.scale_bytes_of(tensors.pop(f"{layer}.weight_scale"))
        checks.quantized(payload, scales, "row_major", (key, f"{layer}.weight_scale"))
        taken[layer] = payload, scales
    return taken


def load_model(
    checkpoint: str | os.PathLike[str],
    *,
    activations: str | None = None,
    rounding: str = "rceil",
    dtype: torch.dtype = torch.bfloat16,
    revision: str | None = None,
    **options: Any,
) -> nn.Module:
    """A causal language model on the CPU, whose quantized layers are ``MXLinear`` with the checkpoint's own bytes.

    ``checkpoint`` is a folder or a Hugging Face Hub name. ``dtype`` is for the other weights.
    """
    try:
        import transformers
    except ImportError as problem:
        raise ImportError("load_model needs transformers: pip install 'mx-fusion-passes[transformers]'") from problem
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    checks.float_dtype("dtype", dtype)
    settings.resolve(activations=activations, **options)

    folder = _folder(checkpoint, revision)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    _check_scheme(folder, vars(config).pop("quantization_config", None) or {})
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{folder} has model_type={config.model_type!r}, which is not a causal language model")
    tensors = _read_tensors(folder)
    if not (weights := _take_mx_weights(tensors)):
        raise ValueError(f"{folder} holds no MX weights")

    # transformers renames keys, ties weights and fills buffers as it loads. Each MX weight goes through that as a
    # placeholder of one element, whose address says afterwards which layer it became.
    names = {}
    for name, (_, scales) in weights.items():
        tensors[f"{name}.weight"] = torch.zeros(1, dtype=dtype).expand(len(scales), scales.shape[1] * formats.BLOCK)
        names[tensors[f"{name}.weight"].data_ptr()] = name
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=dict(tensors), dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {', '.join(sorted(report['missing_keys'])[:5])}")
    for path, linear in list(model.named_modules()):
        if type(linear) is nn.Linear and (name := names.pop(linear.weight.data_ptr(), "")):
            layer = MXLinear(
                *weights[name], linear.bias, activations=activations, rounding=rounding, dtype=dtype, **options
            )
            model.set_submodule(path, layer.eval())
    if names:
        raise ValueError(f"{min(names.values())} has MX weights, but is not a plain Linear of {type(model).__name__}")
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    logger.info("loaded %d MX layers from %s", len(weights), folder)
    return model

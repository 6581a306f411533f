"""Reads a Hugging Face model's config, from a name, a folder or a file."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from mx_kernels.models import files
from mx_kernels.models.names import transformers


class UnknownLayoutError(ValueError):
    """The config does not give a layer's shape in a way that we know."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; give its shapes with --shape, in place of the model")
        self.cause = cause


def read_config(model: str) -> dict[str, Any]:
    """All of ``config.json``, with ModelOpt's ``quantization_config`` if that lies beside it."""
    path = Path(model).expanduser()
    if (path.is_absolute() or model.startswith(".") or path.suffix == ".json") and not path.exists():
        raise FileNotFoundError(f"{model} does not exist; give a Hugging Face name, a folder or a config file")
    if not path.exists():
        download = transformers().utils.cached_file
        path = Path(download(model, files.CONFIG))
        download(model, files.MODELOPT, _raise_exceptions_for_missing_entries=False)
    path = path / files.CONFIG if path.is_dir() else path
    return files.read_config(path.parent) if path.name == files.CONFIG else files.read_json(path)


def has_class(config: dict[str, Any]) -> bool:
    return config.get("model_type") in transformers().CONFIG_MAPPING


def _transformers_config(config: dict[str, Any]) -> Any:
    if not has_class(config):
        raise ValueError(f"transformers has no class for the model_type {config.get('model_type')!r}")
    kind = transformers().CONFIG_MAPPING[config["model_type"]]
    # transformers writes an infinity, as in a Mamba's time_step_limit, as an object, and from_dict does not read that.
    return kind.from_dict(kind._decode_special_floats(copy.deepcopy(config))).get_text_config()


def has_decoder(config: dict[str, Any]) -> bool:
    """Whether ``weightless`` can build it."""
    return has_class(config) and type(_transformers_config(config)) in transformers().MODEL_FOR_CAUSAL_LM_MAPPING


def load_config(model: str) -> Any:
    """transformers' configuration of the model's text decoder."""
    return _transformers_config(read_config(model))


def decoder(config: dict[str, Any]) -> SimpleNamespace:
    """The text decoder's fields as the file has them, over the defaults of transformers' class if there is one."""
    own = config.get("text_config") or config.get("llm_config") or config
    fields = {"model_type": config.get("model_type"), "dtype": config.get("dtype") or config.get("torch_dtype")}
    stated = {name: each for name, each in own.items() if each is not None}
    stated["architectures"] = [*(config.get("architectures") or ()), *(own.get("architectures") or ())]
    if has_class(config):
        known = _transformers_config(config)
        defaults = {name: each for name, each in known.to_dict().items() if each is not None}
        aliases = {alias: defaults[name] for alias, name in known.attribute_map.items() if name in defaults}
        fields |= aliases | defaults
    return SimpleNamespace(**fields | stated)


def is_family(config: Any, *starts: str) -> bool:
    return str(getattr(config, "model_type", "")).startswith(starts)


def size(config: Any, *names: str, needed: bool = False) -> int:
    """A size that families name differently. It is 0 if the configuration has none of the names."""
    name = next((name for name in names if getattr(config, name, None)), names[-1])
    found, family = getattr(config, name, None) or 0, getattr(config, "model_type", None)
    if isinstance(found, list):
        raise UnknownLayoutError(f"the {name} of a {family} model varies between layers")
    if not isinstance(found, int) or found < 0:
        raise ValueError(f"the config's {name} is {found!r}, not a whole number")
    if needed and not found:
        raise UnknownLayoutError(f"a {family} model has no {name}")
    return found


def weightless(config: dict[str, Any], layers: int | None = None) -> Any:
    """The unquantized bf16 model on the meta device, with at most ``layers`` layers."""
    text = _transformers_config(config)
    if layers is not None and layers < text.num_hidden_layers:
        text.num_hidden_layers = layers
        if hasattr(text, "num_kv_shared_layers"):  # Gemma's last layers read a cache of their own kind, from earlier.
            text.num_kv_shared_layers, text.layer_types = 0, text.layer_types[:layers]
    with torch.device("meta"):
        return transformers().AutoModelForCausalLM.from_config(text, dtype=torch.bfloat16).eval()

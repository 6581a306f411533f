"""Hugging Face models, from a name, a folder or a config file."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch


def transformers() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError:
        raise ImportError("models need transformers: pip install 'mx-fusion-passes[transformers]'") from None
    return transformers


def load_config(model: str) -> Any:
    """The configuration of the model's text decoder."""
    path = Path(model).expanduser()
    if (path.is_absolute() or model.startswith(".") or path.suffix == ".json") and not path.exists():
        raise FileNotFoundError(f"{model} does not exist; give a Hugging Face name, a folder or a config file")
    if path.is_dir() and not (path / "config.json").exists():
        raise FileNotFoundError(f"the folder {model} has no config.json")
    return transformers().AutoConfig.from_pretrained(path if path.exists() else model).get_text_config()


def size(config: Any, *names: str, needed: bool = False) -> int:
    """A size that families name differently. It is 0 if the configuration has none of the names."""
    advice = "give its shapes with --shape, in place of the model"
    try:
        found = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    except RuntimeError:  # transformers refuses to read one that varies.
        found = None
    if not isinstance(found, int):
        raise ValueError(f"the {names[-1]} of a {config.model_type} model varies between layers; {advice}")
    if needed and not found:
        raise ValueError(f"a {config.model_type} model has no {names[-1]}; {advice}")
    return found


def weightless(model: str, layers: int | None = None) -> Any:
    """The unquantized bf16 model on the meta device, with at most ``layers`` layers. Only its config is read."""
    config = load_config(model)
    if layers is not None:
        config.num_hidden_layers = min(layers, config.num_hidden_layers)
    with torch.device("meta"):
        return transformers().AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

"""A model's config without its weights, with fewer layers if asked."""

import shutil
from pathlib import Path
from typing import Any

from mx_kernels.models import files

_WANTED = (files.CONFIG, files.MODELOPT, "*.py")
_LISTS_OF_LAYERS = ("layers", "layer_ids", "layer_idx", "attn_idxs", "indices")
"""Endings of the fields that name some layers. One with repeated values holds a flag for each layer instead."""
_COUNTED_FROM_ONE = ("full_attn_layers", "kda_layers")
_FOLLOWS = {"engram_num_embeddings": "engram_layer_ids"}
"""Lists that have an entry for each layer that another list names."""


def decoder(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that describes the language model."""
    return config.get("text_config") or config.get("llm_config") or config


def count(config: dict[str, Any], name: str) -> int:
    if type(found := decoder(config).get(name)) is not int or found < 1:
        raise ValueError(f"the config's {name} is {found!r}, not a whole number of 1 or more")
    return found


def _cut(fields: dict[str, Any], total: int, layers: int, drafts: int) -> None:
    for follower, leader in _FOLLOWS.items():
        if follower in fields:
            fields[follower] = [each for each, at in zip(fields[follower], fields[leader], strict=True) if at < layers]
    for name, value in fields.items():
        is_list = isinstance(value, list)
        is_sequence = is_list or (isinstance(value, str) and "pattern" in name)
        if name == "per_layer_config" and value:
            fields[name] = {at: each for at, each in value.items() if int(at) < layers}
        elif name == "num_kv_shared_layers" and value:  # They are the last ones.
            fields[name] = max(value - (total - layers), 0)
        elif isinstance(value, dict) and name != "quantization_config":
            _cut(value, total, layers, drafts)
        elif name.endswith("layer_id") and isinstance(value, int) and value >= layers:
            fields[name] = -1
        elif is_list and name.endswith(_LISTS_OF_LAYERS) and len(set(value)) == len(value):
            fields[name] = [at for at in value if at < layers + (name in _COUNTED_FROM_ONE)]
        elif is_sequence and total <= len(value) <= total + drafts and "token" not in name:
            fields[name] = value[:layers] + value[total:]


def keep_layers(config: dict[str, Any], layers: int) -> None:
    """Keeps the first layers, also in the fields that have an entry for each layer or that name some."""
    if kinds := (fields := decoder(config)).get("layers_block_type"):  # transformers saves no count beside them.
        fields.setdefault("num_hidden_layers", len(kinds))
    if layers > (total := count(config, "num_hidden_layers")):
        raise ValueError(f"--layers {layers} is more than the model's {total}")
    _cut(fields, total, layers, fields.get("num_nextn_predict_layers") or 0)
    fields["num_hidden_layers"] = layers


def _config_file(model: str) -> Path:
    from huggingface_hub import snapshot_download

    path = Path(model).expanduser()
    if not path.exists():
        path = Path(snapshot_download(model, allow_patterns=list(_WANTED)))
    return path / files.CONFIG if path.is_dir() else path


def write(model: str, layers: int | None, folder: Path) -> dict[str, Any]:
    """Makes a folder that vLLM can serve with random weights, from a Hub name, a folder or a config file."""
    config = files.read_json(source := _config_file(model))
    if layers is not None:
        keep_layers(config, layers)
    folder.mkdir()
    for pattern in _WANTED[1:] if source.name == files.CONFIG else ():
        for each in source.parent.glob(pattern):
            shutil.copyfile(each, folder / each.name)
    files.write_json(folder / files.CONFIG, config)
    return config

"""The files of a Hugging Face checkpoint: finding those that transformers reads, and reading them with clear errors."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION, MODELOPT = "generation_config.json", "hf_quant_config.json"
QUANTIZATION = "quantization_config", "compression_config"
NAMED_WEIGHTS = "transformers_weights"
"""The field of a config that names the weights' file or index, in place of the usual ones."""


def is_local(name: str | os.PathLike[str]) -> bool:
    """Whether ``name`` is a folder. If it is not, it must look like a Hub repository's."""
    if (path := Path(name).expanduser()).is_dir():
        return True
    if isinstance(name, os.PathLike) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"checkpoint={os.fspath(name)!r} is not a folder")
    return False


def fetch(name: str | os.PathLike[str], revision: str | None, wanted: Callable[[Path], Iterable[str]]) -> Path:
    """A local folder as it is, or a download from the Hub. ``wanted`` gives patterns, and more as files arrive."""
    from huggingface_hub import snapshot_download

    if is_local(name):
        return Path(name).expanduser()
    patterns = {CONFIG, MODELOPT}
    while True:
        folder = Path(snapshot_download(os.fspath(name), revision=revision, allow_patterns=sorted(patterns)))
        if not (more := set(wanted(folder)) - patterns):
            return folder
        patterns |= more


def folder_of(name: str | os.PathLike[str], revision: str | None, weights: bool = True) -> Path:
    """The folder with a checkpoint's config, and with its weights and generation settings if they are asked for."""
    return fetch(name, revision, lambda folder: [GENERATION, *weight_names(folder)] if weights else [])


def read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"the folder {path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as problem:
        raise ValueError(f"{path} is not valid JSON: {problem}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


def quantization_in(config: Mapping[str, Any]) -> Any:
    """A multimodal model may have it in its language model's config, and an old one under another key. Or None."""
    places = (each for each in (config, config.get("text_config")) if isinstance(each, Mapping))
    found = (each.get(key) for each in places for key in QUANTIZATION)
    return next(filter(None, found), None)


def fields_of(scheme: Mapping[str, Any]) -> Mapping[str, Any]:
    """ModelOpt may keep them one level down."""
    return nested if isinstance(nested := scheme.get("quantization"), dict) else scheme


def method_of(scheme: Mapping[str, Any]) -> Any:
    """A ``quant_method`` in its usual spelling. ModelOpt's may have an ending, or be left out."""
    method = scheme.get("quant_method")
    if isinstance(method, str) and method:
        method = method.lower().replace("compressed_tensors", "compressed-tensors")
        return "modelopt" if method.startswith("modelopt") else method
    return "modelopt" if not method and "quant_algo" in fields_of(scheme) else method


def read_config(folder: Path) -> dict[str, Any]:
    """All of ``config.json``, with the ``quantization_config`` that ModelOpt may keep in a file beside it."""
    config = read_json(folder / CONFIG)
    if quantization_in(config) is None and (folder / MODELOPT).exists():
        config["quantization_config"] = {"quant_method": "modelopt", **read_json(folder / MODELOPT)}
    return config


def quantization_config(folder: Path) -> Any:
    return quantization_in(read_config(folder))


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _open(path: Path, backend: str) -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"the folder {path.parent} has no {path.name}; only safetensors weights are read")
    try:
        return safe_open(path, "pt", backend=backend)
    except SafetensorError as problem:
        with path.open("rb") as file:
            pointer = file.read(23) == b"version https://git-lfs"
        cause = "it is a Git LFS pointer; run git lfs pull" if pointer else problem
        raise ValueError(f"{path} is damaged: {cause}") from None


def _check_inside(names: list[str], source: Path) -> None:
    from transformers.utils.hub import _check_shard_filenames_stay_in_model_dir

    _check_shard_filenames_stay_in_model_dir(names, str(source))


def _entry_points(folder: Path) -> list[str]:
    """The files that transformers looks for, in its order."""
    if (named := read_json(folder / CONFIG).get(NAMED_WEIGHTS)) is None:
        return [WEIGHTS, INDEX]
    if not isinstance(named, str) or not named.endswith((".safetensors", ".safetensors.index.json")):
        raise ValueError(f"{folder / CONFIG} has {NAMED_WEIGHTS}={named!r}; expected a safetensors file or its index")
    _check_inside([named], folder / CONFIG)
    return [named]


def _places(index: Path) -> dict[str, str]:
    """The file that an index gives for each tensor. Empty for a path that is no index."""
    if index.suffix != ".json" or not index.exists():
        return {}
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(each, str) for each in places.values())):
        raise ValueError(f"{index} needs a weight_map that gives each tensor's file")
    _check_inside(sorted(set(places.values())), index)
    return places


def weight_names(folder: Path) -> set[str]:
    return {name for entry in _entry_points(folder) for name in (entry, *_places(folder / entry).values())}


def _entry_point(folder: Path) -> Path:
    """transformers prefers a single file to an index, and vLLM the index. So both count only where they agree."""
    first, *others = (folder / name for name in _entry_points(folder))
    if not others or not others[0].exists():
        return first
    shards = set(_places(others[0]).values())
    if first.exists() and not all((folder / name).exists() for name in shards):
        return first  # save_pretrained removes an earlier save's shards, and leaves their index.
    if first.exists() and WEIGHTS not in shards:
        raise ValueError(
            f"{folder} holds two sets of weights: transformers would read {WEIGHTS}, and vLLM the files that {INDEX} "
            "names. Remove the set that is out of date"
        )
    return others[0]


class Tensors:
    """A checkpoint's tensors. Each file is checked against the index first, and values are read one at a time."""

    def __init__(self, folder: Path, backend: str = "pread") -> None:
        places = _places(entry := _entry_point(folder))
        shards = [folder / name for name in sorted(set(places.values()))] or [entry]
        self.paths = {entry, *shards}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, Path] = {}
        # Opening a file parses the names of all its tensors, so it must not happen once for each.
        self._opened = functools.lru_cache(maxsize=256)(functools.partial(_open, backend=backend))
        for path in shards:
            file = self._opened(path)
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
            if twice := [key for key in shapes if key in self.shapes]:
                raise ValueError(f"{min(twice)} is in {path} and in another file that {entry.name} names")
            self.shapes |= shapes
            self._places |= dict.fromkeys(shapes, path)
        if absent := places.keys() - self.shapes.keys():
            raise ValueError(f"{entry} puts {min(absent)} in {places[min(absent)]}, which does not hold it")

    def read(self, key: str) -> Tensor:
        return self._opened(self._places[key]).get_tensor(key)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, self.read(key)) for key in self.shapes)

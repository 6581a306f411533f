"""The files of a Hugging Face checkpoint: reading them with clear errors, and writing a folder whole or not at all."""

import codecs
import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODELOPT = "hf_quant_config.json"
SHARD_BYTES = 1 << 30
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.txt", "*.py", "LICENSE*", "NOTICE*")
_STAGE = ".incomplete"


def folder_of(name: str | os.PathLike[str], revision: str | None, weights: bool = True) -> Path:
    """A local folder as it is, or the download of a Hub repository."""
    from huggingface_hub import snapshot_download

    if (path := Path(name).expanduser()).is_dir():
        return path
    if isinstance(name, os.PathLike) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"checkpoint={os.fspath(name)!r} is not a folder")
    wanted = [*_COMPANIONS, "*.safetensors"] if weights else [CONFIG, MODELOPT]
    duplicates = ["*/*.safetensors", "consolidated*"]
    return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=duplicates))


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


def quantization_config(folder: Path) -> Any:
    """A multimodal model may have it in its language model's config, and ModelOpt in a file of its own. Or None."""
    config = read_json(folder / CONFIG)
    places = (each for each in (config, config.get("text_config")) if isinstance(each, dict))
    found = next(filter(None, (each.get("quantization_config") for each in places)), None)
    if found is None and (folder / MODELOPT).exists():
        return {"quant_method": "modelopt", **read_json(folder / MODELOPT)}
    return found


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


class Tensors:
    """A checkpoint's tensors. Each file is checked against the index first, and values are read one at a time."""

    def __init__(self, folder: Path, backend: str = "pread") -> None:
        index = folder / INDEX
        places = read_json(index).get("weight_map") if index.exists() else None
        if index.exists() and not (
            isinstance(places, dict) and places and all(isinstance(each, str) for each in places.values())
        ):
            raise ValueError(f"{index} needs a weight_map that gives each tensor's file")
        self._backend = backend
        self._paths = [folder / name for name in sorted(set(places.values()) if places else [WEIGHTS])]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, Path] = {}
        for path in self._paths:
            with _open(path, backend) as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
            if twice := shapes.keys() & self.shapes.keys():
                raise ValueError(f"{min(twice)} is in {path} and in another file that {INDEX} names")
            self.shapes |= shapes
            self._places |= dict.fromkeys(shapes, path)
        if places and (absent := places.keys() - self.shapes.keys()):
            raise ValueError(f"{index} puts {min(absent)} in {places[min(absent)]}, which does not hold it")

    def read(self, key: str) -> Tensor:
        with _open(self._places[key], self._backend) as file:
            return file.get_tensor(key)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for path in self._paths:
            with _open(path, self._backend) as file:
                for key in file.offset_keys():
                    yield key, file.get_tensor(key)


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(each.name != _STAGE for each in folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; nothing is ever overwritten")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder to write in. Its files move into ``folder`` only on success, with the config last."""
    check_unused(folder)
    created, stage = not folder.exists(), folder / _STAGE
    try:
        lock = filelock.FileLock(stage / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"another process is writing {folder}") from None
    with lock:
        try:
            check_unused(folder)
            shutil.rmtree(stage / "files", ignore_errors=True)  # What a killed run left.
            (stage / "files").mkdir()
            yield stage / "files"
            for path in sorted((stage / "files").iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if created and not any(folder.iterdir()):
                folder.rmdir()


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> int:
    """Writes shards as they fill, so that only one is in memory, and returns the tensors' size in bytes."""
    from safetensors.torch import save_file

    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save_file(shard, path := folder / f"{len(written)}.part", {"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors would let only the owner read it.
        written.append(list(shard))
        shard.clear()

    total = held = 0
    for key, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        tensor = tensor.cpu().contiguous()
        shard[key] = tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = f"model-{number + 1:05}-of-{len(written):05}.safetensors" if len(written) > 1 else WEIGHTS
        (folder / f"{number}.part").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(written) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    return total


def copy_companions(source: Path, target: Path) -> None:
    """Copies the tokenizer, chat templates, processor and generation settings, and the licence."""
    for path in source.iterdir():
        about_weights = path.name in (CONFIG, "params.json") or path.name.endswith(".index.json")
        if path.is_file() and not about_weights and any(map(path.match, _COMPANIONS)):
            content = path.read_bytes()
            (target / path.name).write_bytes(content.removeprefix(codecs.BOM_UTF8))
    if (templates := source / "additional_chat_templates").is_dir():
        shutil.copytree(templates, target / templates.name)

"""Writes a folder of shards, whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
from torch import Tensor

from mx_kernels.models import files

SHARD_BYTES = 1 << 30
_STAGE = ".incomplete"


def check_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(each.name != _STAGE for each in folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; nothing is ever overwritten")


@contextlib.contextmanager
def staged(folder: Path, mode: int = 0o777) -> Iterator[Path]:
    """A hidden folder to write in. Its files move into ``folder`` only on success, with the config last.

    A ``folder`` that is new gets ``mode``, less the umask.
    """
    check_unused(folder)
    created, stage = not folder.exists(), folder / _STAGE
    folder.mkdir(mode | 0o700, parents=True, exist_ok=True)
    stage.mkdir(0o700, exist_ok=True)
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
            for path in sorted((stage / "files").iterdir(), key=lambda path: path.name == files.CONFIG):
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
    addresses: set[int] = set()

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", {"format": "pt"})
        written.append(list(shard))
        shard.clear()
        addresses.clear()

    total = held = 0
    for key, tensor in tensors:
        if shard and held + tensor.nbytes > SHARD_BYTES:
            flush()
            held = 0
        tensor = tensor.cpu().contiguous()
        if tensor.untyped_storage().nbytes() != tensor.nbytes or tensor.data_ptr() in addresses:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        shard[key] = tensor
        addresses.add(tensor.data_ptr())
        total, held = total + tensor.nbytes, held + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, keys in enumerate(written):
        name = f"model-{number + 1:05}-of-{len(written):05}.safetensors" if len(written) > 1 else files.WEIGHTS
        (folder / f"{number}.part").rename(folder / name)
        places |= dict.fromkeys(keys, name)
    if len(written) > 1:
        files.write_json(folder / files.INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    return total


def set_modes(folder: Path, mode: int) -> None:
    """Gives each file in a new folder ``mode``, less the umask. safetensors would let only the owner read its own."""
    for name in os.listdir(folder):
        (folder / name).chmod(folder.stat().st_mode & mode & 0o666 | 0o600)

"""Builds kernels on first use, into a cache that concurrent processes share.

A cached file is named by a hash of its sources, flags and compiler, and ends in the SHA-256 of its contents. It is
published by a rename, so a build that is killed leaves nothing to load, and a damaged file is built again.
"""

import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

logger = logging.getLogger("mx_kernels")
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Build:
    """``command`` followed by an output path makes the file. ``key`` holds all else on which it depends."""

    name: str
    suffix: str
    command: tuple[str, ...]
    sources: tuple[Path, ...]
    key: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()

    def path(self, cache: str | None) -> Path:
        digest = hashlib.sha256(repr((self.key, [source.read_bytes() for source in self.sources])).encode())
        return cache_dir(cache) / f"{self.name}-{digest.hexdigest()[:16]}{self.suffix}"


def expand(path: str) -> str | None:
    """A path as someone typed it, made absolute; None if it is blank."""
    return os.path.abspath(os.path.expanduser(path.strip())) if path.strip() else None


def cache_dir(cache: str | None) -> Path:
    """``cache`` is the ``cache_dir`` setting."""
    return Path(cache or platformdirs.user_cache_dir("mx-fusion-passes"))


def _is_whole(path: Path) -> bool:
    contents = path.read_bytes() if path.is_file() else b""
    return hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]


def _compile(build: Build, path: Path) -> None:
    logger.info("building %s", path)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **dict(build.environment)}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as folder:
        output = Path(folder, path.name)
        result = subprocess.run([*build.command, output], env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(
                f"building {build.name} failed with status {result.returncode}; MX_FUSION_GEMM_BACKEND=triton needs "
                f"no build.\n{subprocess.list2cmdline(build.command)}\n{(result.stdout + result.stderr)[-4000:]}"
            )
        contents = output.read_bytes()
        output.write_bytes(contents + hashlib.sha256(contents).digest())
        output.replace(path)


def _ensure(build: Build, cache: str | None) -> Path:
    path = build.path(cache)
    try:
        if not _is_whole(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"):
                if not _is_whole(path):
                    _compile(build, path)
    except OSError as error:
        raise RuntimeError(
            f"cannot build {build.name} in the kernel cache {path.parent} ({error}): point MX_FUSION_CACHE_DIR at a "
            "writable folder, or fill this one beforehand with `mx-fusion warmup`"
        ) from error
    return path


def ensure(builds: Iterable[Build], cache: str | None) -> Iterator[Path]:
    """Yields the file of each build in order, making those that are missing in parallel."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(lambda build: _ensure(build, cache), builds)

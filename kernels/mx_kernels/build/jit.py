"""Builds kernels on first use, into a cache that concurrent processes share.

A cached file is named by a hash of its sources, its flags and the host's architecture, and ends in the SHA-256 of its
contents. It is published by a rename, so a killed build leaves nothing to load, and a damaged file is built again.
"""

import contextlib
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

logger = logging.getLogger("mx_kernels")
_DIGEST_BYTES = hashlib.sha256().digest_size
QUIET_WAIT, LONGEST_WAIT = 20, 300
"""Seconds behind another process's build before saying so, and before building without it."""
_ABANDONED_AFTER = 86400
_in_background: dict[tuple["Build", str | None], threading.Event] = {}
"""Each build that ``begin`` has taken on for a cache, with whether it has ended."""
os.register_at_fork(after_in_child=_in_background.clear)


@dataclass(frozen=True)
class Build:
    """``command`` followed by an output path makes the file. ``key`` holds all else on which it depends."""

    name: str
    suffix: str
    command: tuple[str, ...]
    sources: tuple[Path, ...]
    key: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()
    tags: tuple[str, ...] = ("",)
    """Endings of the name under which a cached file will do, best first. ``command`` makes the first."""
    obstacle: str | None = None
    """Why ``command`` cannot run here, so that only a cached file will do."""

    def paths(self, cache: str | None) -> list[Path]:
        contents = [source.read_bytes() for source in self.sources]
        digest = hashlib.sha256(repr((platform.machine(), self.key, contents)).encode()).hexdigest()[:16]
        return [cache_dir(cache) / f"{self.name}-{digest}{tag}{self.suffix}" for tag in self.tags]


def expand(path: str) -> str | None:
    """A path as someone typed it, made absolute; None if it is blank."""
    return os.path.abspath(os.path.expanduser(path.strip())) if path.strip() else None


def cache_dir(cache: str | None) -> Path:
    """``cache`` is the ``cache_dir`` setting."""
    return Path(cache or platformdirs.user_cache_dir("mx-fusion-passes"))


def _is_whole(path: Path) -> bool:
    contents = path.read_bytes() if path.is_file() else b""
    return hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]


def cached(build: Build, cache: str | None) -> Path | None:
    return next(filter(_is_whole, build.paths(cache)), None)


def _sweep(folder: Path) -> None:
    """Removes what killed builds left, Triton's among them."""
    for leftover in (*folder.glob("building-*"), *folder.glob("triton/*/tmp.pid_*")):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(leftover)


@contextlib.contextmanager
def _mortal_group() -> Iterator[int]:
    """A process group that ends with this process, even if that is killed: its leader waits for a pipe to close."""
    with subprocess.Popen(["/bin/sh", "-c", "read _; kill 0"], stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            leader.kill()  # A fork of this process may hold the pipe open.


def _compile(build: Build, path: Path, is_background: bool) -> None:
    logger.info("building %s", path)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **dict(build.environment)}
    _sweep(path.parent)
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as folder,
        _mortal_group() if is_background else contextlib.nullcontext() as group,
    ):
        output = Path(folder, path.name)
        result = subprocess.run(
            [*build.command, output],
            env=environment,
            capture_output=True,
            errors="backslashreplace",
            process_group=group,
        )
        if result.returncode:
            raise RuntimeError(
                f"building {build.name} failed with status {result.returncode}; MX_FUSION_GEMM_BACKEND=triton needs "
                f"no build.\n{subprocess.list2cmdline(build.command)}\n{(result.stdout + result.stderr)[-4000:]}"
            )
        contents = output.read_bytes()
        output.write_bytes(contents + hashlib.sha256(contents).digest())
        output.replace(path)


@contextlib.contextmanager
def _turn(path: Path, is_background: bool) -> Iterator[None]:
    """The lock only saves work, since publishing is atomic. So a process that is suspended cannot hold up the rest."""
    lock = filelock.FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=QUIET_WAIT)
    except filelock.Timeout:
        level = logging.DEBUG if is_background else logging.WARNING  # Ranks all begin the same builds.
        logger.log(level, "waiting up to %d s for another process that is building %s", LONGEST_WAIT, path)
        try:
            lock.acquire(timeout=LONGEST_WAIT)
        except filelock.Timeout:
            logger.warning("another process still holds %s, so this one builds the kernel too", lock.lock_file)
    try:
        yield
    finally:
        lock.release()


def _ensure(build: Build, cache: str | None, is_background: bool = False) -> Path:
    try:
        if path := cached(build, cache):
            return path
        if not is_background and (ended := _in_background.get((build, cache))) and not ended.is_set():
            logger.info("%s is needed, and is still being built", build.name)
            ended.wait()
            return _ensure(build, cache)
        if build.obstacle:
            raise RuntimeError(f"{build.name} is not in the kernel cache {cache_dir(cache)}, and {build.obstacle}")
        path = build.paths(cache)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        with _turn(path, is_background):
            if not _is_whole(path):
                _compile(build, path, is_background)
    except OSError as error:
        raise RuntimeError(
            f"cannot build {build.name} in the kernel cache {cache_dir(cache)} ({error}): point MX_FUSION_CACHE_DIR "
            "at a writable folder, or fill this one beforehand with `mx-fusion warmup`"
        ) from error
    return path


def ensure(builds: Iterable[Build], cache: str | None) -> Iterator[Path]:
    """Yields the file of each build in order, making those that are missing in parallel."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(lambda build: _ensure(build, cache), builds)


def begin(builds: Iterable[Build], cache: str | None) -> None:
    """Starts to make the files in order, one for each core, and returns. The process may exit at any time.

    ``ensure`` waits for a build that was begun. If that failed, it tries once more, and so raises the error.
    """
    new = {(each, cache): threading.Event() for each in builds if (each, cache) not in _in_background}
    _in_background.update(new)
    waiting = deque(new.items())

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                (build, _), ended = waiting.popleft()
                try:
                    _ensure(build, cache, is_background=True)
                except Exception as error:
                    logger.debug("%s was not built in the background: %s", build.name, error)
                finally:
                    ended.set()

    # The interpreter would wait for a pool's threads before it exits.
    for _ in range(min(len(new), len(os.sched_getaffinity(0)))):
        threading.Thread(target=work, name="mx-kernels-build", daemon=True).start()

"""The kernel cache, with a stand-in compiler that counts its runs."""

import logging
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import filelock
import pytest

from mx_kernels.build import jit
from mx_kernels.plan import options

COMPILER = """
import pathlib, sys, time
folder, output = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[1])
with open(folder / "runs", "a") as runs:
    runs.write("x")
output.write_text("half")
time.sleep(60 if (folder / "hang").exists() else 0.2)
output.write_text("kernel")
"""


@pytest.fixture
def build(tmp_path):
    source = tmp_path / "compiler.py"
    source.write_text(COMPILER)
    return jit.Build("kernel", ".o", (sys.executable, str(source)), (source,), ("flags",))


def ensure(build, cache="cache"):
    return next(jit.ensure([build], options.resolve(cache_dir=build.sources[0].parent / cache).cache_dir))


def runs(build):
    counter = build.sources[0].with_name("runs")
    return len(counter.read_text()) if counter.exists() else 0


def test_a_build_is_reused_until_its_source_or_key_changes(build):
    first = ensure(build)
    assert ensure(build) == first and runs(build) == 1
    assert ensure(replace(build, key=("other flags",))) != first
    build.sources[0].write_text(COMPILER + "\n")
    assert ensure(build) != first and runs(build) == 3


def test_concurrent_processes_build_once(build):
    with ProcessPoolExecutor(4, get_context("fork")) as pool:
        (path,) = set(pool.map(ensure, [build] * 4))
    assert path.read_bytes().startswith(b"kernel") and runs(build) == 1


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"K" + data[1:]])
def test_a_damaged_file_is_built_again(build, damage):
    path = ensure(build)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert ensure(build).read_bytes() == whole and runs(build) == 2


def test_a_killed_build_leaves_nothing_to_load_and_no_lock(build, tmp_path):
    (tmp_path / "hang").touch()
    child = get_context("fork").Process(target=lambda: (os.setsid(), ensure(build)))
    child.start()
    deadline = time.monotonic() + 60
    while not runs(build) and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(child.pid, signal.SIGKILL)
    child.join()
    assert not list(tmp_path.glob("cache/*.o"))
    (tmp_path / "hang").unlink()
    assert ensure(build).read_bytes().startswith(b"kernel")


def test_a_filled_cache_is_only_read(build, monkeypatch):
    path = ensure(build)
    monkeypatch.setattr(jit, "filelock", None)
    monkeypatch.setattr(subprocess, "run", None)
    assert ensure(build) == path


def test_a_cache_that_cannot_be_written_says_what_to_do(build):
    with pytest.raises(RuntimeError, match="MX_FUSION_CACHE_DIR"):
        ensure(build, cache="compiler.py/cache")


def test_a_failed_build_shows_the_compilers_message(build):
    build.sources[0].write_text("raise SystemExit('unsupported GNU version')")
    with pytest.raises(RuntimeError, match=r"(?s)building kernel failed.*unsupported GNU version"):
        ensure(build)


def test_a_message_that_is_not_utf8_is_shown(build):
    build.sources[0].write_text(r"import os; os.write(2, b'/home/ren\xe9: unsupported GNU version'); exit(1)")
    with pytest.raises(RuntimeError, match=r"ren\\xe9: unsupported GNU version"):
        ensure(build)


def test_each_processor_has_its_own_files(build, monkeypatch):
    first = ensure(build)
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert ensure(build) != first and runs(build) == 2


def test_a_stalled_build_is_reported_and_then_left_behind(build, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(jit, "QUIET_WAIT", 0.1)
    monkeypatch.setattr(jit, "LONGEST_WAIT", 0.1)
    (path,) = build.paths(str(tmp_path / "cache"))
    with filelock.FileLock(f"{path}.lock"):
        assert ensure(build).read_bytes().startswith(b"kernel")
    assert f"for another process that is building {path}" in caplog.text and "still holds" in caplog.text


def test_a_build_clears_old_leftovers_and_spares_running_builds(build, tmp_path):
    old, recent = ([tmp_path / f"cache/{start}{age}" for start in ("building-", "triton/key/tmp.pid_")] for age in "ab")
    for folder in old + recent:
        folder.mkdir(parents=True)
        (folder / "kernel").write_text("half")
    for folder in old:
        os.utime(folder, (time.time() - 2 * 86400,) * 2)
    ensure(build)
    assert [folder.exists() for folder in old + recent] == [False, False, True, True]


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_build_that_was_begun_is_awaited_with_no_warning(build, monkeypatch, tmp_path, caplog):
    """Another rank holds the lock at first."""
    monkeypatch.setattr(jit, "QUIET_WAIT", 0.01)
    caplog.set_level(logging.DEBUG, "mx_kernels")
    with filelock.FileLock(f"{build.paths(cache := str(tmp_path / 'cache'))[0]}.lock"):
        jit.begin([build], cache)
        until(lambda: "for another process" in caplog.text)
    assert ensure(build).read_bytes().startswith(b"kernel") and runs(build) == 1
    assert max(record.levelno for record in caplog.records) == logging.INFO


def test_a_build_that_fails_in_the_background_raises_where_it_is_needed(build, tmp_path):
    build.sources[0].write_text("raise SystemExit('unsupported GNU version')")
    jit.begin([build], str(tmp_path / "cache"))
    with pytest.raises(RuntimeError, match=r"(?s)building kernel failed.*unsupported GNU version"):
        ensure(build)


def test_beginning_with_a_filled_cache_builds_nothing(build, tmp_path):
    ensure(build)
    jit.begin([build], cache := str(tmp_path / "cache"))
    assert jit._in_background[build, cache].wait(30) and runs(build) == 1


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"], ids=["exit", "killed"])
def test_background_builds_neither_delay_nor_outlive_their_process(tmp_path, ending):
    """The compiler has a child of its own, as nvcc does."""
    script = f"""if True:
        import os, runpy, time
        jit = runpy.run_path({jit.__file__!r})
        command = "sh", "-c", "sleep 100 & echo $! > new; mv new child; wait"
        jit["begin"]([jit["Build"]("kernel", ".o", command, (), ())], "cache")
        while not os.path.exists("child"):
            time.sleep(0.02)
        {ending}"""
    assert not subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=50, capture_output=True).stderr
    child = Path("/proc", (tmp_path / "child").read_text().strip(), "cwd")
    until(lambda: not child.exists())

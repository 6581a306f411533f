"""What a machine lacks is named, with how to get it."""

import importlib.util
import shutil
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch

from mx_kernels.backends import Problem
from mx_kernels.backends.hopper import cutlass
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.backends.triton import launch, producers
from mx_kernels.build import jit, machine
from mx_kernels.plan import dispatch, options, tuning
from mx_kernels.spec.formats import FOLDED

missing = machine.missing.__wrapped__
PROBLEM = Problem("sm_90", "mxfp8", "mxfp8", 64, 64, FOLDED)
NVCC = r"""#!/bin/sh
[ "$1" = --version ] && printf 'Built by ren\351\nCuda compilation tools, release {release}' && exit
for output; do :; done; printf '{release}' > "$output"
"""


@pytest.fixture(autouse=True)
def a_machine(monkeypatch, tmp_path):
    """It has an empty cache and a driver for CUDA 13."""
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(machine, "driver_cuda", lambda: 13)


def install_nvcc(home, release, monkeypatch):
    (path := home / "bin" / "nvcc").parent.mkdir(parents=True)
    path.write_text(NVCC.format(release=release))
    path.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(home))
    return path


@pytest.mark.parametrize(("release", "shown"), [("11.8, V11.8.89", "11.8"), ("12.2, V12.2.140", "12.2"), ("?", "0.0")])
def test_an_old_nvcc(tmp_path, monkeypatch, release, shown):
    path = install_nvcc(tmp_path, release, monkeypatch)
    assert missing("hopper.cutlass").startswith(f"{path} is release {shown}: install CUDA toolkit 12.3 or later")


@pytest.mark.parametrize("release", ["12.3", "12.10", "13.0"])
def test_a_recent_nvcc(tmp_path, monkeypatch, release):
    install_nvcc(tmp_path, release, monkeypatch)
    assert missing("hopper.cutlass") is None


def test_with_no_nvcc_cutedsl_takes_every_m(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *args, **keywords: None)
    chosen = dispatch.choose(PROBLEM, options.resolve(), missing)
    assert chosen.at(4096).name == "cutedsl"
    assert "nvcc was not found: install CUDA toolkit" in chosen.passed_over[0]


def test_an_nvcc_newer_than_the_driver(tmp_path, monkeypatch):
    path = install_nvcc(tmp_path, "14.1", monkeypatch)
    assert missing("hopper.cutlass").startswith(
        f"{path} is release 14.1, but the driver runs nothing newer than CUDA 13"
    )
    monkeypatch.setattr(machine, "driver_cuda", lambda: None)
    assert missing("hopper.cutlass") is None


def test_an_nvcc_that_cannot_start(tmp_path, monkeypatch):
    install_nvcc(tmp_path, "13.0", monkeypatch).write_bytes(b"\x7fELF")
    assert "is release 0.0" in missing("hopper.cutlass")


def libraries():
    return [path.read_bytes()[:4] for path in jit.ensure(cutlass.builds(PROBLEM), options.resolve().cache_dir)]


def high_backend():
    return dispatch.choose(PROBLEM, options.resolve(), missing).high.name


@pytest.mark.parametrize("at_start", [None, "11.8", "12.8", "13.0", "14.0"])
def test_a_full_cache_needs_no_nvcc_and_may_move(tmp_path, monkeypatch, at_start):
    install_nvcc(tmp_path / "builder", "13.2", monkeypatch)
    built = libraries()
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str((tmp_path / "cache").rename(tmp_path / "moved")))
    path = at_start and str(install_nvcc(tmp_path / "server", at_start, monkeypatch))
    monkeypatch.setattr(machine, "nvcc", lambda: path)
    assert high_backend() == "cutlass" and libraries() == built and set(built) == {b"13.2"}


def test_with_no_nvcc_compiled_graphs_are_keyed_by_the_libraries_at_hand(tmp_path, monkeypatch):
    install_nvcc(tmp_path, "13.2", monkeypatch)
    with_nvcc = tuning.fingerprint(options.resolve())
    libraries()
    assert tuning.fingerprint(options.resolve()) == with_nvcc
    monkeypatch.setattr(machine, "nvcc", lambda: None)
    full = tuning.fingerprint(options.resolve())
    next(tmp_path.glob("cache/*.so")).unlink()
    assert tuning.fingerprint(options.resolve()) != full


def test_experts_need_no_nvcc_once_their_own_libraries_are_built(tmp_path, monkeypatch):
    def high_without_nvcc():
        with mock.patch.object(machine, "nvcc", lambda: None):
            return dispatch.choose(experts, options.resolve(), missing).high.name

    experts = Problem("sm_90", "mxfp4-experts", "mxfp8", 128, 64, FOLDED)
    install_nvcc(tmp_path, "13.2", monkeypatch)
    libraries()
    assert high_without_nvcc() == "triton"
    list(jit.ensure(grouped.builds(experts), options.resolve().cache_dir))
    assert high_without_nvcc() == "cutlass"


@pytest.mark.parametrize("fault", ["a file is damaged", "the driver is older"])
def test_a_cache_that_will_not_do_is_a_fallback(tmp_path, monkeypatch, fault):
    install_nvcc(tmp_path, "13.2", monkeypatch)
    libraries()
    monkeypatch.setattr(machine, "nvcc", lambda: None)
    if fault == "a file is damaged":
        next(tmp_path.glob("cache/*.so")).write_bytes(b"half")
    else:
        monkeypatch.setattr(machine, "driver_cuda", lambda: 12)
    assert high_backend() == "cutedsl"
    with pytest.raises(RuntimeError, match=r"is not in the kernel cache .*, and nvcc was not found"):
        libraries()


def test_tritons_kernels_are_found_in_a_cache_that_has_moved(tmp_path, monkeypatch):
    def compiled():
        with launch.cached():
            kernel = launch.compile_variant(variant, "sm_90")
        return kernel.kernel, Path(kernel.metadata_group["mx_quantize.cubin"]).stat().st_mtime_ns

    variant = producers.variants("quantize", torch.bfloat16, 32, "mxfp8", "row_major")[0]
    first = compiled()
    monkeypatch.setenv("MX_FUSION_CACHE_DIR", str((tmp_path / "cache").rename(tmp_path / "moved")))
    assert compiled() == first


def test_the_nvcc_extra_is_found_with_no_toolkit(monkeypatch):
    if not list(metadata.distributions(name="nvidia-cuda-nvcc")) or not str(torch.version.cuda).startswith("13"):
        pytest.skip("needs the nvcc extra, beside a CUDA 13 build of torch")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, path: which(name, path=path.rpartition(":")[2]))
    assert machine.nvcc().endswith("nvidia/cu13/bin/nvcc") and missing("hopper.cutlass") is None


def test_the_unrelated_aiter_package_is_neither_imported_nor_used(tmp_path, monkeypatch):
    (package := tmp_path / "aiter").mkdir()
    (package / "__init__.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiter", raising=False)
    chosen = dispatch.choose(Problem("gfx950", "mxfp4", "mxfp4", 64, 64, "row_major"), options.resolve(), missing)
    assert chosen.at(1).name == "triton"
    assert f"{package} is an unrelated library: install AMD's from https://" in chosen.passed_over[0]
    (package / "ops" / "triton").mkdir(parents=True)
    assert missing("aiter") is None


def test_a_missing_package_is_named_as_pip_knows_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert missing("hopper.cutedsl").endswith("pip install nvidia-cutlass-dsl apache-tvm-ffi")
    assert missing("hopper.cutlass").endswith("pip install nvidia-cutlass")
    assert missing("flashinfer").endswith("pip install flashinfer-python")

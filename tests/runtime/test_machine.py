"""What a machine lacks is named, with how to get it."""

import importlib.util
import shutil
import sys
from importlib import metadata

import pytest
import torch

from mx_kernels.backends import Problem
from mx_kernels.build import machine
from mx_kernels.plan import dispatch, options
from mx_kernels.spec.formats import FOLDED

missing = machine.missing.__wrapped__


def install_nvcc(home, release, monkeypatch):
    (path := home / "bin" / "nvcc").parent.mkdir()
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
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
    chosen = dispatch.choose(Problem("sm_90", "mxfp8", "mxfp8", 64, 64, FOLDED), options.resolve(), missing)
    assert chosen.at(4096).name == "cutedsl"
    assert "nvcc was not found: install CUDA toolkit" in chosen.passed_over[0]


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

"""What this machine has: its GPU's architecture, and the compilers and libraries that each backend needs."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

MIN_NVCC = (12, 3)


@functools.cache
def device_arch(device: torch.device) -> str:
    """A name such as "sm_90", "gfx950" or "cpu"."""
    if device.type != "cuda":
        return "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.submodule_search_locations[0]) if spec and spec.submodule_search_locations else None


def cutlass_headers() -> Path | None:
    package = _package_folder("cutlass_library")
    return package / "source" / "include" if package and (package / "source/include/cute").is_dir() else None


def nvcc() -> str | None:
    """From a CUDA toolkit, or else from NVIDIA's wheels for PyTorch's major version of CUDA."""
    wheels = f"{sysconfig.get_path('platlib')}/nvidia/cu{(torch.version.cuda or '13').partition('.')[0]}/bin"
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = [*(f"{home}/bin" for home in homes), os.environ.get("PATH", ""), "/usr/local/cuda/bin", wheels]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


@functools.cache
def nvcc_version(path: str) -> tuple[int, int]:
    """The release of an nvcc, or (0, 0) if it does not say."""
    try:
        said = subprocess.run([path, "--version"], capture_output=True, errors="replace").stdout
    except OSError:  # such as one for another processor
        return 0, 0
    found = re.search(r"release (\d+)\.(\d+)", said)
    return (int(found[1]), int(found[2])) if found else (0, 0)


@functools.cache
def driver_cuda() -> int | None:
    """The newest major release of CUDA that NVIDIA's driver runs, or None if there is no driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 or None


def nvcc_obstacle() -> str | None:
    """Why no CUDA library can be built for this machine and how to fix that, or None."""
    needed = "install CUDA toolkit {}.{} or later and set CUDA_HOME, or install this package's nvcc extra".format(
        *MIN_NVCC
    )
    if (path := nvcc()) is None:
        return f"nvcc was not found: {needed}"
    major, minor = nvcc_version(path)
    if (major, minor) < MIN_NVCC:
        return f"{path} is release {major}.{minor}: {needed}"
    if (driver := driver_cuda()) and major > driver:
        return (
            f"{path} is release {major}.{minor}, but the driver runs nothing newer than CUDA {driver}: update the "
            f"driver, or set CUDA_HOME to a toolkit of CUDA {driver}"
        )
    return None


def _missing_for_aiter() -> str | None:
    package = _package_folder("aiter")
    if package and (package / "ops" / "triton").is_dir():
        return None
    found = f"the aiter package at {package} is an unrelated library" if package else "AITER is missing"
    return f"{found}: install AMD's from https://github.com/ROCm/aiter"


@functools.cache
def missing(module: str) -> str | None:
    """Why the named module of ``mx_kernels.backends`` cannot run here and how to fix that, or None if it can."""
    if module == "hopper.cutlass":
        return nvcc_obstacle() if cutlass_headers() else "the CUTLASS headers are missing: pip install nvidia-cutlass"
    if module == "aiter":
        return _missing_for_aiter()
    packages = {
        "hopper.cutedsl": {"cutlass": "nvidia-cutlass-dsl", "tvm_ffi": "apache-tvm-ffi"},
        "flashinfer": {"flashinfer": "flashinfer-python"},
        "triton": {"triton": "triton"},
        "cpu": {},
    }[module]
    absent = [distribution for name, distribution in packages.items() if importlib.util.find_spec(name) is None]
    return f"a package is missing: pip install {' '.join(absent)}" if absent else None

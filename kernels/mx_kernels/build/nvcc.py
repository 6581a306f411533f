"""How a CUDA source becomes a library for sm_90a."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from mx_kernels.build import jit, machine

_FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "-DCUTLASS_ENABLE_GDC_FOR_SM90", "--expt-relaxed-constexpr"),
    *("-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
)


def build(name: str, source: Path, headers: Iterable[Path], defines: Mapping[str, object]) -> jit.Build:
    """A library of ``source``, which may include CUTLASS and ``headers``, each by its bare name.

    Its key holds no path and no compiler, so a cache serves any machine whose driver runs its major release of CUDA.
    """
    nvcc, cutlass, headers = str(machine.nvcc()), Path(str(machine.cutlass_headers())), tuple(headers)
    flags = (*_FLAGS, *(f"-D{macro}={value}" for macro, value in defines.items()))
    includes = (f"-I{folder}" for folder in dict.fromkeys([cutlass, *(each.parent for each in headers)]))
    # NVIDIA's wheels keep the run-time library where nvcc does not look.
    libraries = Path(nvcc).parent.parent / "lib"
    obstacle = machine.nvcc_obstacle()
    own = [] if obstacle else [machine.nvcc_version(nvcc)[0]]
    runnable = range(machine.driver_cuda() or 0, machine.MIN_NVCC[0] - 1, -1)
    return jit.Build(
        name=name,
        suffix=".so",
        command=(nvcc, *flags, *includes, f"-L{libraries}", str(source), "-o"),
        sources=(source, *headers, cutlass / "cutlass/version.h"),
        key=flags,
        tags=tuple(f"-cuda{major}" for major in dict.fromkeys([*own, *runnable])),
        obstacle=obstacle,
    )

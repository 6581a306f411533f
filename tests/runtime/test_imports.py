"""The run-time side stands alone."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import mx_kernels

PACKAGE = Path(mx_kernels.__file__).parent


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_importing_loads_no_compiler_and_no_gpu_library():
    script = "import sys, mx_kernels; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    loaded = set(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split())
    assert "mx_kernels.ops" in loaded
    assert not loaded & {"torch._inductor", "triton", "cutlass", "vllm", "transformers", "fusion_passes"}


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        upward = [name for name in imports_of(path) if name.startswith(("fusion_passes", "vllm", "torch._inductor"))]
        assert not upward, path


def test_the_kernels_folder_does_not_shadow_hugging_faces_package():
    assert not (Path(__file__).parents[2] / "kernels" / "__init__.py").exists()

"""After `mx-fusion warmup` with the GPU hidden, a start on the GPU builds no kernel."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

START = """
import torch, mx_kernels as mx
from fusion_passes.cli.demo import GatedMLP

mx.quantize_model(model := GatedMLP(512, 512).to("cuda", torch.bfloat16))
with torch.no_grad():
    for run in (torch.compile(model, backend="mx_fusion", options={"strict": True}), model):
        for m in (300, 2):
            assert run(torch.randn(m, 512, device="cuda", dtype=torch.bfloat16)).isfinite().all()
"""


def test_a_start_after_warmup_builds_nothing(tmp_path):
    """The CUTLASS backend is left out, since its builds are slow and are keyed as CuTeDSL's are."""

    def python(*arguments, **more):
        settings = {"MX_FUSION_CACHE_DIR": str(tmp_path), "MX_FUSION_GEMM_BACKEND": "cutedsl"}
        environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path), **more}
        subprocess.run([sys.executable, *arguments], env=environment, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.suffix in (".o", ".cubin")}

    command = ["-m", "fusion_passes.cli", "warmup", "--shape", "512x512", "--weights", "mxfp8", "--arch", "sm_90"]
    warm = python(*command, CUDA_VISIBLE_DEVICES="")
    assert {path.suffix for path in warm} == {".o", ".cubin"}
    assert python("-c", START) == warm

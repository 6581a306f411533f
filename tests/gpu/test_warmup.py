"""After `mx-fusion warmup` with the GPU hidden, a start from that cache needs no nvcc and writes nothing."""

import os
import shutil
import subprocess
import sys

import pytest

from mx_kernels.build import jit
from mx_kernels.plan import options

pytestmark = pytest.mark.gpu

START = """
import copy, os, torch, mx_kernels as mx
from fusion_passes.cli.demo import GatedMLP
from mx_kernels.build import machine
from mx_kernels.plan import dispatch

machine.nvcc = lambda: None
# Permissions do not bind root, so this says what a read-only mount would.
access, cache = os.access, os.environ["MX_FUSION_CACHE_DIR"]
os.access = lambda path, mode, **rest: access(path, mode, **rest) and not (mode & os.W_OK and cache in str(path))
ran = []
def watched(plan, m, backend, bias_dtype, direct=dispatch.Plan.direct):
    launch = direct(plan, m, backend, bias_dtype)
    return launch and (lambda *addresses: (ran.append(plan.buckets.at(m).name), launch(*addresses)))
dispatch.Plan.direct = watched

torch.manual_seed(0)
on_cpu = GatedMLP(512, 512).bfloat16()
model = copy.deepcopy(on_cpu).cuda()
mx.quantize_model(on_cpu), mx.quantize_model(model)
with torch.no_grad():
    for run in (torch.compile(model, backend="mx_fusion"), model):
        for m, backend in ((300, "cutlass"), (2, "cutedsl")):
            ran.clear()
            x = torch.randn(m, 512, dtype=torch.bfloat16)
            out, expected = run(x.cuda()).float().cpu(), on_cpu(x).float()
            assert ran == [backend] * 2, ran
            assert (error := (out - expected).norm() / expected.norm()) < 6e-2, error  # two sites, of 3e-2 each
"""


def test_a_start_from_a_warm_cache_runs_cutlass_with_no_nvcc(tmp_path):
    def python(cache, *arguments, **more):
        settings = {"MX_FUSION_CACHE_DIR": str(cache), "MX_FUSION_STRICT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, *arguments], env=os.environ | settings | more, check=True)
        return {path.relative_to(cache): path.stat().st_mtime_ns for path in cache.rglob("*")}

    (built := tmp_path / "built").mkdir()
    for library in jit.cache_dir(options.resolve().cache_dir).glob("*.so"):  # Each takes half a minute to build.
        shutil.copy(library, built)
    command = ["-m", "fusion_passes.cli", "warmup", "--shape", "512x512", "--weights", "mxfp8", "--arch", "sm_90"]
    warm = python(built, *command, CUDA_VISIBLE_DEVICES="")
    assert {path.suffix for path in warm} >= {".so", ".o", ".cubin"}

    mounted = built.rename(tmp_path / "mounted")
    subprocess.run(["chmod", "-R", "a-w", mounted], check=True)
    try:
        assert python(mounted, "-c", START) == warm
    finally:
        subprocess.run(["chmod", "-R", "u+w", mounted], check=True)

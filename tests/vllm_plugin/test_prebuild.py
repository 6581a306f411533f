"""The kernels that begin to build before the weights load are those that the model then runs, and no others."""

from dataclasses import replace

import pytest

from tests.vllm_plugin.cases import Case
from tests.vllm_plugin.test_experts import GPT_OSS
from tests.vllm_plugin.test_fp8 import MOE
from tests.vllm_plugin.test_weights import EAGER

ARCH = "sm_90"
CUT = {"MX_FUSION_LOW_M_MAX": "23"}
"""A cut-off of its own keeps these graphs apart from other tests' in the compile caches."""
CASES = {
    "compiled": Case(format="mxfp4", environment=CUT),
    "eager": Case(format="mxfp4", engine=EAGER),
    "gpt-oss": GPT_OSS,
    "block FP8 mixture": MOE,
}
MORE = {
    "MXFP8": Case(environment=CUT),
    "NVFP4": Case(format="nvfp4", environment=CUT),
    "online": Case(source="online", engine=EAGER),
    "no activation fusion": Case(environment=CUT | {"MX_FUSION_DISABLE": "act"}),
    "no epilogue": Case(engine=EAGER, environment={"MX_FUSION_DISABLE": "epilogue"}),
    "batch invariant": Case(engine=EAGER, environment={"MX_FUSION_BATCH_INVARIANT": "1"}),
    "quantized at load": replace(GPT_OSS, environment={"MX_FUSION_QUANTIZE": "attention,head"}),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.full) for name in MORE)])
def test_the_builds_are_those_of_the_first_forward_pass(gpu, name):
    foreseen, needed = gpu.call("prebuilds:run", replace((CASES | MORE)[name], rows=(33,)), gpu.folder)
    assert sorted(foreseen) == sorted(needed) and foreseen[0].startswith("cutlass")


def test_a_model_on_triton_builds_none(gpu):
    case = Case(engine=EAGER, environment={"MX_FUSION_GEMM_BACKEND": "triton"}, rows=(33,))
    assert gpu.call("prebuilds:run", case, gpu.folder) == ([], set())

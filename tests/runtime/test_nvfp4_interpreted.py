"""The logic of the Triton kernels that read NVFP4, with no GPU."""

import pytest

from mx_kernels.backends.triton import expand, launch
from tests.moe.test_interpreted import backend, device, pytestmark, tiles_of  # noqa: F401
from tests.runtime.nvfp4_cases import TestExperts, TestTriton  # noqa: F401


@pytest.fixture
def token_counts():
    return (2,)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_the_expansion_moves_16_bytes_at_a_time_and_starts_nothing_early(format):
    lines = launch.compile_variant(expand.variants(format)[0], "sm_90").asm["ptx"].splitlines()
    assert sum("ld.global" in line and ".v4.b32" in line for line in lines) == 2
    assert [".v4.b32" in line for line in lines if "st.global" in line] == [True] * 4
    assert not any("griddepcontrol" in line for line in lines)

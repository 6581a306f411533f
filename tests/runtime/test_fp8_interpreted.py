"""The logic of the Triton kernels that read FP8 weights, with no GPU."""

from tests.moe.test_interpreted import backend, device, pytestmark, tiles_of  # noqa: F401
from tests.runtime.fp8_cases import TestExperts, TestTriton  # noqa: F401
from tests.runtime.test_nvfp4_interpreted import token_counts  # noqa: F401

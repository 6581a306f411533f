"""The Triton kernels' logic, with no GPU: as written for Hopper, and as for a GPU with no e4m3 type."""

import pytest
import torch

from mx_kernels.backends.triton import producers
from tests.runtime import interpreter
from tests.runtime.rotary_cases import TestRotary  # noqa: F401
from tests.runtime.router_cases import TestRouter  # noqa: F401
from tests.runtime.triton_cases import TestGemm, TestProducers, poisoned  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array with ndim > 0:DeprecationWarning")


def interpret(monkeypatch, sm):
    interpreter.install(monkeypatch, sm)
    monkeypatch.setattr(producers, "_plan", producers._plan.__wrapped__)
    monkeypatch.setattr(producers, "_fold_plan", producers._fold_plan.__wrapped__)
    return torch.device("cpu")


@pytest.fixture(params=[pytest.param(90, id="ptx"), pytest.param(0, id="portable", marks=pytest.mark.full)])
def device(request, monkeypatch):
    return interpret(monkeypatch, request.param)


class TestPortableArithmetic:
    """The cases that reach the code which stands in for PTX."""

    @pytest.fixture
    def device(self, monkeypatch):
        return interpret(monkeypatch, 0)

    test_encoding = TestProducers.test_every_bfloat16_value_rounds_as_in_the_reference
    test_activation = TestProducers.test_act_mul_is_exact_where_silu_is
    test_decoding = TestGemm.test_a_huge_channel_that_meets_zero_weights_costs_nothing

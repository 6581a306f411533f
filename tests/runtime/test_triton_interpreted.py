"""The Triton kernels' logic, with no GPU: as written for Hopper, and as for a GPU with no e4m3 type."""

import pytest
import torch

from mx_kernels.backends.triton import producers
from tests.runtime import interpreter
from tests.runtime.triton_cases import TestGemm, TestProducers, poisoned  # noqa: F401


@pytest.fixture(params=[90, 0], ids=["ptx", "portable"])
def device(request, monkeypatch):
    interpreter.install(monkeypatch, request.param)
    monkeypatch.setattr(producers, "_plan", producers._plan.__wrapped__)
    monkeypatch.setattr(producers, "_fold_plan", producers._fold_plan.__wrapped__)
    return torch.device("cpu")

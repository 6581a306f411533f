from types import SimpleNamespace

import pytest
import torch

from mx_kernels.plan import dispatch
from tests.passes import addressed


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def hopper(simulate, monkeypatch):
    """An sm_90 with the backends of ``addressed``. It gives what they have built and launched."""
    simulate("sm_90")
    seen = SimpleNamespace(built=[], launched=[])
    monkeypatch.setattr(dispatch, "load_backend", lambda module: addressed.backend(module, seen))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a stand-in")
    return seen

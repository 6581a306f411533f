import gc
import os

import pytest
import torch

from mx_kernels.backends import cpu
from mx_kernels.build import machine
from mx_kernels.plan import calls, dispatch, tuning

gc.set_threshold(200_000)  # Tracing makes so many objects that the default spends much of its time collecting.


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole matrices, not only their pairwise subsets")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def clean_state(monkeypatch):
    """Each test starts with default settings, a fixed seed and no remembered dispatch."""
    for name in list(os.environ):
        if name.startswith("MX_FUSION_") and name != "MX_FUSION_CACHE_DIR":
            monkeypatch.delenv(name)
    torch.manual_seed(0)
    tuning._followed.clear()
    calls.forget()


@pytest.fixture
def simulate(monkeypatch):
    """``simulate("sm_90")`` makes CPU tensors dispatch as that GPU's do, with the reference standing in for kernels.

    It returns a list that receives ``(backend name, M)`` for each GEMM.
    """

    def start(arch):
        launched = []

        class StandIn:
            @staticmethod
            def prepare(problem, options, device, name):
                launch = cpu.prepare(problem, options, device, name)
                return lambda call: (launched.append((name, call.out.shape[0])), launch(call))

        monkeypatch.setattr(machine, "device_arch", lambda device: arch)
        monkeypatch.setattr(machine, "missing", lambda module: None)
        monkeypatch.setattr(dispatch, "load_backend", lambda module: StandIn)
        calls.forget()
        return launched

    return start

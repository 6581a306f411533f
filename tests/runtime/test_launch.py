"""What is handed to Triton's own launchers, which only a GPU can run."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.amd.driver import HIPLauncher
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from mx_kernels.backends import on_device
from mx_kernels.backends.triton import launch


@pytest.fixture
def devices(monkeypatch):
    """A stack whose last item is the current device. Device i has stream 100 + i."""
    stack = [0]

    @contextlib.contextmanager
    def switch(index):
        stack.append(index)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: stack[-1], raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 100 + index, raising=False)
    return stack


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("launcher", [CudaLauncher, HIPLauncher])
def test_the_c_function_gets_what_tritons_own_launch_gives_it(devices, monkeypatch, launcher, index):
    received, run = [], object.__new__(launcher)
    for name in launcher.__call__.__code__.co_names:
        setattr(run, name, 0 if name.endswith(("_size", "_enabled")) else name)
    run.launch = lambda *arguments: received.append((list(devices), arguments))
    monkeypatch.setattr(type(triton.runtime.driver), "active", None)
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    compiled = SimpleNamespace(run=run, function=7, packed_metadata=(4, 1, 0), _init_handles=lambda: None)
    compiled.launch_metadata = lambda *arguments: None

    launch.launcher(compiled, ("mxfp8", 90), index)((3, 2, 1), 4096, 5)
    CompiledKernel.__getitem__(compiled, (3, 2, 1))(4096, 5, "mxfp8", 90, stream=100 + index)
    (stack, ours), (_, theirs) = received
    assert ours == theirs and stack == [0, 1][: index + 1] and devices == [0]


@pytest.mark.parametrize("index", [0, 1])
def test_a_call_switches_only_to_another_device(devices, index):
    assert on_device(torch.device("cuda", index), lambda first: [first, *devices])(9) == [9, 0, 1][: index + 2]

"""The logic of the Triton expert kernels, with no GPU."""

import numpy as np
import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, Shape, random_tokens
from mx_kernels.backends.experts import most_tiles
from mx_kernels.backends.triton import moe
from mx_kernels.build import machine
from mx_kernels.ops import moe as ops
from mx_kernels.spec.experts import Gating
from tests.moe.cases import SMALL, TestAdapters, TestExactPath, TestKernels, assert_matches, recipes  # noqa: F401
from tests.runtime import interpreter

pytestmark = pytest.mark.filterwarnings("ignore:Conversion of an array with ndim > 0:DeprecationWarning")


def interpret(monkeypatch, arch, sm):
    """Sorting starts at 9 pairs and takes them 16 at a time, since the interpreter is slow."""
    interpreter.install(monkeypatch, sm)
    monkeypatch.setattr(machine, "device_arch", lambda device: arch)
    monkeypatch.setattr(machine, "missing", lambda module: "it cannot be interpreted" if "hopper" in module else None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "an interpreter")
    monkeypatch.setattr(ops, "runs_kernels", lambda x: True)
    monkeypatch.setattr(moe, "_FEW_PAIRS", 8)
    monkeypatch.setattr(moe, "_SORT_CHUNK", 16)
    monkeypatch.setattr(moe, "_SORT_LANES", 8)
    return torch.device("cpu")


@pytest.fixture
def device(monkeypatch):
    return interpret(monkeypatch, "sm_90", 90)


@pytest.fixture
def backend():
    return "triton"


@pytest.fixture
def token_counts(request):
    return (3,) if "layer" in request.node.name else (3, 16)


@pytest.fixture
def tiles_of():
    return lambda gemm: gemm.candidates(1)[:1]


@pytest.fixture
def long_shape():
    return Shape(experts=2, top_k=1, hidden=4096 + 32, intermediate=32)


@recipes("fp8-token-tensor", "w4a8")
def test_a_gpu_with_no_e4m3_type(monkeypatch, recipe):
    checkpoint = Checkpoint.random(SMALL, recipe, device := interpret(monkeypatch, "gfx942", 0))
    x, ids, weights = random_tokens(2, SMALL, device)
    out = mx.fused_experts(x, checkpoint.prepare(), ids, weights, activation="gelu_tanh", limit=1.5)
    assert_matches(out, checkpoint.expected(x, ids, weights, gating=Gating("gelu_tanh", 1.5)), recipe)


def test_no_routing_needs_more_tiles_than_the_table_holds():
    generator = np.random.default_rng(0)
    for _ in range(2000):
        experts, pairs, tokens = generator.integers(1, (9, 70, 17))
        counts = generator.multinomial(pairs, generator.dirichlet(np.ones(experts)))
        assert (-(-counts // tokens)).sum() <= most_tiles(pairs, experts, tokens)

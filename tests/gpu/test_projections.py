"""The GEMM of 16-bit weights. `make sanitize` runs the tests with "small" in their names."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from mx_kernels.backends.hopper.cutedsl import plain
from mx_kernels.build import jit
from mx_kernels.ops.projections import MOST_TOKENS, project
from mx_kernels.ops.router import add_rms_norm
from mx_kernels.spec import reference
from tests.gpu.test_hopper_gemms import BOUND, random
from tests.matrix import matrix
from tests.runtime.data import row_error

pytestmark = pytest.mark.gpu


def exact(x, weight, bias):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


@matrix(shape=[(201, 136), (5120, 2880), (64, 8), (40_000, 264)], dtype=[torch.bfloat16, torch.float16])
def test_a_small_step_is_within_the_bound_and_repeats(monkeypatch, shape, dtype):
    (n, k), ran, bind = shape, [], plain.Gemm.bind
    monkeypatch.setattr(plain.Gemm, "bind", lambda gemm, tile, m, bias: ran.append(m) or bind(gemm, tile, m, bias))
    weight = random(n, k, dtype=dtype) / k**0.5
    for m in (1, 2, 8, 9, MOST_TOKENS, MOST_TOKENS + 1):
        x, bias = random(m, k, dtype=dtype), random(n, dtype=dtype) if m % 2 else None
        out = project(x, weight, bias, None)
        assert row_error(out, exact(x, weight, bias)) < BOUND and torch.equal(out, project(x, weight, bias, None)), m
    assert ran == [1, 2, 8, 9, MOST_TOKENS]


def test_small_views_give_the_same_product_and_nan_stays_in_its_row():
    weight, x = random(200, 136), random(4, 3, 272)
    for view in (x[:, 0, :136], x.flatten()[1:137][None], x[..., 136:].contiguous()):
        assert row_error(project(view, weight, None, None), exact(view, weight, None)) < BOUND
    x = random(3, 136).index_fill(0, torch.tensor([1], device="cuda"), torch.nan)
    assert project(x, weight, None, None).isnan().any(1).tolist() == [False, True, False]


def test_a_chain_of_overlapping_launches_in_a_graph(monkeypatch):
    """Nothing is built after a first call of another size."""
    weight, gain, graph = random(2880, 2880) / 54, random(2880), torch.cuda.CUDAGraph()

    def step(x, residual):
        normed, total = add_rms_norm(x, residual, gain, 1e-5)
        return project(normed, weight, None, None), total

    step(random(100, 2880), random(100, 2880))
    monkeypatch.setattr(jit, "ensure", None)
    states = [(random(2, 2880), random(2, 2880))]
    with torch.cuda.graph(graph):
        states += (step(*states[-1]) for _ in range(50))
    graph.replay()
    for (x, residual), (out, total) in itertools.pairwise(states):
        normed, expected = reference.rms_norm(x, gain, 1e-5, residual)
        assert torch.equal(total, expected) and row_error(out, exact(normed, weight, None)) < BOUND

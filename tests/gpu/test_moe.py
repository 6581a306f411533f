"""The fused experts on both grouped GEMMs. `make sanitize` runs the tests with "small" in their names."""

import dataclasses
import functools

import pytest
import torch

import mx_kernels as mx
from benchmarks.experts.layers import Checkpoint, Shape, random_tokens
from mx_kernels.backends.hopper.cutlass import grouped
from mx_kernels.backends.triton import launch
from mx_kernels.build import jit
from mx_kernels.ops import moe
from mx_kernels.plan import options
from tests.matrix import matrix
from tests.moe.cases import (  # noqa: F401
    RECIPES,
    SMALL,
    TestAdapters,
    TestExactPath,
    TestKernels,
    assert_matches,
    check_each_gemm,
    recipes,
)
from tests.moe.test_families import Family

pytestmark = pytest.mark.gpu

MANY = Shape(experts=128, top_k=8, hidden=2048, intermediate=384)


@pytest.fixture
def device():
    return torch.device("cuda", 0)


@pytest.fixture(params=["triton", "cutlass"])
def backend(request):
    return request.param


@pytest.fixture
def token_counts():
    return 150, 1, 256, 257, 2500


@pytest.fixture
def tiles_of():
    return lambda gemm: gemm.candidates(1)


@pytest.fixture
def long_shape():
    return Shape(experts=3, top_k=1, hidden=4096 + 160, intermediate=4096 + 32)


@functools.cache
def prepared(recipe, device):
    checkpoint = Checkpoint.random(MANY, recipe, device)
    return checkpoint, checkpoint.prepare()


def many_experts(recipe, device, backend):
    checkpoint, experts = prepared(recipe, device)
    return checkpoint, dataclasses.replace(experts, options=options.encode(gemm_backend=backend))


@recipes("w8a8", "w4a8")
def test_many_experts_in_graphs_that_replay_with_new_routing(monkeypatch, device, backend, recipe):
    """The chain of overlapping launches has no race, builds nothing after its first call, and never synchronises."""
    checkpoint, experts = many_experts(recipe, device, backend)

    def layer(x, ids, weights):
        return mx.fused_experts(x, experts, ids, weights)

    layer(*random_tokens(100, MANY, device))
    monkeypatch.setattr(jit, "ensure", None)
    monkeypatch.setattr(launch, "compile_variant", None)
    for tokens in (1, 64, 600, 8000):
        batches, graph = [random_tokens(tokens, MANY, device) for _ in range(2)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [layer(*batches[index % 2]) for index in range(20)]
        samples = []
        for _ in range(8 if tokens == 1 else 1):  # The bound is on a mean, so it needs several tokens.
            for held, new in zip(batches[0], random_tokens(tokens, MANY, device), strict=True):
                held.copy_(new)
            graph.replay()
            eager = [layer(*batch) for batch in batches]
            assert all(torch.equal(out, eager[index % 2]) for index, out in enumerate(outputs)), tokens
            samples.append((eager[0][-8:], checkpoint.expected(*(each[-8:] for each in batches[0]))))
        assert_matches(*map(torch.cat, zip(*samples, strict=True)), recipe)


@recipes("w8a8", "w4a8")
@pytest.mark.parametrize("inner", [64, 1152])
def test_small_experts_at_both_ends_of_every_width(device, tiles_of, recipe, inner):
    """Down has many tiles a block. With the shortest K, the thread that draws them runs far ahead."""
    counts = torch.tensor([edge + more for edge in (8, 16, *range(0, 289, 32)) for more in (0, 1)], device=device)
    checkpoint = Checkpoint.random(shape := Shape(len(counts), 1, 8192 if inner == 64 else 2048, inner), recipe, device)
    x, _, weights = random_tokens(int(counts.sum()), shape, device)
    ids = torch.repeat_interleave(counts)[torch.randperm(len(x)), None].int()
    check_each_gemm(checkpoint, checkpoint.prepare("cutlass"), "cutlass", x, ids, weights, tiles_of)


@matrix(gate=["plain", "clamped", "oai", "gelu_tanh"], dtype=[torch.bfloat16, torch.float16])
def test_a_small_layer_has_the_same_bits_with_the_activation_in_the_epilogue(device, gate, dtype):
    family = Family(gate, interleaved=True, device=device, sizes=(3, 160, 2048 + 32))
    x, ids, weights = family.tokens(700)
    x, ids[300:] = x.to(dtype), 2
    x[5, 0] = torch.nan
    experts, apart = family.prepare(), family.prepare(disable="epilogue")
    layer = moe.layer_of(x, experts, ids, weights)
    assert grouped.activates(layer) and grouped.default(layer.tokens_per_expert(len(x)), "mxfp4").tokens == 256
    fused, unfused = (family.run(each, x, ids, weights) for each in (experts, apart))
    torch.testing.assert_close(fused, unfused, rtol=0, atol=0, equal_nan=True)
    assert_matches(fused[6:], family.formula(x, ids, weights)[6:], RECIPES["w4a8"])


def test_same_sign_operands_do_not_drift_in_tritons_accumulator(device, long_shape, tiles_of):
    checkpoint = Checkpoint.random(long_shape, RECIPES["w8a8"], device)
    for payload in (checkpoint.gate_up, checkpoint.down):
        payload.view(torch.uint8).bitwise_and_(0x7F)
    x, ids, weights = random_tokens(40, long_shape, device)
    check_each_gemm(checkpoint, checkpoint.prepare("triton"), "triton", x.abs(), ids, weights, tiles_of)


def test_a_batch_invariant_token_has_the_same_bits_in_every_batch(device, backend):
    experts = Checkpoint.random(SMALL, RECIPES["w8a8"], device).prepare(backend, batch_invariant=True)
    x, ids, weights = random_tokens(2000, SMALL, device)
    whole = mx.fused_experts(x, experts, ids, weights)
    for tokens in (1, 30, 300):
        assert torch.equal(mx.fused_experts(x[-tokens:], experts, ids[-tokens:], weights[-tokens:]), whole[-tokens:])


def test_offsets_past_two_to_the_31(device, backend):
    checkpoint, experts = many_experts(RECIPES["w8a8"], device, backend)
    x, ids, weights = random_tokens(135_000, MANY, device)
    ids[-4:, 0] = MANY.experts - 1
    out = mx.fused_experts(x, experts, ids, weights)
    assert_matches(out[-4:], checkpoint.expected(x[-4:], ids[-4:], weights[-4:]), checkpoint.recipe)

"""Whatever plain Inductor compiles, the pass compiles, to the same values, strides and sharing of memory.

Generating C++ takes most of a compilation's time. So most programs run as the graph that the pass leaves, against eager
mode, and plain Inductor decides where those two differ. ``MX_TEST_SEEDS=first:last`` searches further.
"""

import itertools
import os
import random

import pytest
import torch
import torch.nn.functional as F

import mx_kernels as mx
from fusion_passes import backend
from fusion_passes.fusion_pass import FusionPass
from tests.passes.helpers import Captured, K, error, linear


@torch.library.custom_op("differential::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def wide_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.5)).to(x.dtype)


def after_add(norm):
    return lambda a, b, w: (norm(total := a + b, w), total)


PRODUCERS = [
    lambda a, b, w: (F.silu(a) * b, a),
    lambda a, b, w: (b * F.gelu(a), b),
    lambda a, b, w: (wide_norm(a, w), a),
    after_add(wide_norm),
    after_add(lambda x, w: F.rms_norm(x, (K,), w, 0.5)),
    after_add(lambda x, w: F.rms_norm(x, (K,), 1 + w, 0.5)),
]
"""Each gives the value to quantize, and one that others go on to use."""
LAYOUTS = [
    lambda x, n: x,
    lambda x, n: x,
    lambda x, n: x.transpose(0, 1),
    lambda x, n: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x, n: x[:, 1:],
    lambda x, n: x[::2],
    lambda x, n: x[:1].expand_as(x),
    lambda x, n: x[: x.shape[0] // (n - 2)],
    lambda x, n: x[:, : x.shape[1] % (n - 1) + 2],
    lambda x, n: x[: max(2, x.shape[0] - n), : min(n, x.shape[1])],
    lambda x, n: x[: int(x.shape[0] / (n - 2))],
    lambda x, n: torch.cat([x, x[: n // 2]]),
    lambda x, n: x.flatten(0, 1)[: x.shape[0] * x.shape[1] // n * n].unflatten(0, (-1, n)),
]
"""Views of a three-dimensional input. Some have a size that is derived from the further size ``n``."""
READERS = [
    lambda layer, x: layer(x),
    lambda layer, x: layer(x.reshape(-1, K)),
    lambda layer, x: layer(x.reshape(x.shape[1], -1, K)[None]),
    lambda layer, x: layer(x.contiguous().unsqueeze(1)).transpose(0, 2),
    lambda layer, x: layer(x.transpose(0, 1)),
    lambda layer, x: mx.dequantize(*mx.quantize(x, "mxfp8"), "mxfp8"),
    lambda layer, x: mx.quantize(x, "mxfp8")[1].transpose(0, 1),
]
USES = [
    lambda x: x,
    lambda x: x[0],
    lambda x: x.transpose(0, 1),
    lambda x: x.reshape(-1, K) * 2,
    lambda x: x.as_strided((2, 2), (x.stride(0), x.stride(2))) * 2,
    lambda x: (y := x * 1, y[:, 0].mul_(3))[0],
]
WRITES = [lambda x: double(x[:, 0]), lambda x: double(x), lambda x: x[0].mul_(3), lambda x: x.add_(1)]


def program(chance):
    """Three blocks on views of the inputs, and one that is sure to fuse."""
    dtype = chance.choice([torch.float32, torch.bfloat16])
    autocast = chance.random() < 0.25
    layers = [linear(K, 32, weights, "mxfp8", dtype=dtype) for weights in ("mxfp8", "mxfp4")]
    blocks = [
        (
            chance.choice(LAYOUTS),
            chance.choice(PRODUCERS),
            [(chance.choice(READERS), chance.choice(layers)) for _ in range(chance.choice([1, 1, 2]))],
            chance.choices(USES, k=chance.randrange(3)),
            chance.choice(WRITES) if chance.random() < 0.4 else None,
            chance.random() < 0.15,
            chance.random() < 0.3,
        )
        for _ in range(3)
    ]

    def run(x, y, weight, extra):
        outputs = [layers[0](F.silu(x) * y)]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            for layout, producer, readers, uses, write, keep, chained in blocks:
                a, b = (layout(each, extra.shape[0]) for each in (x, y))
                value, other = producer(a, b, weight)
                outputs += [use(other) for use in uses[:1]]
                outputs += [read(layer, value) for read, layer in readers] + [value] * keep
                if write and 0 not in other.stride():
                    write(other)
                outputs += [use(other) for use in uses[1:]]
                if chained and other.shape == x.shape:
                    x = other
        return outputs

    return run, dtype


def observe(call, dtype, sizes, transposed):
    """A call's results, followed by its inputs, which it may have changed."""
    torch.manual_seed(1)
    first, second, n = sizes
    x, y = (torch.randn(second, first, K, dtype=dtype).transpose(0, 1) for _ in range(2))
    inputs = (
        *(each if transposed else each.contiguous() for each in (x, y)),
        torch.randn(K, dtype=dtype),
        torch.zeros(n),
    )
    return [*call(*inputs), *inputs[:2]]


def significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def sharing(tensors):
    addresses = [each.untyped_storage().data_ptr() for each in tensors]
    return [addresses.index(each) for each in addresses]


def assert_alike(got, expected):
    """One rounding fewer moves a few MXFP8 elements by a step. A wrong address is wrong by the value's whole size."""
    for left, right in zip(got, expected, strict=True):
        assert significant_strides(left) == significant_strides(right)
        assert error(left, right) < (5e-2 if left.dtype == torch.bfloat16 else 4e-2)
    assert sharing(got) == sharing(expected)


def case(seed, simulate):
    chance = random.Random(seed)
    simulate(chance.choice(["cpu", "sm_90", "sm_90", "gfx950"]))
    (run, dtype), dynamic, transposed = program(chance), chance.random() < 0.5, chance.random() < 0.3
    shapes = [(12, 7, 5), (15, 9, 6)][: 1 + dynamic]
    return run, dynamic, lambda call: [*itertools.chain(*(observe(call, dtype, each, transposed) for each in shapes))]


def seeds(quick, full):
    if further := os.environ.get("MX_TEST_SEEDS"):
        return range(*map(int, further.split(":")))
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(quick, full))]


@pytest.mark.parametrize("seed", seeds(8, 100))
def test_the_rewritten_graph(seed, simulate):
    run, dynamic, results = case(seed, simulate)
    captured = Captured(run, dynamic=dynamic)
    try:
        assert_alike(results(captured), results(run))
    except Exception:
        torch._dynamo.reset()
        plain = results(torch.compile(run, dynamic=dynamic, fullgraph=True))
        torch._dynamo.reset()
        assert_alike(results(torch.compile(run, backend="mx_fusion", dynamic=dynamic, fullgraph=True)), plain)
    assert captured.report.fused


@pytest.mark.parametrize("seed", [1000, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1001, 1004))])
def test_the_generated_code(seed, simulate):
    run, dynamic, results = case(seed, simulate)
    reports = []
    options = backend.install(lambda graph: reports.append(FusionPass().run(graph)), {})
    plain, ours = (torch.compile(run, dynamic=dynamic, fullgraph=True, options=each) for each in (None, options))
    assert_alike(results(ours), results(plain))
    assert reports[0].fused

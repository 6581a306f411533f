"""Random programs of producers, near misses, views, in-place changes and MX layers give what they give unfused."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.passes.helpers import Captured, error, linear

K = 128


def rms(x, weight, eps):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


PRODUCERS = [
    lambda a, b, w: F.silu(a) * b,
    lambda a, b, w: b * F.gelu(a),
    lambda a, b, w: F.gelu(a, approximate="tanh") * b,
    lambda a, b, w: F.silu(a.clamp(max=1)) * b.clamp(-1, 1),
    lambda a, b, w: F.silu(a.clamp(max=1)) * (b.clamp(-2, 2) + 1),
    lambda a, b, w: F.silu((both := torch.cat([a, b], -1))[..., 1::2]) * both[..., :K],
    lambda a, b, w: F.rms_norm(a, (K,), w, 0.5),
    lambda a, b, w: F.rms_norm(a + b, (K,), w, 0.25),
    lambda a, b, w: rms(a - b, w, 0.5),
]
STEPS = [
    *PRODUCERS,
    lambda a, b, w: F.silu(a) * b[..., :1, :],
    lambda a, b, w: F.silu(a) * w,
    lambda a, b, w: torch.sigmoid(a) * b * b,
    lambda a, b, w: rms(a, b, 0.5),
    lambda a, b, w: a + b,
    lambda a, b, w: a + b,
    lambda a, b, w: a.mul_(0.5),
    lambda a, b, w: a.flip(-2),
]
VIEWS = [
    lambda layer, x: layer(x),
    lambda layer, x: layer(x.reshape(-1, K)).view(x.shape),
    lambda layer, x: layer(x[None])[0],
    lambda layer, x: layer(x.transpose(0, -2)).transpose(0, -2),
]


def program(chance):
    """Every step reads recent values, so some have a second user. Most are followed by a layer or two.

    Also returns how many sites must fuse: producers that only layers of one format read, with no transpose between.
    """
    formats = [("mxfp8", "mxfp8"), ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4")]
    layers = [linear(K, K, *chance.choice(formats), dtype=torch.float32) for _ in range(3)]
    steps = [
        (
            chance.choice(STEPS),
            chance.choices([-1, -2, -3], k=2),
            [(chance.choice(VIEWS), chance.choice(layers)) for _ in range(chance.choice([0, 1, 1, 2]))],
            chance.random() < 0.2,
        )
        for _ in range(5)
    ]
    steps.insert(chance.randrange(6), (chance.choice(PRODUCERS), (-1, -2), [(VIEWS[0], layers[0])], False))
    sites = sum(
        step in PRODUCERS
        and not keep
        and len({layer.activations for _, layer in readers}) == 1
        and all(view is not VIEWS[-1] for view, _ in readers)
        for step, _, readers, keep in steps
    )

    def run(x, y, weight):
        values = [x * 1, y * 1, x - y]
        for step, (a, b), readers, keep in steps:
            value = step(values[a], values[b], weight)
            values += [value] * (keep or not readers) + [view(layer, value) * 2 for view, layer in readers]
        return values[3:]

    return run, sites


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 150))])
def test_a_random_program_computes_what_it_did(seed, simulate):
    """In float32, where fusing changes almost no element, so that the error does not grow from layer to layer."""
    chance = random.Random(seed)
    simulate(chance.choice(["cpu", "sm_90", "gfx950"]))
    (run, sites), leading, dynamic = program(chance), chance.choice([(40,), (3, 5)]), chance.random() < 0.5
    captured = Captured(run)
    for shape in [leading, tuple(size + 1 for size in leading)][: 1 + dynamic]:
        inputs = torch.randn(*shape, K), torch.randn(*shape, K), torch.randn(K)
        for each in inputs[: 2 * dynamic]:
            torch._dynamo.mark_dynamic(each, list(range(len(shape))))
        for got, expected in zip(captured(*inputs), run(*inputs), strict=True):
            assert error(got, expected) < 3e-2 or torch.equal(got, expected)  # a - a has no relative error
    assert len(captured.graphs) == 1 and len(captured.report.fused) >= sites > 0

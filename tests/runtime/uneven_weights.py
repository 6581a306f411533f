"""Weights with dead, weak and huge parts, activations that lean on them, and the exact product of the two."""

import itertools
import random
from dataclasses import dataclass

import torch

import mx_kernels as mx
from benchmarks.experts.layers import Shape
from mx_kernels.ops.functional import quantize_weight
from mx_kernels.spec import experts as reference
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import FOLDED, MIXED

WEIGHTS = ["mxfp8", "mxfp4", "nvfp4"]
BOUND = 1e-2
PARTS = ("columns", "column blocks", "rows", "blocks")
WEAK_COLUMNS = PARTS[:2], ("dead", "weak")
"""The last arguments of ``drawn``, for a weight that must stay on the fast kernels."""
SIZES = {
    "dead": lambda pick: 0.0,
    "weak": lambda pick: 2 ** -pick.uniform(1, 40),
    "huge": lambda pick: 2 ** pick.uniform(1, 20),
}


def drawn(seed, n, k, parts=PARTS, sizes=tuple(SIZES)):
    """Gaussian, with one to three changes. Each scales a few of one kind of part, alike or each in its own way."""
    pick, weight = random.Random(seed), torch.randn(n, k, generator=torch.Generator().manual_seed(seed)) * k**-0.5
    views = {
        "columns": weight.T,
        "column blocks": weight.view(n, -1, 32).transpose(0, 1),
        "rows": weight,
        "blocks": weight.view(-1, 32),
    }
    for _ in range(pick.randint(1, 3)):
        view, size = views[pick.choice(parts)], SIZES[pick.choice(sizes)]
        common, alike = size(pick), pick.random() < 0.5
        for index in pick.sample(range(len(view)), max(1, int(len(view) * pick.choice([0, 0.01, 0.1])))):
            view[index] *= common if alike else size(pick)
    return weight


def lopsided(n, k):
    """A weight that cannot be folded: one block of one row is 2^20 times the rest."""
    weight = torch.randn(n, k)
    weight[0, :32] *= 2.0**20
    return weight


def leaning(seed, m, values):
    """Tokens with up to three channels of up to 10^6 times the rest. Most meet the weakest columns of ``values``."""
    pick, k = random.Random(seed), values.shape[1]
    x, order = torch.randn(m, k, generator=torch.Generator().manual_seed(seed)), values.norm(dim=0).argsort().tolist()
    live = order[int((values == 0).all(0).sum()) :]
    for token in x:
        for _ in range(pick.randint(0, 3)):
            token[pick.choice(pick.choice([order[:4], live[:4], order]))] = pick.choice(
                [1e6, -(10 ** pick.uniform(3, 6))]
            )
    return x.bfloat16().to(values.device)


def operands(stored, layout):
    """The float64 values of a stored weight. Hopper's tensor cores take NVFP4's to four bits."""
    if len(stored) == 2:
        return mx.dequantize(*stored, "mxfp4" if stored[0].dtype == torch.uint8 else "mxfp8", dtype=torch.float64)
    rows = stored[2].expand(len(stored[0]))
    return nvfp4.rounded(*stored[:2], rows) if layout == FOLDED else nvfp4.dequantize(*stored[:2], rows, torch.float64)


def product(x, values, activations="mxfp8"):
    return mx.dequantize(*mx.quantize(x, activations), activations, dtype=torch.float64) @ values.T


def layer_of(weight, format, **options):
    """A layer, and the values that it must multiply by."""
    stored = quantize_weight(weight, format)
    layer = mx.MXLinear(*stored[:2], global_scale=stored[2] if format == "nvfp4" else None, **options)
    return layer, operands(stored, layer.layout)


@dataclass
class Mixture:
    """A layer of experts, each of whose matrices is ``drawn``."""

    seed: int
    format: str
    shape: Shape
    device: object = "cpu"
    kinds: tuple = ()
    plain_gate_up: bool = False
    activations = "mxfp8"

    def __post_init__(self):
        sizes = (2 * self.shape.intermediate, self.shape.hidden), (self.shape.hidden, self.shape.intermediate)
        self.stored = [], []
        for (down, size), expert in itertools.product(enumerate(sizes), range(self.shape.experts)):
            weight = drawn(100 * self.seed + 2 * expert + down, *size, *self.kinds)
            weight = torch.randn(size) if self.plain_gate_up and not down else weight
            self.stored[down].append(quantize_weight(weight.to(self.device), self.format))
        self.experts = self.prepare()

    def prepare(self, silent=False, **more):
        """With ``silent``, gate_up is all zeros."""
        first, second = ([torch.stack(each) for each in zip(*matrix, strict=True)] for matrix in self.stored)
        first[0] = torch.zeros_like(first[0]) if silent else first[0]
        if self.format == "nvfp4":
            more |= {"gate_up_global_scales": first[2], "down_global_scales": second[2]}
        return mx.prepare_experts(*first[:2], *second[:2], self.format, **more)

    def values(self, expert, experts=None):
        experts = experts or self.experts
        exact = experts.layout == MIXED and experts.down_scales[expert, 0] < 0
        return tuple(operands(matrix[expert], "row_major" if exact else FOLDED) for matrix in self.stored)

    def leaning(self, owners, down):
        """A row for each of ``owners``, which leans on that expert's matrix."""
        values = [self.values(expert)[down] for expert in range(self.shape.experts)]
        choices = torch.stack([leaning(self.seed, len(owners), each) for each in values])
        return choices[owners, torch.arange(len(owners))]

    def expected(self, x, ids, weights):
        return reference.fused_experts(x, ids, weights, self.values, self.shape.experts, "mxfp8")

    def downs_alone(self, ids, weights):
        """A layer's result and its float64 value, where a bias gives each down its input. silu(32) is exactly 32."""
        inner = self.leaning(torch.arange(self.shape.experts), down=True)
        experts = self.prepare(silent=True, gate_up_bias=torch.cat([torch.full_like(inner, 32), inner / 32], -1))
        x = inner.new_ones(len(ids), self.shape.hidden)
        each = torch.cat([product(row[None], self.values(e, experts)[1]) for e, row in enumerate(inner)])
        return mx.fused_experts(x, experts, ids, weights), (each[ids] * weights[..., None]).sum(1)

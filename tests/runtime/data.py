"""Inputs and comparisons that the run-time tests share."""

import math

import torch

from mx_kernels.spec import formats

FORMATS = list(formats.FORMATS)
LAYOUTS = [*formats.LAYOUTS, formats.FOLDED]


def varied(rows, k, dtype=torch.bfloat16, spread=6):
    """Gaussian values with another magnitude in each block, so that a misplaced scale shows."""
    sizes = 2.0 ** torch.randint(-spread, spread + 1, (rows, k // 32, 1))
    return (torch.randn(rows, k // 32, 32) * sizes).flatten(1).to(dtype)


def hostile(k, dtype):
    """Rows of ties, zeros of both signs, subnormals, the largest values, a huge range, NaN and Inf."""
    info = torch.finfo(dtype)
    ties = torch.randint(-64, 65, (k,)) * 2.0 ** torch.randint(-14, 1, (k,))
    near_ties = ties * (1 + info.eps * torch.randint(-1, 2, (k,)))
    rows = [
        ties,
        near_ties,
        torch.randn(k).sign() * 0.0,
        torch.randn(k) * info.smallest_normal,
        varied(1, k, torch.float32)[0] * info.smallest_normal * 64,
        (torch.rand(k) * 2 - 1).sign() * info.max * (1 - torch.rand(k) ** 4),
        varied(1, k, torch.float32, 12 if dtype == torch.float16 else 40)[0],
        *varied(3, k, torch.float32),
    ]
    x = torch.stack(rows).to(dtype)
    x[-3, 5], x[-2, k - 1], x[-1, k // 2] = math.nan, math.inf, -math.inf
    return x


def as_bytes(tensor):
    return tensor.cpu().reshape(-1, 1).view(torch.uint8).flatten()


def assert_same_bytes(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        torch.testing.assert_close(as_bytes(got), as_bytes(wanted), rtol=0, atol=0)


def row_error(actual, expected):
    """The relative L2 error of the worst row."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()

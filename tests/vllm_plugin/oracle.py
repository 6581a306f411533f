"""MX weights from random bytes, NVFP4 and FP8 ones, and what experts make of them. Nothing comes from the package."""

import zlib
from typing import NamedTuple

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


class Matrix(NamedTuple):
    payload: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


def matrix(generator, format, shape, gain=1.0, block=(1, 32)):
    """Multiplies a vector's size by about ``gain``. Block scales differ by up to four times."""
    *leading, n, k = shape
    if format == "mxfp4":
        codes = torch.randint(16, shape, generator=generator)
        payload, elements = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), E2M1[codes]
    else:
        payload = (3 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
        elements = payload.double()
    middle = torch.tensor(gain / (4 * k**0.5)).log2().round().long()
    exponents = middle + torch.randint(-1, 2, (*leading, n // block[0], k // block[1]), generator=generator)
    sizes = (2.0**exponents).repeat_interleave(block[1], -1).repeat_interleave(block[0], -2)
    return Matrix(payload, (exponents + 127).to(torch.uint8), elements * sizes)


def nvfp4(weight, name):
    """A matrix and its multiplying global scale, which the name sets apart from its neighbours' by up to five times.

    The values are those that Hopper multiplies: each element times its block scale keeps four significant bits.
    """
    blocks, room = weight.double().unflatten(-1, (-1, 16)), {"k": 1.7, "v": 5.0, "up": 2.9}
    overall = (blocks.abs().max() / 2688 * room.get(name.rpartition(".")[2].removesuffix("_proj"), 1)).float()
    scales = (blocks.abs().amax(-1) / 6 / overall).clamp(2.0**-9, 448).float().to(torch.float8_e4m3fn)
    codes = (blocks[..., None] / (scales.double() * overall)[..., None, None] - E2M1).abs().argmin(-1)
    fraction, exponent = torch.frexp(E2M1[codes] * scales.double()[..., None])
    values, codes = torch.ldexp((fraction * 16).round() / 16, exponent).flatten(-2) * overall, codes.flatten(-2)
    return Matrix((codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales, values), overall


def fp8(weight, name, kind):
    """A matrix with a scale for each "tensor", "channel" or "block" of 128 x 128, or "powers" of two for its blocks.

    The name and the place set each scale apart from its neighbours, so that one in the wrong place shows.
    """
    (n, k), generator = weight.shape, torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = {"tensor": (n, k), "channel": (1, k)}.get(kind, (128, 128))
    tiles = F.pad(weight.float(), (0, -k % columns, 0, -n % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    largest = tiles.abs().amax((1, 3))
    scales = largest / 448 * (1 + 7 * torch.rand(largest.shape, generator=generator))
    scales = 2 ** scales.log2().ceil() if kind == "powers" else scales
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
    payload = (weight.float() / spread).nan_to_num().to(torch.float8_e4m3fn)
    return Matrix(payload, scales, payload.double() * spread.double())


def spoil_last(experts):
    """Shrinks all but one block of a row of the last expert, until one scale for the row would lose them."""
    experts.scales[-1, 0, 1:] -= 30
    experts.values[-1, 0, 32:] *= 2.0**-30


def mxfp8(x):
    """Each block of 32 in e4m3, under the least power of two that brings it within 448."""
    blocks = x.double().unflatten(-1, (-1, 32))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-127).log2().ceil()
    return ((blocks / scale).float().to(torch.float8_e4m3fn).double() * scale).flatten(-2)


def openai(gate, up):
    gate, up = gate.clamp(max=7), up.clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GATES = {
    "plain": lambda gate, up: F.silu(gate) * up,
    "clamped": lambda gate, up: F.silu(gate.clamp(max=10)) * up.clamp(-10, 10),
    "openai": openai,
    "situ": lambda gate, up: 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25),
    "gelu": lambda gate, up: F.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu2": lambda gate, up: up.relu() ** 2,
}


class Experts(NamedTuple):
    """The values of ``[E, I, H]``, ``[E, I, H]`` and ``[E, H, I]`` weights, and their biases."""

    activation: str
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    biases: tuple = (0, 0, 0)

    def each(self, x):
        """``[tokens, E, H]``: every expert's result for every token."""
        gate, up = (
            (torch.einsum("th,eih->tei", mxfp8(x), weight) + bias).bfloat16().double()
            for weight, bias in zip((self.gate, self.up), self.biases, strict=False)
        )
        inner = mxfp8(GATES[self.activation](gate, up).bfloat16())
        return torch.einsum("tei,ehi->teh", inner, self.down) + self.biases[2]

    def __call__(self, x, ids, shares):
        chosen = self.each(x)[torch.arange(len(x))[:, None], ids.long()]
        return (chosen * shares.double()[..., None]).sum(1)

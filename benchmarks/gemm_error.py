"""Measures each backend's worst-row error against the float64 product of the MX operands, hard cases included.

Run it from the repository's root: python -m benchmarks.gemm_error [--model NAME_OR_FOLDER]
"""

import argparse
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor

import mx_kernels as mx
from benchmarks.mlp_report import markdown
from fusion_passes.catalog import configs

BACKENDS = ("cutedsl", "cutlass", "triton")
Pairs = list[tuple[Tensor, Tensor]]
"""Activations with their weights."""


def worst_row(x: Tensor, weight: Tensor, format: str, backend: str) -> float:
    activation, quantized = mx.quantize(x, "mxfp8"), mx.quantize(weight, format)
    exact = mx.dequantize(*activation, "mxfp8").double() @ mx.dequantize(*quantized, format).double().T
    out = mx.MXLinear(*quantized, gemm_backend=backend)(x)
    return ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def synthetic() -> Iterator[tuple[str, Pairs]]:
    """M and N are large enough that no backend splits K, which would shorten its sums."""
    for k in (4096, 28672):
        x, weight = torch.randn(2, 4096, k, device="cuda", dtype=torch.bfloat16)
        yield f"Gaussian, K = {k}", [(x, weight)]
        yield f"same-sign inputs, K = {k}", [(x.abs(), weight.abs())]
    x, weight = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    weight[:, 0] = 0
    for power in (2, 3, 4, 5):
        x[:, 0] = 10.0**power
        yield f"one channel 1e{power} times the rest, on zero weights", [(x.clone(), weight)]


def real(name: str) -> Pairs:
    """Every decoder projection of a model, with its input on 512 tokens of Python's reference manual."""
    library, pairs = configs.transformers(), []
    model = library.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda()
    for layer in model.get_decoder().modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, inputs: pairs.append((inputs[0], layer.weight)))
    model(library.AutoTokenizer.from_pretrained(name)(topics["types"], return_tensors="pt").input_ids[:, :512].cuda())
    return pairs


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face model, for real weights and activations")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    torch.manual_seed(0)
    columns = [(format, backend) for format in ("mxfp8", "mxfp4") for backend in BACKENDS]
    cases = [*synthetic(), *([(args.model, real(args.model))] if args.model else [])]
    rows = [
        [name, *(f"{torch.tensor([worst_row(*pair, *column) for pair in pairs]).max():.1e}" for column in columns)]
        for name, pairs in cases
    ]
    print(f"{torch.cuda.get_device_name()}: MXFP8 activations and bf16 output, whose rounding alone costs 1.7e-3.\n")
    print(markdown(["Data", *map(" ".join, columns)], rows))


if __name__ == "__main__":
    main()

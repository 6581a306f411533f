"""What Hopper's rounding of NVFP4 weights costs a trained model, on a CPU: python -m benchmarks.nvfp4_error --help"""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import mx_kernels as mx
from fusion_passes.compare import text
from mx_kernels.holder import Holder
from mx_kernels.models import experts
from mx_kernels.spec import nvfp4
from mx_kernels.spec.formats import FOLDED


def matrices(original: Any, quantized: Any) -> Iterator[tuple[Tensor, ...]]:
    """Each weight of the original, with its payload, its block scales and its rows' global scales."""
    for name, module in quantized.named_modules():
        if isinstance(module, mx.MXLinear):
            yield original.get_submodule(name).weight, *module._unpack().values()
        elif hasattr(module, "mx"):
            for part, stored in experts.detached(module).items():
                for weight, payload, scales, overall in zip(
                    original.get_parameter(f"{name}.{part}"), *stored, strict=True
                ):
                    yield weight, payload, scales, overall.repeat_interleave(len(weight) // len(overall))


def print_perplexity(title: str, model: Any, tokens: Tensor) -> None:
    print(f"Perplexity, {title}: {math.exp(model(tokens, labels=tokens).loss):.2f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="the unquantized model")
    parser.add_argument("checkpoint", help="its NVFP4 copy")
    parser.add_argument("--passages", type=int, default=4, help="how many passages of 512 tokens to score")
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.original)(text.bundled(), add_special_tokens=False, verbose=False)
    tokens = torch.tensor(ids["input_ids"][: arguments.passages * text.LONGEST]).view(arguments.passages, text.LONGEST)
    model = mx.load_model(arguments.checkpoint, dtype=torch.float32)
    plain = AutoModelForCausalLM.from_pretrained(arguments.original, dtype=torch.float32)
    print_perplexity("unquantized", plain, tokens)

    norms = []
    for weight, payload, scales, overall in matrices(plain, model):
        exact, on_hopper = nvfp4.dequantize(payload, scales, overall), nvfp4.rounded(payload, scales, overall)
        norms.append([weight.norm(), (exact - weight).norm(), (on_hopper - weight).norm()])
        weight.copy_(exact)
    each = torch.tensor(norms)
    size, own, rounded = each.norm(dim=0)
    print(f"Relative L2 error of {len(each)} matrices: {own / size:.2%} exact, {rounded / size:.2%} rounded")
    print(f"The rounding adds {rounded / own - 1:.1%}, and at most {(each[:, 2] / each[:, 1]).max() - 1:.1%} to one")
    print_perplexity("exact weights, unquantized activations", plain, tokens)
    del plain

    print_perplexity("exact weights, MXFP8 activations", model, tokens)
    for module in model.modules():
        if isinstance(module, Holder):
            module._hold(module._prepare(module._unpack(), FOLDED))  # It refuses a weight that cannot be folded.
    print_perplexity("Hopper's operands", model, tokens)


if __name__ == "__main__":
    main()

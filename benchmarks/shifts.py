"""Counts a trained model's matrices that Hopper folds as they are, folds with shifts, or keeps exact. It needs no GPU.

Run it from the repository's root: python -m benchmarks.shifts NAME_OR_FOLDER
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.mlp_report import markdown
from mx_kernels.backends.hopper import folding
from mx_kernels.backends.hopper.layout import shifts_of
from mx_kernels.models.names import transformers
from mx_kernels.ops.functional import quantize_weight
from mx_kernels.spec.formats import NO_SHIFT, WEIGHT_FORMATS

OUTCOMES = PLAIN, SHIFTED, EXACT = "As they are", "With shifts", "Exact"


def matrices(name: str) -> Iterator[tuple[str, Tensor]]:
    """The projections and the experts of the decoder's layers, without the routers."""
    model = transformers().AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for key, weight in model.get_decoder().layers.named_parameters():
        if weight.dim() > 1 and "router" not in key and ".gate." not in key:
            yield from ((key, each) for each in weight.flatten(0, -2).view(-1, *weight.shape[-2:]))


def outcome(key: str, weight: Tensor, format: str) -> str:
    payload, scales, *overall = quantize_weight(weight, format, "even")
    order, rows = torch.arange(len(weight), device=weight.device), [each.expand(1, len(weight)) for each in overall]
    _, folded, (objection,) = folding.fold_stack(payload[None], scales[None], order, *rows)
    if objection:
        print(f"{format}: folding {key} {objection}")
        return EXACT
    return SHIFTED if (shifts_of(folded, weight.shape[1]) != NO_SHIFT).any() else PLAIN


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="NAME_OR_FOLDER")
    device, counts = "cuda" if torch.cuda.is_available() else "cpu", {format: Counter() for format in WEIGHT_FORMATS}
    for key, weight in matrices(parser.parse_args(argv).model):
        for format, count in counts.items():
            count[outcome(key, weight.to(device), format)] += 1
    print(
        markdown(
            ["Weights", *OUTCOMES], ([format, *map(count.__getitem__, OUTCOMES)] for format, count in counts.items())
        )
    )


if __name__ == "__main__":
    main()

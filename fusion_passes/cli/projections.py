"""The GEMM shapes of a decoder's dense layers, from its configuration."""

import argparse
from typing import Any

from fusion_passes.cli import arguments, experts, models
from mx_kernels.spec import formats


def of_config(config: Any, tp: int, merged: bool = True) -> dict[str, tuple[int, int]]:
    """N and K of each projection on one of ``tp`` ranks. vLLM merges q, k and v, and gate and up."""
    hidden, heads = (models.size(config, name, needed=True) for name in ("hidden_size", "num_attention_heads"))
    widths = experts.mlp_widths(config)
    if any(size % tp for size in (heads, *widths.values())):
        sizes = "".join(f" and an intermediate size of {width}" for width in widths.values())
        raise ValueError(f"tp={tp} does not divide {heads} heads{sizes}")
    head = models.size(config, "head_dim") or hidden // heads
    q, kv = heads // tp * head, max(1, (models.size(config, "num_key_value_heads") or heads) // tp) * head
    shapes = {"qkv": (q + 2 * kv, hidden)} if merged else {"q": (q, hidden), "k, v": (kv, hidden)}
    shapes["o"] = (hidden, q)
    for prefix, width in widths.items():
        shapes[prefix + ("gate_up" if merged else "gate, up")] = ((1 + merged) * width // tp, hidden)
        shapes[prefix + "down"] = (hidden, width // tp)
    return shapes


def _shape(text: str) -> tuple[int, int]:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not N x K, such as 4096x14336")
    return arguments.positive(n), arguments.positive(k)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a Hugging Face name, a folder or a config file")
    parser.add_argument("--tp", type=arguments.positive, default=1, help="tensor-parallel size (default: 1)")
    parser.add_argument("--unmerged", action="store_true", help="separate q, k, v, gate and up, as in transformers")
    parser.add_argument("--shape", type=_shape, nargs="+", default=[], metavar="NxK", help="further weight shapes")
    formats_ = list(formats.FORMATS)
    parser.add_argument(
        "--weights", type=arguments.name, choices=formats_, nargs="+", default=formats_, help="default: both"
    )


def from_arguments(args: argparse.Namespace) -> dict[str, tuple[int, int]]:
    shapes = of_config(models.load_config(args.model), args.tp, not args.unmerged) if args.model else {}
    shapes |= {f"{n}x{k}": (n, k) for n, k in args.shape}
    if not shapes:
        raise ValueError("name a model, or give --shape NxK")
    for name, (_, k) in shapes.items():
        if k % formats.BLOCK:
            raise ValueError(f"{name} has K={k}, which is not a multiple of {formats.BLOCK}")
    return shapes

"""Humming, which is a peer in every benchmark."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from mx_kernels.spec import formats


def format_of(payload: Tensor, global_scale: Tensor | None) -> formats.Format:
    """A weight with a global scale is NVFP4."""
    return formats.format_of(payload) if global_scale is None else formats.NVFP4


def build_few_humming_kernels(token_counts: Collection[int], top_k: int = 1) -> None:
    """Humming builds a kernel for every range of sizes, for minutes. Only a step that is not timed needs the others."""
    from humming import tune

    choose = tune._get_heuristics_config

    def few(layer: Any, size: int | None, *rest: Any) -> Any:
        if size is not None:
            return choose(layer, size, *rest)
        rows, last = (top_k, 65408) if layer.num_experts else (1, 8128)  # where its own tables end
        sizes = sorted({min(rows * tokens, last) for tokens in token_counts})
        edges = [0, *sizes[:-1], 1 << 30]
        return [
            [low, high, choose(layer, each, *rest)] for low, high, each in zip(edges, edges[1:], sizes, strict=False)
        ]

    tune._get_heuristics_config = few


def humming_layer(
    payload: Tensor, scales: Tensor, global_scale: Tensor | None, bias: Tensor | None, activation: dict[str, Any]
) -> Any:
    """Of one weight, or of a stack of experts, padded as vLLM pads them."""
    format = format_of(payload, global_scale)
    if activation and format == formats.NVFP4:
        raise NotImplementedError("with FP8 activations, Humming needs blocks of 32 or more")
    from humming.layer import HummingLayer

    weight = {"dtype": "float8e4m3" if format == formats.MXFP8 else "float4e2m1", "group_size": format.block}
    weight |= (
        {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        if format == formats.NVFP4
        else {"scale_dtype": "float8e8m0"}
    )
    (n, blocks), experts = scales.shape[-2:], len(scales) if scales.dim() == 3 else None
    with payload.device:
        layer = HummingLayer(
            *(n, blocks * format.block, weight, dict(activation)),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    for name, source in {"weight": payload, "weight_scale": scales, "bias": bias}.items():
        if source is not None:
            getattr(layer, name).data.view(torch.uint8).copy_(source.view(torch.uint8))
    if global_scale is not None:
        layer.weight_scale_2.data.view(-1).copy_(global_scale)
    layer.transform()
    return layer

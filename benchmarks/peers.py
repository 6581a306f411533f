"""Other GEMMs for Hopper. Each takes a row-major weight and returns a function of a bf16 activation.

A weight with a global scale is NVFP4.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from mx_kernels.spec import formats

Linear = Callable[[Tensor], Tensor]


def _format(payload: Tensor, global_scale: Tensor | None) -> formats.Format:
    return formats.format_of(payload) if global_scale is None else formats.NVFP4


def marlin(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    """vLLM's other kernel on Hopper, with 16-bit activations."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    format = _format(payload, global_scale)
    n, k = scales.shape[0], scales.shape[1] * format.block
    tensors = {"weight": payload, "weight_scale": scales, "weight_global_scale": global_scale}
    layer = torch.nn.ParameterDict(
        {name: torch.nn.Parameter(each.clone(), False) for name, each in tensors.items() if each is not None}
    )
    vars(layer).update(output_size_per_partition=n, input_size_per_partition=k, params_dtype=torch.bfloat16)
    if format == formats.MXFP8:
        marlin_utils_fp8.prepare_mxfp8_layer_for_marlin(layer)
        apply, operands = marlin_utils_fp8.apply_mxfp8_marlin_linear, [layer.weight, layer.weight_scale]
    else:
        marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
        apply, operands = marlin_utils_fp4.apply_fp4_marlin_linear, [getattr(layer, name, None) for name in tensors]
    return lambda x: apply(x, *operands, layer.workspace, n, k)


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
    format = _format(payload, global_scale)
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


def humming_a16(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    return humming_layer(payload, scales, global_scale, None, {})


def humming_a8(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    """With per-token FP8 activations. Its time includes that quantization."""
    return humming_layer(payload, scales, global_scale, None, {"dtype": "float8e4m3"})


def quack(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    from quack import gemm_w4

    name, overall = _format(payload, global_scale).name, 1.0 if global_scale is None else global_scale.item()
    prepared = gemm_w4.prepare_w4_weight(payload, scales, name)
    return lambda x: gemm_w4.gemm_w4a16(x, *prepared, tensor_scale=overall, wformat=name)


PEERS = {"Marlin": marlin, "Humming A16": humming_a16, "Humming A8": humming_a8, "quack": quack}

"""Other GEMMs for Hopper. Each takes a row-major weight and returns a function of a bf16 activation.

A weight with a global scale is NVFP4.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers import format_of, humming_layer
from mx_kernels.spec import formats

Linear = Callable[[Tensor], Tensor]


def marlin(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    """vLLM's other kernel on Hopper, with 16-bit activations."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    format = format_of(payload, global_scale)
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


def humming_a16(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    return humming_layer(payload, scales, global_scale, None, {})


def humming_a8(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    """With per-token FP8 activations. Its time includes that quantization."""
    return humming_layer(payload, scales, global_scale, None, {"dtype": "float8e4m3"})


def quack(payload: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Linear:
    from quack import gemm_w4

    name, overall = format_of(payload, global_scale).name, 1.0 if global_scale is None else global_scale.item()
    prepared = gemm_w4.prepare_w4_weight(payload, scales, name)
    return lambda x: gemm_w4.gemm_w4a16(x, *prepared, tensor_scale=overall, wformat=name)


PEERS = {"Marlin": marlin, "Humming A16": humming_a16, "Humming A8": humming_a8, "quack": quack}

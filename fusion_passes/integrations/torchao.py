"""torchao's MX inference configuration.

torchao quantizes an activation inside the linear operator, as dozens of ATen operators that vary with its version and
the GPU. So before they are traced, each such linear gets its activation from our ``quantize``, with the format, scale
rule and layout of its weight's configuration. The GEMM stays torchao's.
"""

import dataclasses
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from mx_kernels import ops
from mx_kernels.spec import formats

_MODULE = "torchao.prototype.mx_formats.mx_tensor"
_FORMATS = {torch.float8_e4m3fn: "mxfp8", torch.float4_e2m1fn_x2: "mxfp4"}


def _linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:  # as F.linear does before torchao sees x
        x = x.to(torch.get_autocast_dtype(x.device.type))
    config, rows = weight.act_quant_kwargs, x.reshape(-1, x.shape[-1])
    layout = "swizzle_128x4" if config.is_swizzled_scales else "row_major"
    payload, scales = ops.quantize(rows, _FORMATS[config.elem_dtype], config.scaling_mode.value, layout, [])
    if config.is_swizzled_scales:
        scales = scales.view(sys.modules[_MODULE].hp_data_dims_to_swizzled_scale_dims_mx(*rows.shape))
    quantized = type(weight)(
        payload,
        scales.view(torch.float8_e8m0fnu),
        config.elem_dtype,
        config.block_size,
        x.dtype,
        config.kernel_preference,
        None,
        config.is_swizzled_scales,
    )
    y = torch.mm(quantized, weight.t()) if bias is None else torch.addmm(bias, quantized, weight.t())
    return y.view(*x.shape[:-1], y.shape[-1])


def _quantizes_to_mx(node: Node, mx_tensor: Any) -> bool:
    if len(node.args) < 2:
        return False
    x, weight = (each.meta.get("example_value") for each in node.args[:2])  # type: ignore[union-attr]
    if type(weight) is not mx_tensor or isinstance(x, mx_tensor):
        return False
    config = weight.act_quant_kwargs  # type: ignore[union-attr]
    return (
        config is not None
        and config.elem_dtype in _FORMATS
        and config.block_size == formats.BLOCK
        and config.scaling_mode.value in formats.ROUNDINGS
    )


@dataclasses.dataclass(frozen=True)
class ExposeQuantize(CustomGraphPass):
    """A pre-grad pass. It does nothing unless torchao's MX tensors are in use, and leaves other formats alone."""

    def __call__(self, graph: Graph) -> None:
        if _MODULE in sys.modules:
            for node in graph.nodes:
                if node.target is F.linear and _quantizes_to_mx(node, sys.modules[_MODULE].MXTensor):
                    with graph.inserting_before(node):
                        exposed = graph.call_function(_linear, node.args, node.kwargs)
                    node.replace_all_uses_with(exposed, propagate_meta=True)
                    graph.erase_node(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))

"""vLLM's stand-alone MX quantizers, and its FlashInfer MXFP8 GEMM. NVFP4 has other operators, and is left alone."""

from torch.fx import Node

from fusion_passes.graph import Editor, arguments, aten, value
from fusion_passes.integrations.vllm.passes.producers import operator_name
from fusion_passes.lowering import Target, lower_gemm
from fusion_passes.report import Gemm
from fusion_passes.sites import Quantize
from mx_kernels import ops
from mx_kernels.backends import Problem
from mx_kernels.spec.formats import BLOCK

LAYOUT = "swizzle_128x4"


def quantize(node: Node) -> Quantize | None:
    """``mxfp8_quantize`` also serves ROCm, with row-major scales."""
    name = operator_name(node.target)
    if name == "vllm::flashinfer_mxfp4_quantize":
        format, layout = "mxfp4", LAYOUT
    elif name == "vllm::flashinfer_mxfp8_quantize_8x4":
        format, layout = "mxfp8", "swizzle_8x4"
    elif name == "vllm::mxfp8_quantize" and (given := arguments(node))["alignment"] in (0, BLOCK):
        format, layout = "mxfp8", LAYOUT if given["is_sf_swizzled_layout"] else "row_major"
    else:
        return None
    x = node.all_input_nodes[0]
    # vLLM pads a ragged K, and swizzles each matrix of a batch apart.
    if value(x).shape[-1] % BLOCK or (value(x).dim() != 2 and layout != "row_major"):
        return None
    return Quantize(node, x, format, "rceil", layout)


def lower_mm_mxfp8(editor: Editor, node: Node, target: Target) -> Gemm | None:
    """Hands the GEMM to our operator, which calls FlashInfer with the backend for each M."""
    if operator_name(node.target) != "vllm::mm_mxfp8":
        return None
    given = arguments(node)
    swizzled = value(given["A_scale"]).dim() == value(given["B_scale"]).dim() == 1
    if given["backend"] not in ("cute-dsl", "cutlass") or given.get("use_8x4_sf_layout") or not swizzled:
        return None
    weight, dtype = value(given["B"]), given["out_dtype"]
    k, n = map(int, weight.shape)
    problem = Problem(target.arch(weight.device), "mxfp8", "mxfp8", n, k, LAYOUT, dtype)
    buckets = target.buckets(problem, target.options_for("{}"))
    if buckets.high.module != "flashinfer":
        return None
    rows = editor.call(node, aten.permute.default, given["B"], [1, 0])
    operands = given["A"], given["A_scale"], rows, given["B_scale"], None
    ours = editor.call(node, ops.gemm, *operands, LAYOUT, "mxfp8", LAYOUT, dtype, "auto", "{}")
    editor.replace(node, ours)
    return lower_gemm(editor, ours, target)

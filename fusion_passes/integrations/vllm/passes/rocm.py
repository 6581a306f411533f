"""vLLM's AITER MXFP4 GEMM, which quantizes inside one operator but accepts ready scales.

Which scale layout it reads depends on M, and a traced graph can neither branch on M nor change a tensor's shape with
it. So producer and GEMM become one operator, which runs the fused kernel and hands its scales to vLLM's.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node
from vllm import envs

from fusion_passes.graph import Editor, arguments
from fusion_passes.integrations.vllm import compat
from fusion_passes.integrations.vllm.passes.producers import operator_name
from fusion_passes.sites import Produced, Quantize
from mx_kernels import ops

LEAST_SHUFFLED_M = 32


def _recipe(m: int, weight: Tensor, assembly: bool) -> tuple[str, str, str]:
    """The format, scale rule and layout of the quantizer that vLLM's operator would call for this M."""
    if not assembly:
        return "mxfp4", "even", "row_major"
    preshuffled_triton = compat.find(compat.AITER_SWITCHES).is_triton_gemm_afp4wfp4_presh_ws_tuned(*weight.shape)
    if envs.VLLM_BATCH_INVARIANT:
        preshuffled_triton = False
    return "mxfp4", "rceil", "row_major" if preshuffled_triton and m < LEAST_SHUFFLED_M else "aiter_shuffle"


def _multiply(
    payload: Tensor, scales: Tensor, weight: Tensor, weight_scale: Tensor, assembly: bool, dtype: torch.dtype
) -> Tensor:
    if assembly:
        payload, scales = payload.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    operator = getattr(torch.ops.vllm, compat.AITER_GEMM.removeprefix("vllm::"))
    return operator(payload, weight, weight_scale, assembly, dtype, scales)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _joined(gate: Tensor, up: Tensor) -> Tensor | None:
    """The tensor whose halves these are, if there is one."""
    m, k = gate.shape
    shared = gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    adjacent = gate.stride() == up.stride() and gate.stride(1) == 1 and up.storage_offset() == gate.storage_offset() + k
    return gate.as_strided((m, 2 * k), gate.stride()) if shared and adjacent else None


@torch.library.custom_op("mx_fusion::act_mul_and_aiter_gemm", mutates_args=())
def act_mul_and_gemm(
    gate: Tensor,
    up: Tensor,
    activation: str,
    limit: float | None,
    alpha: float,
    beta: float,
    weight: Tensor,
    weight_scale: Tensor,
    assembly: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """AITER's fused kernel has only the "even" rule, so it serves the Triton GEMM, and ours the assembly one."""
    leading, gate, up = gate.shape[:-1], _rows(gate), _rows(up)
    if not assembly and (limit, alpha, beta) == (None, 1, 0) and (joined := _joined(gate, up)) is not None:
        from aiter.ops.triton.activation import act_mul_and_mxfp4_quant

        payload, scales = act_mul_and_mxfp4_quant(joined, activation)
    else:
        recipe = _recipe(len(gate), weight, assembly)
        payload, scales = ops.act_mul_and_quant(gate, up, *recipe, activation, limit, alpha, beta)
    return [_multiply(payload, scales, weight, weight_scale, assembly, dtype).view(*leading, len(weight))]


@torch.library.custom_op("mx_fusion::rms_norm_and_aiter_gemm", mutates_args=())
def rms_norm_and_gemm(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    residual: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    assembly: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Returns the product and, with a residual, the sum."""
    recipe = _recipe(x.shape[:-1].numel(), weight, assembly)
    if residual is None:
        payload, scales, *total = ops.rms_norm_and_quant(_rows(x), norm_weight, eps, *recipe)
    else:
        payload, scales, *total = ops.add_rms_norm_and_quant(_rows(x), _rows(residual), norm_weight, eps, *recipe)
    product = _multiply(payload, scales, weight, weight_scale, assembly, dtype)
    return [each.view(*x.shape[:-1], each.shape[-1]) for each in (product, *total)]


@act_mul_and_gemm.register_fake
def _product(x: Tensor, *rest: object) -> list[Tensor]:
    *_, weight, _, _, dtype = rest
    return [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)]  # type: ignore[attr-defined,call-overload]


@rms_norm_and_gemm.register_fake
def _product_and_sum(
    x: Tensor, norm_weight: Tensor, eps: float, residual: Tensor | None, *rest: object
) -> list[Tensor]:
    return _product(x, *rest) + ([] if residual is None else [x.new_empty(x.shape)])


@dataclass(frozen=True)
class QuantizingGemm(Quantize):
    """Its product takes the place of both the payload and the scales."""

    def key(self) -> Hashable | None:
        return None

    def refusal(self, produced: Produced) -> str | None:
        given = arguments(self.node)
        if given.get("hadamard_rotate"):
            return "the GEMM rotates its input before it quantizes"
        if given["weight"].op != "placeholder" or given["weight_scale"].op != "placeholder":
            return "the weight is computed in the graph"
        return None

    def emit(self, editor: Editor, before: Node, produced: Produced) -> Sequence[Node]:
        own = produced.built(editor, before)
        if produced.kind == "act":
            operator = torch.ops.mx_fusion.act_mul_and_aiter_gemm.default
            names = ["gate", "up", "activation", "limit", "alpha", "beta"]
        else:
            operator, names = torch.ops.mx_fusion.rms_norm_and_aiter_gemm.default, ["x", "weight", "eps", "residual"]
        given = arguments(self.node)
        theirs = (given[name] for name in ("weight", "weight_scale", "rocm_use_aiter_fp4_asm_gemm", "out_dtype"))
        call = editor.call(before, operator, *map(own.get, names), *theirs)
        product, *total = editor.unpack(before, call)
        return [product, product, *total]

    def replace(self, editor: Editor, payload: Node, scales: Node) -> None:
        editor.replace(self.node, payload)


def quantizing_gemm(node: Node) -> Quantize | None:
    if operator_name(node.target) != compat.AITER_GEMM or (given := arguments(node))["x_scales"] is not None:
        return None
    rounding = "rceil" if given["rocm_use_aiter_fp4_asm_gemm"] else "even"
    return QuantizingGemm(node, given["x"], "mxfp4", rounding, "row_major")

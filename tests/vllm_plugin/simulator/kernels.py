"""CPU bodies for the GPU kernels that a model calls."""

import torch
import torch.nn.functional as F
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import layernorm
from vllm.model_executor.layers.quantization.utils import mxfp4_utils
from vllm.model_executor.models import registry
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

import mx_kernels as mx
from mx_kernels.backends import cpu
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.spec import reference
from tests import vendors

_library = torch.library.Library("_C", "IMPL")


class Communicator(DeviceCommunicatorBase):
    """Exchanges tokens through vLLM's own all-gather and reduce-scatter manager."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.is_ep_communicator:
            manager = self.all2all_manager = AgRsAll2AllManager(self.cpu_group)
            self.dispatch, self.combine = manager.dispatch, manager.combine

    def all_reduce(self, input_):
        return super().all_reduce(input_.clone())

    def all_gatherv(self, tensors, dim, sizes):
        gathered = [None] * self.world_size
        torch.distributed.all_gather_object(gathered, tensors, self.cpu_group)
        return [torch.cat(parts) for parts in zip(*gathered, strict=True)]

    def reduce_scatterv(self, input_, dim, sizes):
        return self.all_reduce(input_).split(sizes)[self.rank_in_group]


class CausalAttention:
    """Treats a batch as one sequence, and keeps no cache."""

    supports_quant_query_input = requires_unquantized_query = False

    def __init__(self, *args, sinks=None, **kwargs):
        self.sinks = sinks

    def process_weights_after_loading(self, dtype=None):
        pass

    def forward(self, layer, query, key, value, kv_cache, metadata, output, **scales):
        query = query.float() * layer._q_scale if query.itemsize == 1 else query
        query, key, value = (x.transpose(0, 1).float() for x in (query, key, value))
        mask = torch.full((len(output), len(output)), -torch.inf).triu(1).expand(len(query), -1, -1)
        if self.sinks is not None:  # One more token, whose score is the sink and whose value is zero.
            mask = torch.cat([mask, self.sinks.float()[:, None, None].expand(-1, len(output), 1)], -1)
            key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
        output.copy_(F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(0, 1))


class Attention(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return CausalAttention


class Lora(PunicaWrapperCPU):
    """A linear layer applies the first adapter to every token. Experts run vLLM's GPU code, but for its kernels."""

    add_lora_w13, add_lora_w2 = PunicaWrapperGPU.add_lora_w13, PunicaWrapperGPU.add_lora_w2

    def moe_lora_align_block_size(self, ids, tokens, block, experts, most, enabled, expert_map, **rest):
        return self.token_lora_indices[:tokens], None, (ids if expert_map is None else expert_map[ids]).flatten(), None

    def add_lora_fused_moe(self, y, x, a, b, shares, order, experts, count, rank, top_k, *rest, **named):
        """Down reads a row for each pair and weighs its result. Gate_up reads one for each token."""
        (_, _, enabled, *is_down), adapters = rest, named["token_lora_mapping"]
        assert y.shape[:2] == shares.shape and x.dtype == y.dtype and y.is_contiguous()
        for pair, expert in enumerate(experts.tolist()):
            if expert >= 0 and (adapter := adapters[pair // top_k]) >= 0 and enabled[adapter]:
                row, share = (x[pair], shares.flatten()[pair]) if is_down else (x[pair // top_k], 1)
                parts = [
                    q[adapter, expert].float() @ (p[adapter, expert] @ row).float() for p, q in zip(a, b, strict=True)
                ]
                y.flatten(0, 1)[pair] += torch.cat(parts) * share

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._embeddings_indices.zero_()

    def add_lora_embedding(self, y, *factors, **rest):
        pass

    def add_lora_linear(self, y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, **rest):
        y += torch.cat([x @ a[0, 0].T @ b[0, 0].T for a, b in zip(lora_a_stacked, lora_b_stacked, strict=True)], -1)


class OwnBackend:
    @staticmethod
    def prepare(problem, options, device, name):
        launch = cpu.prepare(problem, options, device, name)
        return lambda call: (vendors.calls.append((name, call.out.shape[0])), launch(call))


def _gated(activation):
    def body(out, x, *constants):
        out.copy_(reference.act_mul(*x.chunk(2, -1), activation, *constants))

    return body


def _mul_and_silu(out, x):
    out.copy_(reference.act_mul(*reversed(x.chunk(2, -1))))


def _fatrelu(out, x, threshold):
    gate, up = x.chunk(2, -1)
    out.copy_(F.threshold(gate, threshold, 0) * up)


def _swigluoai(out, x, alpha=1.702, limit=7.0):
    out.copy_(reference.act_mul(x[..., ::2], x[..., 1::2], "silu", limit, alpha, 1.0))


def _rotary_embedding(positions, query, key, head_size, cache, *rest):
    cos, sin = cache[positions, None].chunk(2, -1)
    for heads in (each.unflatten(-1, (-1, head_size)) for each in (query, key)):
        first, second = heads.chunk(2, -1)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _rotary_embedding_out(positions, query, key, query_out, key_out, *rest):
    _rotary_embedding(positions, query_out.copy_(query).flatten(1), key_out.copy_(key).flatten(1), *rest)


def _vocab_parallel_embedding(out, ids, weight, start, end, *added):
    owned = (start <= ids) & (ids < end)
    out.copy_(weight[(ids - start) * owned] * owned[:, None])


def _static_fp8(out, x, scale, group_shape=None):
    out.copy_((x.float() / scale).clamp(-448, 448))


def _fp8_by_row(out, x, scales, upper_bound):
    _static_fp8(out, x, scales.copy_(x.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-9) / 448))


def _rms_norm(out, x, weight, eps):
    out.copy_(reference.rms_norm(x, weight, eps)[0])


def _fused_add_rms_norm(x, residual, weight, eps):
    for target, value in zip((x, residual), reference.rms_norm(x, weight, eps, residual), strict=True):
        target.copy_(value)


def _run_flashinfer_operators_on_cpu():
    """vLLM registers their bodies, and swizzles MXFP4 scales, for CUDA alone."""
    from vllm.model_executor.kernels.linear.mxfp4 import flashinfer

    flashinfer.swizzle_mxfp4_scales = vendors.swizzle_weight_scales
    for name in ("mm_mxfp8", "flashinfer_mm_fp4", "flashinfer_mxfp4_quantize"):
        if definition := torch._library.custom_ops.OPDEFS.get(f"vllm::{name}"):
            definition.register_kernel("cpu", definition._init_fn)


def install(arch):
    for name, body in {
        "silu_and_mul": _gated("silu"),
        "silu_and_mul_with_clamp": _gated("silu"),
        "gelu_and_mul": _gated("gelu"),
        "gelu_tanh_and_mul": _gated("gelu_tanh"),
        "mul_and_silu": _mul_and_silu,
        "fatrelu_and_mul": _fatrelu,
        "swigluoai_and_mul": _swigluoai,
        "rotary_embedding": _rotary_embedding,
        "rotary_embedding_out": _rotary_embedding_out,
        "vocab_parallel_embedding": _vocab_parallel_embedding,
        "static_scaled_fp8_quant": _static_fp8,
        "dynamic_per_token_scaled_fp8_quant": _fp8_by_row,
        "rms_norm": _rms_norm,
        "fused_add_rms_norm": _fused_add_rms_norm,
    }.items():
        _library.impl(name, body, "CPU")

    for name, kernel in vars(linear).items():
        if name.startswith(("Marlin", "Humming")) and name.endswith("Kernel"):
            kernel.process_weights_after_loading = lambda self, layer: None
            kernel.executed_activation_key = staticmethod(lambda key: None)  # Humming would ask the driver.
        elif name.startswith("FlashInfer") and name.endswith("NvFp4LinearKernel"):
            kernel.process_weights_after_loading = lambda self, layer: None
    invariant_norm = layernorm.rms_norm_batch_invariant
    layernorm.rms_norm_batch_invariant = lambda x, weight, eps, residual: (
        F.rms_norm(x, weight.shape, weight, eps) if residual is None else invariant_norm(x, weight, eps, residual)
    )
    mxfp4_utils.downcast_to_mxfp = lambda x, axis: (*mx.quantize(x, "mxfp4"), None)
    registry._run_in_subprocess = lambda inspect_model: inspect_model()
    load_backend = dispatch.load_backend
    machine.device_arch = lambda device: arch
    machine.missing = lambda module: None
    dispatch.load_backend = lambda module: load_backend(module) if module in ("flashinfer", "aiter") else OwnBackend
    if arch.startswith("sm_1"):
        vendors.install_flashinfer(setattr)
        _run_flashinfer_operators_on_cpu()

"""FlashInfer's Hopper kernel for MXFP4 experts with FP8 activations, the one behind its ``CutlassHummingConfig``.

That class quantizes 16-bit weights anew. Like SGLang, we give a checkpoint's own bytes to the functions beneath it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.experts.contender import Contender, Run, padding
from benchmarks.experts.layers import Checkpoint, Shape, random_tokens
from mx_kernels.spec.experts import SILU

ALIGNMENT = 128
RESIDUAL_FACTOR = 2.0**6
"""The kernel's FP8 weights are this much too small, and the caller makes up for it in each expert's scale."""


def up_first(stack: Tensor, shape: Shape) -> Tensor:
    """gate_up's payload, scales or bias, with all of each expert's up rows before its gate rows."""
    gate, up = (stack[:, 0::2], stack[:, 1::2]) if shape.interleaved else stack.chunk(2, 1)
    return torch.cat([up, gate], 1)


def _gate(shape: Shape) -> tuple[str, dict[str, float]]:
    """The name of FlashInfer's activation, and the arguments that it takes once for each expert."""
    activation, limit, alpha, beta, (gate_size, up_size) = shape.gating
    if shape.gating == SILU:
        return "Swiglu", {}
    if activation == "silu":
        return "Swiglu", {"swiglu_alpha": alpha, "swiglu_beta": beta, "swiglu_limit": limit or torch.inf}
    if activation == "situ" and up_size is not None:
        return "Situ", {"situ_beta": gate_size, "situ_linear_beta": up_size}
    raise NotImplementedError(f"FlashInfer's W4A8 experts are not timed with {shape.gating}")


def _convert(payload: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One expert at a time, since the conversion takes over 16 bytes for each element."""
    from flashinfer.fused_moe import preprocess_moe_weights_for_sm90_mixed_gemm_humming as convert

    experts = map(convert, payload.view(torch.uint8).split(1), scales.view(torch.uint8).split(1))
    payload, shifts, residuals = (torch.cat(each) for each in zip(*experts, strict=True))
    return payload, shifts.view(torch.int32), residuals * RESIDUAL_FACTOR


def w4a8(checkpoint: Checkpoint, token_counts: Sequence[int]) -> Contender:
    """Converting the weights builds the library. Tuning waits for ``load``, when no other job is on the GPU."""
    if checkpoint.recipe.format != "mxfp4":
        raise NotImplementedError("FlashInfer's W4A8 experts take MXFP4 only")
    few = checkpoint.padded(ALIGNMENT, ALIGNMENT)
    shape, device, (activation, constants) = few.shape, few.down.device, _gate(few.shape)
    from flashinfer.autotuner import autotune
    from flashinfer.fused_moe import cutlass_fused_moe
    from flashinfer.tllm_enums import ActivationType

    gate_up = _convert(up_first(few.gate_up, shape), up_first(few.gate_up_scales.view(torch.uint8), shape))
    down, reserved = _convert(few.down, few.down_scales), torch.ones((), device=device)
    biases = {
        "fc1_expert_biases": None if few.gate_up_bias is None else up_first(few.gate_up_bias, shape),
        "fc2_expert_biases": few.down_bias,
    }
    options: dict[str, Any] = {
        name: torch.full((shape.experts,), float(each), device=device) for name, each in constants.items()
    }

    def load() -> Run:
        (first, *first_scales), (second, *second_scales) = (map(few.spread, each) for each in (gate_up, down))
        kernel = functools.partial(
            cutlass_fused_moe,
            fc1_expert_weights=first,
            fc2_expert_weights=second,
            output_dtype=torch.bfloat16,
            quant_scales=[*first_scales, reserved, *second_scales],
            use_w4_group_scaling=True,
            use_wfp4afp8_humming=True,
            activation_type=ActivationType[activation],
            tune_max_num_tokens=max(token_counts),
            **{name: few.spread(each) for name, each in biases.items() if each is not None},
            **options,
        )
        with autotune(tuning_buckets=tuple(token_counts)):  # a later copy finds the choices in FlashInfer's cache
            kernel(*random_tokens(max(token_counts), shape, device))
        return lambda x, ids, weights: kernel(x, ids, weights)[0]

    return Contender(load, padding(few), built=True)

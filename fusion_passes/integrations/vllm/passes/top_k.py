"""Gives the softmax routers of our experts a top-k kernel that overlaps its neighbours, where vLLM's runs alone.

Only the choice itself is replaced. vLLM still records the experts, and maps them for load balancing.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusion_passes.integrations.vllm import compat, state
from fusion_passes.integrations.vllm.layers import moe_method
from fusion_passes.schemes import Refusal
from mx_kernels.backends.triton import top_k
from mx_kernels.spec import experts as reference

_padding = compat.find(compat.PADDING_TOKENS)


def _runners(model: nn.Module) -> list[Any]:
    return [each for each in moe_method.our_runners(model) if compat.is_softmax_router(each.router)]


def concerns(model: nn.Module, load: state.Load) -> bool:
    return bool(_runners(model))


def _choose(router: Any, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    choose = top_k.choose if logits.is_cuda else reference.choose
    return choose(logits, router.top_k, router.renormalize, _padding(len(logits)))


def offer(model: nn.Module, load: state.Load) -> Refusal | None:
    runners = _runners(model)
    if load.arch != "sm_90":
        return Refusal(f"the GPU is {load.arch}, not sm_90", False)
    if any(each.routed_experts.quant_method.topk_indices_dtype not in (None, torch.int32) for each in runners):
        return Refusal("the exchange between ranks does not take int32 ids", False)
    routers = [each.router for each in runners]
    if any(each.global_num_experts > top_k.WIDTHS[-1] or each.top_k > top_k.MOST_SLOTS for each in routers):
        return Refusal(f"it chooses up to {top_k.MOST_SLOTS} of {top_k.WIDTHS[-1]} experts", False)
    for router in routers:
        compat.set_routing(router, functools.partial(_choose, router))
    return None

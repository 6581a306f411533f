"""vLLM's activation and norm operators, described as producers."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fusion_passes.graph import arguments, aten, look_through, results, same, value
from fusion_passes.schemes import GATES
from fusion_passes.sites import Half, Miss, Produced, gated, normed

FUNCTIONALIZED = (torch.ops.higher_order.auto_functionalized, torch.ops.higher_order.auto_functionalized_v2)
_GATED = {f"_C::{name}": gate for gate in GATES.values() for name in gate.operators}


def operator_name(target: Any) -> str | None:
    """vLLM registers some operators only on some platforms, so they are known by name."""
    return target.name() if isinstance(target, torch._ops.OpOverload) else None


def _picked_from(node: Node, index: int) -> Any:
    return node.args[0] if node.target is operator.getitem and node.args[1] == index else None


def custom_activation(node: Node, dtype: torch.dtype) -> Produced | Miss | None:
    call = _picked_from(node, 1)
    if call is None or call.target not in FUNCTIONALIZED:
        return None
    if (name := operator_name(call.args[0]) or "") not in _GATED:
        return Miss("act", f"{name} is not an activation that can be fused") if "_and_mul" in name else None
    given = {each.name: call.kwargs.get(each.name, each.default_value) for each in call.args[0]._schema.arguments}
    gating = _GATED[name].given(**given)
    if gating.limit is not None and not gating.limit > 0:
        return Miss("act", f"the clamp's limit is {gating.limit}")
    gate, up = (Half(given["input"], index, interleaved=_GATED[name].interleaved) for index in (0, 1))
    gate, up = (up, gate) if name == "_C::mul_and_silu" else (gate, up)
    return gated([node, call], gate, up, *gating[:4])


def in_place_norm(node: Node, dtype: torch.dtype) -> Produced | Miss | None:
    """The norm that batch-invariant mode calls when ``rms_norm`` is on."""
    call = _picked_from(node, 1)
    if call is None or call.target is not FUNCTIONALIZED[0] or operator_name(call.args[0]) != "_C::fused_add_rms_norm":
        return None
    if (given := call.kwargs)["weight"] is None:
        return Miss("norm", "the norm has no weight")
    return normed([node, call], given["input"], given["weight"], given["epsilon"], given["residual"], results(call, 2))


def _residual_add(x: Node) -> Node | None:
    """The sum of two like tensors that ``x`` holds. Models from transformers add the residual themselves."""
    add, _ = look_through(x)
    if add.target is not aten.add.Tensor or add.kwargs or not same(value(add).shape[-1], value(x).shape[-1]):
        return None
    terms = [value(term) if isinstance(term, Node) else None for term in add.args]
    alike = (
        isinstance(term, torch.Tensor) and term.dtype == value(add).dtype and same(term.shape, value(x).shape)
        for term in terms
    )
    return add if all(alike) else None


def ir_norm(node: Node, dtype: torch.dtype) -> Produced | Miss | None:
    """The pass runs before vLLM lowers these, so they look the same whether ``rms_norm`` is on or off."""
    call = _picked_from(node, 0) or node
    if operator_name(call.target) not in ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm"):
        return None
    given = arguments(call)
    x, weight, eps = given["x"], given["weight"], given["epsilon"]
    if weight is None:
        return Miss("norm", "the norm has no weight")
    if given["variance_size"] is not None:
        return Miss("norm", "the norm takes its variance over part of a row")
    if call is not node:
        return normed([node, call], x, weight, eps, given["x_residual"], results(call, 1))
    if add := _residual_add(x):
        return normed([node], add.args[0], weight, eps, add.args[1], [add])  # type: ignore[arg-type]
    return normed([node], x, weight, eps)


def norm_in_collective(node: Node, dtype: torch.dtype) -> Miss | None:
    """vLLM's pass for tensor parallelism runs before ours, and moves a norm out of its reach."""
    call = node.args[0] if node.target is operator.getitem else node
    if not isinstance(call, Node):
        return None
    name = operator_name(call.args[0] if call.target in FUNCTIONALIZED else call.target) or ""
    if "allreduce" in name and "norm" in name:
        return Miss("norm", "vLLM has fused the norm into an all-reduce (pass_config.fuse_allreduce_rms)")
    return None

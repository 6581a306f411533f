"""Which of a model's layers are quantized, and why each of the others is not."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from mx_kernels.linear import MXLinear
from mx_kernels.models import families
from mx_kernels.spec import formats

Layers = list[list[str]]
"""The names of each layer. A shared one has several."""


def is_experts(module: nn.Module) -> bool:
    """Whether this is a stack of experts that goes through transformers' registry of implementations."""
    return all(hasattr(module, each) for each in ("has_gate", "is_transposed", "is_concatenated"))


def projections(experts: Any) -> dict[str, tuple[int, int, int]]:
    """The name and ``[E, N, K]`` of an unquantized stack's first matrix, and of its second."""
    names = "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"
    stacks = {name: getattr(experts, name) for name in names}
    return {name: tuple((each.mT if experts.is_transposed else each).shape) for name, each in stacks.items()}


def layers_of(model: nn.Module) -> Layers:
    """Each module that holds a weight matrix, or held one before it was quantized."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        holds_matrix = any(each.dim() > 1 for each in module.parameters(recurse=False))
        known = isinstance(module, nn.Linear | MXLinear) or is_experts(module)
        if known or (holds_matrix and not isinstance(module, nn.Embedding)):
            names[module].append(name)
    return list(names.values())


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether a name ends in a match. ``experts.*`` matches a stack too, which stands for the layers in it."""
    names = [each for name in names for each in ((name, f"{name}.") if name.endswith("experts") else (name,))]
    return any(fnmatch.fnmatchcase(f".{name}", f"*.{pattern}") for name in names)


def unmatched(ignore: Iterable[str], names: list[str]) -> str | None:
    """A complaint about the patterns that match none of ``names``, or None."""
    if unused := [each for each in ignore if not matches(each, names)]:
        return (
            f"ignore={', '.join(map(repr, unused))} matches no layer. A pattern is a shell pattern for the end of a "
            "layer's name, such as 'down_proj', 'layers.0.*' or 'visual.*'"
        )
    return None


def is_router(model: nn.Module, name: str) -> bool:
    """Whether a layer is, or is part of, a gate that lies beside experts."""
    parts = name.split(".")
    return any(
        (part in ("gate", "shared_expert_gate") or "router" in part)
        and any(
            child == "experts" or is_experts(module)
            for child, module in model.get_submodule(".".join(parts[:depth])).named_children()
        )
        for depth, part in enumerate(parts)
    )


def _unfit_weight(weight: Any, k: int, title: str) -> str | None:
    if type(weight) is not nn.Parameter and not hasattr(weight, "fake_mode"):
        return f"its weight is a {type(weight).__name__}, not a plain parameter"
    if weight.dtype not in formats.FLOAT_DTYPES:
        return f"its weight has dtype {weight.dtype}"
    if k % formats.BLOCK:
        return f"{title}={k} is not a multiple of {formats.BLOCK}"
    return "its weight is empty" if weight.numel() == 0 else None


def unfit_experts(experts: Any) -> str | None:
    """Why a stack of experts has no MX form, or None."""
    if hasattr(experts, "mx"):
        return "its experts are MX already"
    if not hasattr(experts, "down_proj") or isinstance(experts.down_proj, nn.Module):
        return f"it is a {type(experts).__name__}, whose matrices are not where transformers' registry expects them"
    found = (_unfit_weight(getattr(experts, name), k, f"{name}'s K") for name, (*_, k) in projections(experts).items())
    return next(filter(None, found), None)


def _unfit_linear(layer: nn.Module) -> str | None:
    """Why an ``MXLinear`` could not stand in for a layer, or None."""
    if isinstance(layer, MXLinear):
        return "it is an MXLinear already"
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, not a plain torch.nn.Linear"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which its replacement would lose"
    return _unfit_weight(layer.weight, layer.in_features, "in_features")


def towers(model: Any) -> list[str]:
    """The modules of a multimodal transformers model that lie beside its language model."""
    if not hasattr(model, "get_decoder") or model.config.get_text_config() is model.config:
        return []
    decoder = model.get_decoder()
    place = next((name for name, module in model.named_modules() if module is decoder), "")
    parts = place.split(".") if place else []
    paths = [
        (*parts[:depth], name)
        for depth, part in enumerate(parts)
        for name, child in model.get_submodule(".".join(parts[:depth])).named_children()
        if name != part and child is not model.get_output_embeddings()
    ]
    return [".".join(path) for path in paths]


def heads(model: Any) -> set[str]:
    """The names of a language model's output head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    modules = model.named_modules(remove_duplicate=False)
    return {name for name, module in modules if module is head or name.rpartition(".")[2] == "lm_head"}


def sixteen_bit(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """The reason for each of ``layers`` that the model's own code, or vLLM's, takes only unquantized."""
    beside, outputs, found = tuple(f"{each}." for each in towers(model)), heads(model), {}
    for name in set(layers) - outputs:
        if f"{name}.".startswith(beside):
            found[name] = "it is outside the language model"
        elif is_router(model, name):
            found[name] = "it is a router"
        elif hasattr(model, "base_model_prefix") and not any(map(str.isdigit, name.split(".")[:-1])):
            found[name] = "it is a head or a projection outside the model's blocks"
        elif families.is_rewritten(model, name):
            found[name] = "the model rescales its weight in place"
        elif hasattr(model, "base_model_prefix") and families.is_plain_in_vllm(name):
            found[name] = "vLLM reads it only unquantized"
    return found


def reasons(model: Any, layers: Layers, ignore: list[str], of_experts: Callable[[Any], str | None]) -> dict[str, str]:
    """The reason for each layer that must be left alone."""
    outputs, plain = heads(model), sixteen_bit(model, [names[0] for names in layers])
    owners, found = defaultdict(list), {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    for names in layers:
        layer = model.get_submodule(names[0])
        reason: str | None
        if outputs.intersection(names):
            reason = "it is the output head"
        elif patterns := [each for each in ignore if matches(each, names)]:
            reason = f"it matches ignore={patterns[0]!r}"
        elif names[0] in plain:
            reason = plain[names[0]]
        elif (reason := of_experts(layer) if is_experts(layer) else _unfit_linear(layer)) is None:
            weight = layer.down_proj if is_experts(layer) else layer.weight
            tied = [owner for owner in owners[id(weight)] if owner.rpartition(".")[0] not in names]
            reason = f"its weight is tied to {tied[0]}" if tied else None
        if reason:
            found.update(dict.fromkeys(names, reason))
    return found

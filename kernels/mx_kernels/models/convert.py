"""Replaces a model's linear layers with ``MXLinear``."""

import fnmatch
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from mx_kernels.linear import MXLinear
from mx_kernels.plan import options as settings
from mx_kernels.spec import formats

logger = logging.getLogger("mx_kernels")


def _layers(model: nn.Module) -> list[list[str]]:
    """The names of each module that holds a weight matrix. A shared module has several."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        holds_matrix = any(each.dim() > 1 for each in module.parameters(recurse=False))
        if isinstance(module, nn.Linear | MXLinear) or (holds_matrix and not isinstance(module, nn.Embedding)):
            names[module].append(name)
    return list(names.values())


def _owners(model: nn.Module) -> dict[int, list[str]]:
    """The names of each parameter."""
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)].append(name)
    return owners


def _unsuitable(layer: nn.Module) -> str | None:
    """Why an ``MXLinear`` could not stand in for a layer, or None."""
    if isinstance(layer, MXLinear):
        return "it is an MXLinear already"
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, not a plain torch.nn.Linear"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "it has hooks, which its replacement would lose"
    if type(layer.weight) is not nn.Parameter and not hasattr(layer.weight, "fake_mode"):
        return f"its weight is a {type(layer.weight).__name__}, not a plain parameter"
    if layer.weight.dtype not in formats.FLOAT_DTYPES:
        return f"its weight has dtype {layer.weight.dtype}"
    if layer.in_features % formats.BLOCK:
        return f"in_features={layer.in_features} is not a multiple of {formats.BLOCK}"
    return "its weight is empty" if layer.weight.numel() == 0 else None


def _reasons(model: nn.Module, layers: list[list[str]], ignore: list[str]) -> dict[str, str]:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    owners, reasons = _owners(model), {}
    for names in layers:
        layer = model.get_submodule(names[0])
        matches = [each for each in ignore if any(fnmatch.fnmatchcase(f".{name}", f"*.{each}") for name in names)]
        if layer is head or any(name.rpartition(".")[2] == "lm_head" for name in names):
            reason = "it is the output head"
        elif matches:
            reason = f"it matches ignore={matches[0]!r}"
        elif (reason := _unsuitable(layer) or "") == "":
            tied = [owner for owner in owners[id(layer.weight)] if owner.rpartition(".")[0] not in names]
            reason = f"its weight is tied to {tied[0]}" if tied else ""
        if reason:
            reasons.update(dict.fromkeys(names, reason))
    return reasons


def quantize_model(
    model: nn.Module,
    weights: str = "mxfp8",
    activations: str | None = None,
    rounding: str = "rceil",
    *,
    ignore: str | Iterable[str] = (),
    **options: Any,
) -> dict[str, str]:
    """Replaces linear layers with ``MXLinear`` in place, and returns the reason for each layer that it left alone.

    The output head is always left, and so are layers whose name ends in a match for a shell pattern in ``ignore``.
    """
    if isinstance(model, nn.Linear):
        raise TypeError("model is a single Linear, which cannot be replaced in place; use MXLinear.from_linear")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    formats.get_format(weights, "weights")
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    settings.resolve(activations=activations, **options)
    layers = _layers(model)
    left = _reasons(model, layers, [ignore] if isinstance(ignore, str) else list(ignore))
    chosen = [names for names in layers if names[0] not in left]
    # One at a time, so that each original is freed before the next is quantized.
    for names in chosen:
        linear: Any = model.get_submodule(names[0])
        layer = MXLinear.from_linear(linear, weights, activations, rounding, **options)
        for name in names:
            model.set_submodule(name, layer)
    for name, reason in left.items():
        logger.info("quantize_model left %s alone: %s", name, reason)
    logger.log(
        logging.INFO if chosen else logging.WARNING,
        "quantize_model converted %d of %d layers to %s",
        len(chosen),
        len(layers),
        weights,
    )
    return left

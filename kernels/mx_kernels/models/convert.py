"""Puts a model's linear layers and experts in an MX format, in place."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from mx_kernels.holder import refuse_save_pretrained
from mx_kernels.linear import MXLinear
from mx_kernels.models import experts as stacks
from mx_kernels.models import selection
from mx_kernels.models.names import scale_sharers
from mx_kernels.plan import options as settings
from mx_kernels.spec import formats, nvfp4

logger = logging.getLogger("mx_kernels")

_NOT_ASKED = "it is a stack of experts; pass experts=True to quantize it"


def guard_saving(model: nn.Module) -> None:
    """transformers would write a config that does not mention MX, perhaps over a checkpoint's own."""
    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(
            isinstance(each, MXLinear | stacks.MXExperts) for each in module.modules()
        ):
            vars(module)["save_pretrained"] = refuse_save_pretrained


def _warn_of_experts(model: nn.Module, left: dict[str, str], asked: bool, strict: bool) -> None:
    """Experts are most of a model's weights, so leaving them is never quiet."""
    names = [name for name, module in model.named_modules() if name.endswith("experts") or selection.is_experts(module)]
    if asked and not names:
        logger.warning("quantize_model was given experts=True, but the model has no stack of experts")
    for name in names:
        reason = left.get(name, "")
        if reason == _NOT_ASKED or (asked and reason and "ignore=" not in reason and "already" not in reason):
            if asked and strict:
                raise RuntimeError(f"strict mode: quantize_model cannot quantize {name}: {reason}")
            logger.warning("quantize_model leaves %s and any like it alone: %s", name, reason)
            return


def _global_scales(model: Any, layers: list[str]) -> dict[str, Tensor]:
    """NVFP4's, for each linear layer. Those that vLLM joins share one."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in layers:
        if not selection.is_experts(module := model.get_submodule(name)):
            groups[scale_sharers(name)][name] = module.weight
    shared = {whole: nvfp4.global_scale_for(weights.items()) for whole, weights in groups.items()}
    return {name: shared[whole] for whole, weights in groups.items() for name in weights}


def quantize_model(
    model: nn.Module,
    weights: str = "mxfp8",
    activations: str | None = None,
    rounding: str = "rceil",
    *,
    ignore: str | Iterable[str] = (),
    experts: bool = False,
    **options: Any,
) -> dict[str, str]:
    """Replaces linear layers with ``MXLinear`` in place, and returns the reason for each layer that it left alone.

    Heads, routers and a transformers model's vision and audio towers are always left, and so are layers whose name
    ends in a match for a shell pattern in ``ignore``. With ``experts``, its experts go to ``fused_experts``.
    """
    if isinstance(model, nn.Linear):
        raise TypeError("model is a single Linear, which cannot be replaced in place; use MXLinear.from_linear")
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    formats.weight_format(weights)
    formats.check_choice("rounding", rounding, formats.ROUNDINGS)
    resolved = settings.resolve(activations=activations, **options)
    layers, ignore = selection.layers_of(model), [ignore] if isinstance(ignore, str) else list(ignore)
    if complaint := selection.unmatched(ignore, [name for names in layers for name in names]):
        logger.warning("quantize_model: %s", complaint)
    of_experts = stacks.refusal if experts else lambda module: selection.unfit_experts(module) or _NOT_ASKED
    left = selection.reasons(model, layers, ignore, of_experts)
    _warn_of_experts(model, left, experts, resolved.strict)
    chosen = [names for names in layers if names[0] not in left]
    overall = _global_scales(model, [names[0] for names in chosen]) if weights == "nvfp4" else {}
    try:
        # One at a time, so that each original is freed before the next is quantized.
        for names in chosen:
            module: Any = model.get_submodule(names[0])
            if selection.is_experts(module):
                quantized = stacks.quantize(names[0], module, weights, rounding)
                stacks.attach(module, quantized, activations=activations, **options)
                continue
            layer = MXLinear.from_linear(
                module, weights, activations, rounding, global_scale=overall.get(names[0]), **options
            )
            for name in names:
                model.set_submodule(name, layer)
    finally:
        guard_saving(model)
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

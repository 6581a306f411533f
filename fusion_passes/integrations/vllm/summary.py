"""The log's report of all that is on in a loaded model, and all that is off, with its reason and its remedy.

The count of fused sites follows once the model is compiled. vLLM compiles each distinct piece of a model once, and on
a warm start none at all. So a piece's tally is counted once for each use of it, and the result is kept beside vLLM's
compile cache. Each range of token counts has its own graphs, which vLLM's passes may have left with other sites.
"""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo.utils import counters
from vllm.model_executor.layers.linear import LinearBase

from fusion_passes.integrations.vllm import compat, passes, state
from fusion_passes.integrations.vllm.layers import choose, linear, moe_method
from fusion_passes.integrations.vllm.passes import graph_pass, uncompiled
from fusion_passes.report import Tally
from fusion_passes.schemes import WEIGHT_ONLY, Refusal
from mx_kernels.spec.formats import FORMATS

logger = logging.getLogger("fusion_passes")

Lines = Iterator[tuple[int, str]]
"""Each with its level."""

_KINDS = {"nvfp4": "NVFP4", "fp8": "FP8"}
_by_artifact: dict[int, Tally] = {}
_by_piece: dict[tuple[str, int], Tally | None] = {}
"""By the range of token counts, and the piece's number."""


def _refused(kind: str, refusals: Iterable[Refusal]) -> Lines:
    for refusal, count in Counter(refusals).items():
        level = WARNING if refusal.is_fallback or refusal.is_pinned else INFO
        yield level, f"{count} {kind} layers keep vLLM's kernel, since {refusal.with_remedy()}"


def _why_not_ours(load: state.Load, name: str, layer: Any, kernel: Any) -> Refusal:
    """A layer has no refusal if its method was not one that we know, or if the model has changed its kernel since."""
    if hasattr(layer, "mx_format"):
        return Refusal(f"the model gives them {type(kernel).__name__} itself", is_fallback=False)
    if not hasattr(layer, "mx_refusal"):
        is_mx = linear.format_of(kernel) in FORMATS  # We leave Quark's NVFP4, and that of --quantization, by design.
        choose.accept(load, layer, name, choose.unknown_source(load, compat.source_of(layer), is_mx))
    return layer.mx_refusal


def _is_fp8(layer: Any) -> bool:
    """Whether a linear layer with no MX kernel was given FP8 weights, by a method that we know or not."""
    if not isinstance(layer, LinearBase):
        return False
    source, dtype = compat.source_of(layer), getattr(getattr(layer, "weight", None), "dtype", None)
    return dtype == torch.float8_e4m3fn or compat.format_of(source) == "fp8" or compat.is_dequantized(source)


def _refused_dense(model: nn.Module, load: state.Load) -> list[tuple[str, Any, Refusal]]:
    """The kind of each dense layer that is not ours, its kernel, and why."""
    found = []
    for name, layer in model.named_modules():
        kernel = compat.kernel_of(layer)
        format = linear.format_of(kernel) or ("fp8" if _is_fp8(layer) else None)
        if format and not isinstance(kernel, linear.Kernel):
            found.append((_KINDS.get(format, "MX"), kernel, _why_not_ours(load, name, layer, kernel)))
    return found


def _dense_layers(model: nn.Module, load: state.Load) -> Lines:
    kernels = [kernel for _, kernel in linear.mx_layers(model).values()]
    ours = Counter((each.format, each.activations) for each in kernels if isinstance(each, linear.Kernel))
    for (format, activations), count in ours.items():
        yield INFO, f"{count} dense {format.upper()} layers run on our GEMMs"
        if (format, activations) == ("mxfp4", "mxfp8"):
            yield INFO, "MXFP4 weights take MXFP8 activations; MX_FUSION_ACTIVATIONS=mxfp4 gives W4A4"
        elif format in _KINDS and activations == "mxfp8":
            yield (
                INFO,
                f"{_KINDS[format]} weights take MXFP8 activations, so the checkpoint's input scales are not used",
            )
    refused = _refused_dense(model, load)
    quantizing = [(type(kernel).__name__, why) for _, kernel, why in refused if linear.quantizes(kernel)]
    for name, count in Counter(name for name, _ in quantizing).items():
        yield INFO, f"{count} dense MX layers run on vLLM's {name}, whose quantizer we can fuse"
    for name in dict.fromkeys(name for name, why in quantizing if why.reason == WEIGHT_ONLY):
        yield WARNING, f"the checkpoint is weight-only, but vLLM's {name} quantizes its activations"
    for kind in ("MX", *_KINDS.values()):
        reasons = (why for own, kernel, why in refused if own == kind and not linear.quantizes(kernel))
        yield from _refused(f"dense {kind}", reasons)


def _experts(model: nn.Module) -> Lines:
    ours = moe_method.our_layers(model)
    for what, count in Counter(layer.quant_method.describe() for layer in ours).items():
        yield INFO, f"{count} MoE layers {what}"
    for method in [layer.quant_method for layer in ours if layer.quant_method.mx_scheme.activations != "quantized"][:1]:
        line = f"the experts' activations become {method.activations().upper()}, which the checkpoint does not ask for"
        yield INFO, f"{line}; MX_FUSION_DISABLE=moe keeps them in 16 bits"

    def why(layer: Any) -> Refusal:
        reason = "the model chose it" if hasattr(layer, "mx_format") else "the weights are not quantized"
        return getattr(layer, "mx_refusal", Refusal(reason, is_fallback=False))

    yield from _refused("MoE", (why(layer) for layer in moe_method.layers(model) if layer not in ours))


def _quantized_at_load(load: state.Load, outcomes: Mapping[tuple[str, str | None], int]) -> Lines:
    for (kind, reason), count in outcomes.items():
        line = f"MX_FUSION_QUANTIZE={kind} is not applied, since {reason}"
        if reason and load.options.strict:
            raise RuntimeError(f"strict mode: {line}")
        yield (WARNING, line) if reason else (INFO, f"{count} {kind} layers are now MXFP8, as MX_FUSION_QUANTIZE asks")


def _rewrites(model: nn.Module, load: state.Load) -> Lines:
    by_reason: dict[Refusal | None, list[str]] = {}
    for name, refusal in load.state.models[-1].rewrites.items():
        by_reason.setdefault(refusal, []).append(passes.REWRITES[name].title)
    if titles := by_reason.pop(None, None):
        yield INFO, f"on: {', '.join(titles)}"
    for refusal, titles in by_reason.items():
        yield INFO, f"off: {', '.join(titles)}, since {refusal and refusal.with_remedy()}"


def _obstacle(model: nn.Module, load: state.Load) -> str | None:
    """What stands in the way, if nothing fuses."""
    if not graph_pass.concerns(model, load):
        if not (refused := _refused_dense(model, load)):
            return "the model has no dense MXFP8, MXFP4, NVFP4 or FP8 layers"
        kinds, kernels, refusals = zip(*refused, strict=True)
        names = " and ".join(sorted({type(kernel).__name__ for kernel in kernels}))
        return f"the {kinds[0]} layers run on vLLM's {names}, since {refusals[0]}"
    return refusal.with_remedy() if (refusal := graph_pass.obstacle(model, load)) else None


def report(model: nn.Module, load: state.Load, quantized: Mapping[tuple[str, str | None], int]) -> None:
    """``quantized`` holds the outcomes of ``MX_FUSION_QUANTIZE``."""
    lines = [
        (INFO, f"report for {type(model).__name__} on {load.arch}, with vLLM {compat.version()}"),
        *_dense_layers(model, load),
        *_experts(model),
        *_quantized_at_load(load, quantized),
        *_rewrites(model, load),
    ]
    for level, line in lines:
        logger.log(level, "mx-fusion: %s%s", "draft model: " * load.is_draft, line)
    if load.is_draft:
        return
    load.state.obstacle = _obstacle(model, load)
    load.state.has_effect |= bool(moe_method.our_layers(model))
    is_compiled = compat.why_not_compiled(load.config, model) is None
    if not linear.mx_layers(model) or not (is_compiled or uncompiled.is_offered(model)):
        _nothing_fused(load.state)


def _nothing_fused(engine: state.State, reason: str | None = None) -> None:
    """Says so once, and only of the served model: a draft model that comes after it need have no MX layers."""
    if engine.has_effect:
        return
    message = f"mx-fusion is switched on, but nothing is fused: {engine.obstacle or reason}"
    if engine.options.strict:
        raise RuntimeError(f"strict mode: {message}")
    logger.warning(message)
    engine.has_effect = True


def _announce(engine: state.State, line: str) -> None:
    logger.info("mx-fusion: %s", line)
    engine.has_effect = True


def count_uncompiled(load: state.Load, model: nn.Module, fused: int, skipped: int) -> None:
    refusal = compat.why_not_compiled(load.config, model)
    if fused:
        line = f"{'draft model: ' * load.is_draft}fused {fused} activation and 0 norm sites, skipped {skipped}"
        because = refusal or "shared experts run outside the graph"
        _announce(load.state, f"{line}; through vLLM's manual fusion table, since {because}")
    elif refusal and not load.is_draft:  # In a compiled model, the pass has yet to report on the graph.
        _nothing_fused(load.state)


def count_piece(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = counters["inductor"].copy()
    artifact = original(*args, **kwargs)
    for name in counters["inductor"] - before:
        if name.startswith(graph_pass.COUNTER):
            _by_artifact[id(artifact)] = Tally(**json.loads(name.removeprefix(graph_pass.COUNTER)))
    tokens = kwargs["compile_range"]
    _by_piece[f"{tokens.start} to {tokens.end}", kwargs.get("graph_index", 0)] = _by_artifact.get(id(artifact))
    return artifact


def _totals(saved: Path) -> dict[str, Tally]:
    """By range, from the fewest tokens to the most. It is empty if some piece's tally is unknown."""
    if not _by_piece or None in _by_piece.values():
        try:
            return {tokens: Tally(**each) for tokens, each in json.loads(saved.read_text()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
    totals: dict[str, Any] = {}
    for (tokens, _), tally in sorted(_by_piece.items(), key=lambda item: int(item[0][0].split()[-1])):
        totals[tokens] = totals[tokens] + tally if tokens in totals else tally
    with contextlib.suppress(OSError):
        partial = saved.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({tokens: vars(each) for tokens, each in totals.items()}))
        partial.replace(saved)
    return totals


def _line(total: Tally) -> str:
    return "; skipped because ".join([total.summary(), *dict.fromkeys(total.skipped)])


@contextlib.contextmanager
def watch_compilation(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Surrounds both a compilation and a load from the cache."""
    folder = config.compilation_config.local_cache_dir
    _by_artifact.clear()
    _by_piece.clear()
    with original(config, *args, **kwargs):
        yield
    if (engine := state.of(config)) is None or not compat.compiles_in_pieces(config):
        return
    name = f"mx_fusion_{config.parallel_config.rank}.json"  # Pipeline ranks share the folder, but not their layers.
    totals = _totals(Path(folder or config.compilation_config.local_cache_dir, name))
    if not totals:
        _announce(engine, "the graph came from a compile cache that holds no count of its sites")
        return
    best = max(reversed(totals.values()), key=lambda each: len(each.fused))
    if best.fused:
        _announce(engine, _line(best))
    elif not kwargs.get("is_encoder"):
        _nothing_fused(engine, best.why_nothing_fused())
    for tokens, total in totals.items():
        if len(total.fused) < len(best.fused):
            _announce(engine, f"for {tokens} tokens, only {_line(total)}")

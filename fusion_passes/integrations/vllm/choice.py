"""Asks the rules in ``schemes`` about a layer that vLLM is building, and reports the layers that they turn down."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none

from fusion_passes import schemes
from fusion_passes.integrations.vllm import compat
from fusion_passes.integrations.vllm.graph_pass import installed
from fusion_passes.schemes import Refusal
from mx_kernels.build import machine
from mx_kernels.plan import dispatch
from mx_kernels.plan.options import Options

logger = logging.getLogger("fusion_passes")


@dataclass(frozen=True)
class Engine:
    """What the rules need to know of a configuration in which the plugin is switched on."""

    config: Any
    arch: str
    options: Options
    quantization: schemes.Quantization

    @property
    def has_dummy_weights(self) -> bool:
        return self.config.load_config.load_format == "dummy"

    def activations(self, format: str) -> str:
        return dispatch.default_activations(self.arch, format, self.options)

    def against(self, requested: str | None, format: str) -> Refusal | None:
        """Why a request for quantized activations keeps vLLM's kernel. The rules see to one for 16 bits."""
        if requested in (None, "16-bit", self.activations(format)):
            return None
        return Refusal(f"--quantization-config asks for {requested} activations", is_fallback=False)

    def against_loader(self) -> Refusal | None:
        if (name := self.config.load_config.load_format) not in compat.PREPARED_LOAD_FORMATS:
            return None
        return Refusal(f"--load-format {name} delivers weights that are already prepared for it", is_fallback=True)

    def scheme_as_asked(self, scheme: schemes.Scheme, requested: str | None, weight_only: bool) -> schemes.Scheme:
        """A request for the activations that we compute overrides a weight-only checkpoint."""
        if requested == self.activations(scheme.weights):
            return replace(scheme, activations="quantized")
        return replace(scheme, activations="16-bit") if weight_only else scheme

    def dense_refusal(
        self, layer: Any, format: str, weight_only: bool = False, sizes: Sequence[int] = ()
    ) -> Refusal | None:
        """``layer`` is None for a GEMM that is not one of vLLM's linear layers. ``weight_only`` is vLLM's own view."""
        name = getattr(layer, "prefix", None)
        requested = compat.requested_activations(self.config, layer, name, "linear")
        by_rule = schemes.dense_refusal(
            self.scheme_as_asked(self.quantization.dense(name, format), requested, weight_only),
            self.arch,
            self.options,
            backend=compat.linear_backend(self.config, format, weight_only),
            wants_16_bit=requested == "16-bit",
            sizes=sizes,
        )
        return self.against(requested, format) or by_rule or self.against_loader()

    def accept(self, refusal: Refusal, name: str) -> None:
        """Strict mode stops here, before any weight is loaded."""
        if refusal.is_fallback and self.options.strict:
            raise RuntimeError(f"strict mode: {name} would keep vLLM's kernel, since {refusal}")


_latest: list[Any] = [None, schemes.read({})]
"""The transformers configuration that was read last, and its quantization. Each layer of a model asks again."""


def engine_of(config: Any) -> Engine:
    fusion: Any = installed(config)
    if (described := config.model_config and config.model_config.hf_config) is not _latest[0]:
        _latest[:] = described, schemes.read(described.to_dict() if described else {})
    return Engine(config, machine.device_arch(torch.device(config.device_config.device)), fusion.options, _latest[1])


def current() -> Engine | None:
    """The engine whose model is being built, or None if the plugin is off there."""
    config = get_current_vllm_config_or_none()
    return None if installed(config) is None else engine_of(config)


def report(kind: str, refusals: Iterable[Refusal]) -> None:
    for refusal, count in Counter(refusals).items():
        level = logging.WARNING if refusal.is_fallback else logging.INFO
        logger.log(level, "mx-fusion: %d %s layers keep vLLM's kernel, since %s", count, kind, refusal)

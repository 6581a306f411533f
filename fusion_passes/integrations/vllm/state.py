"""What the plugin has decided in one engine, and which model it is loading."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none

from fusion_passes import schemes
from fusion_passes.backend import SLOT
from mx_kernels.build import machine
from mx_kernels.plan.options import Options


@dataclass
class Model:
    """The decisions for one loaded model on which its graphs depend."""

    layouts: dict[str, tuple[str, str]]
    """Each layer's format and layout. They depend on the weights' values, of which vLLM's cache key knows nothing."""
    rewrites: dict[str, schemes.Refusal | None]
    """Why each rewrite is off, or None if it is on. That can depend on the attention backend, which vLLM chooses as
    it loads."""


@dataclass
class State:
    """It travels in the pass, which is the one thing of ours that a configuration holds."""

    options: Options
    graph_setting: str | None = None
    """The setting, if any, by which the user chose the sizes of the CUDA graphs for prompts."""
    models: list[Model] = field(default_factory=list)
    """The served model, and then any draft models."""
    obstacle: str | None = None
    """Why the served model cannot fuse, if that is known before it is compiled."""
    prepares_weights: bool = False
    """Whether some layer is ours."""
    has_effect: bool = False
    """Whether the log has said what is fused, or that nothing is."""
    unwatched: set[schemes.Refusal] = field(default_factory=set)
    """The refusals that have been logged for layers which no report covers."""

    def is_on(self, rewrite: str) -> bool:
        return any(rewrite in each.rewrites and each.rewrites[rewrite] is None for each in self.models)

    def cache_key(self) -> object:
        return [(each.layouts, [name for name, why in each.rewrites.items() if not why]) for each in self.models]


def of(config: Any) -> State | None:
    """None if the plugin is off in this configuration."""
    held = config and config.compilation_config.inductor_compile_config.get(SLOT)
    return found if isinstance(found := getattr(held, "state", None), State) else None


@dataclass(frozen=True)
class Load:
    """The load of one model, which may be a draft, in an engine where the plugin is on."""

    config: Any
    model_config: Any
    load_format: str | None
    """None if the model is not built by ``BaseModelLoader.load_model``, so that we do not see it load."""
    is_draft: bool = False

    @property
    def state(self) -> State:
        return self.config.compilation_config.inductor_compile_config[SLOT].state

    @property
    def options(self) -> Options:
        return self.state.options

    @property
    def has_dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    @property
    def device(self) -> torch.device:
        return torch.device(self.config.device_config.device)

    @functools.cached_property
    def arch(self) -> str:
        return machine.device_arch(self.device)

    @functools.cached_property
    def quantization(self) -> schemes.Quantization:
        """The model's own. A draft that declares none can have quantized layers only by its target's config."""
        found = (
            schemes.read(each.hf_config.to_dict()) for each in (self.model_config, self.config.model_config) if each
        )
        return next((each for each in found if each.method), schemes.read({}))


_load: ContextVar[Load | None] = ContextVar("mx_fusion_load", default=None)


@contextlib.contextmanager
def loading(load: Load) -> Iterator[None]:
    token = _load.set(load)
    try:
        yield
    finally:
        _load.reset(token)


def current_load() -> Load | None:
    """None if the plugin is off in the engine that is being built."""
    if load := _load.get():
        return load
    config = get_current_vllm_config_or_none()
    return Load(config, config.model_config, None) if of(config) else None

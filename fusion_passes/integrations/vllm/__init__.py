"""The vLLM plugin. Until a configuration switches it on, it imports nothing more and changes nothing."""

import contextlib
from collections.abc import Callable
from typing import Any

from fusion_passes.integrations.vllm import hooks

OPERATION = "act_mul_and_quant"
PASS_NAME = "fusion_passes.vllm_pass"
WORKER_HOOK = "vllm.v1.worker.worker_base:WorkerBase.__init__"


def is_requested(config: Any) -> bool:
    compilation = config.compilation_config
    named = (each if isinstance(each, str) else hooks.name_of(each) for each in compilation.inductor_passes.values())
    return f"+{OPERATION}" in compilation.custom_ops or PASS_NAME in named


def _then_switch_on(config: Any) -> None:
    if is_requested(config):
        from fusion_passes.integrations.vllm import engine

        engine.switch_on(config)


def _finish_config(original: Callable[..., None], config: Any, *args: Any) -> None:
    original(config, *args)
    _then_switch_on(config)


def start_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    """A worker in another process receives a finished configuration."""
    original(worker, *args, **kwargs)
    _then_switch_on(worker.vllm_config)


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of an engine."""
    hooks.wrap("vllm.config:VllmConfig.__post_init__", _finish_config)
    with contextlib.suppress(hooks.MissingHook):  # Switching on asks for it again.
        hooks.wrap(WORKER_HOOK, start_worker)

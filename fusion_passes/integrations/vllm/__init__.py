"""The vLLM plugin. Until a configuration switches it on, it imports nothing more and changes nothing."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from fusion_passes.integrations.vllm import hooks

OPERATION = "act_mul_and_quant"
PASS_NAME = "fusion_passes.vllm_pass"
CONFIG_HOOK = "vllm.config:VllmConfig.__post_init__"
WORKER_HOOK = "vllm.v1.worker.worker_base:WorkerBase.__init__"


def is_requested(config: Any) -> bool:
    """This runs in every engine, in any version of vLLM, so it takes no attribute for granted."""
    compilation = getattr(config, "compilation_config", None)
    passes = (getattr(compilation, "inductor_passes", None) or {}).values()
    named = (each if isinstance(each, str) else hooks.name_of(each) for each in passes)
    return f"+{OPERATION}" in (getattr(compilation, "custom_ops", None) or ()) or PASS_NAME in named


def _then_switch_on(config: Any) -> None:
    if is_requested(config):
        from fusion_passes.integrations.vllm import engine

        engine.switch_on(config)


def _finish_config(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    original(config, *args, **kwargs)
    _then_switch_on(config)


def start_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    """A worker in another process receives a finished configuration."""
    original(worker, *args, **kwargs)
    _then_switch_on(getattr(worker, "vllm_config", None))


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of an engine, and must not stop one."""
    try:
        hooks.wrap(CONFIG_HOOK, _finish_config)
    except Exception as error:
        logging.getLogger("fusion_passes").warning("mx-fusion cannot be switched on in this vLLM: %s", error)
    with contextlib.suppress(Exception):  # Switching on asks for it again.
        hooks.wrap(WORKER_HOOK, start_worker)

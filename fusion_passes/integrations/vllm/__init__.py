"""The vLLM plugin's entry point and its toggle. Until a configuration has the toggle, vLLM behaves as without us."""

import logging
from collections.abc import Callable
from typing import Any

from fusion_passes.backend import SLOT

OPERATION = "act_mul_and_quant"
PASS_NAME = "fusion_passes.vllm_pass"
GRAPH_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def _names_our_pass(given: Any) -> bool:
    return PASS_NAME in (given, f"{getattr(given, '__module__', '')}.{getattr(given, '__name__', '')}")


def is_requested(config: Any) -> bool:
    """This runs in every engine, in any version of vLLM, so it takes no attribute for granted."""
    compilation = getattr(config, "compilation_config", None)
    passes = (getattr(compilation, "inductor_passes", None) or {}).values()
    return f"+{OPERATION}" in (getattr(compilation, "custom_ops", None) or ()) or any(map(_names_our_pass, passes))


def _graph_setting(config: Any) -> str | None:
    """Once vLLM has finished a configuration, all of them are set."""
    compilation = getattr(config, "compilation_config", None)
    return next((name for name in GRAPH_SETTINGS if getattr(compilation, name, None) is not None), None)


def _switch_on_if_requested(config: Any, graph_setting: str | None) -> None:
    if not is_requested(config):
        return
    from fusion_passes.integrations.vllm import patches

    patches.apply_for_engines(start_worker)

    from fusion_passes.integrations.vllm import engine

    compilation = config.compilation_config
    compilation.enabled_custom_ops[OPERATION] = 1  # vLLM warns of an entry that no layer has asked for.
    if _names_our_pass(getattr(compilation.inductor_compile_config.get(SLOT), "callable", None)):
        del compilation.inductor_compile_config[SLOT]
    engine.switch_on(config, graph_setting)


def finish_config(original: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    graph_setting = _graph_setting(config)
    original(config, *args, **kwargs)
    _switch_on_if_requested(config, graph_setting)


def start_worker(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    original(worker, *args, **kwargs)
    config = getattr(worker, "vllm_config", None)
    _switch_on_if_requested(config, _graph_setting(config))


def register() -> None:
    """The ``vllm.general_plugins`` entry point, which runs in every process of an engine, and must not stop one."""
    try:
        from fusion_passes.integrations.vllm import patches

        patches.apply_for_toggle(finish_config, start_worker)
    except Exception as error:
        logging.getLogger("fusion_passes").warning("mx-fusion cannot be switched on in this vLLM: %s", error)

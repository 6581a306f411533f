"""Reaches the places in vLLM that the plugin relies on, each named as ``module:attribute``."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

TESTED_VERSIONS = ("0.26", "0.35")

_wrapped: set[str] = set()


class MissingHook(RuntimeError):
    pass


def version() -> str:
    return pkgutil.resolve_name("vllm").__version__


def name_of(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MissingHook(
            f"mx-fusion needs {name}, which vLLM {version()} lacks ({error}). "
            f"Use vLLM {' or '.join(TESTED_VERSIONS)}, or remove +act_mul_and_quant from custom_ops."
        ) from error


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Sends calls of a function or method to ``wrapper(original, ...)``. Doing so again changes nothing."""
    if name in _wrapped:
        return
    original = find(name)
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    holder = find(f"{module}:{owner}")
    is_static = isinstance(inspect.getattr_static(holder, attribute), staticmethod)
    setattr(holder, attribute, staticmethod(wrapped) if is_static else wrapped)
    _wrapped.add(name)

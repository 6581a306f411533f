"""The settings: ``MX_FUSION_*`` variables, and Python options of the same names, which win."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mx_kernels.build import jit

logger = logging.getLogger("mx_kernels")

GEMM_BACKENDS = ("auto", "cutedsl", "cutlass", "triton")
FUSIONS = ("act", "norm", "moe", "epilogue", "prefetch", "rotary", "router", "topk", "graphs", "fp8")
REMAINING_LAYERS = ("attention", "head")


@dataclasses.dataclass(frozen=True)
class Options:
    """Validated settings. Build one with ``resolve``."""

    gemm_backend: str = "auto"
    low_m_max: int | None = None
    tuning_table: str | None = None
    cache_dir: str | None = None
    activations: str = "auto"
    disable: tuple[str, ...] = ()
    strict: bool = False
    batch_invariant: bool = False
    quantize: tuple[str, ...] = ()

    def to_json(self) -> str:
        """Every setting, so that ``from_json`` gives this object back in any environment."""
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))


def _choice(choices: Sequence[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        name = "".join(filter(str.isalnum, str(value).lower()))
        if name not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}")
        return name

    return parse


def _count(value: object) -> int | None:
    if value is not None and not str(value).strip().isdecimal():
        raise ValueError("is not a whole number of 0 or more")
    return None if value is None else int(str(value))


def _path(value: object) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError("is not a path")
    return None if value is None else jit.expand(os.fspath(value))


def _names(choices: Sequence[str], value: object) -> tuple[str, ...]:
    names = (
        value if isinstance(value, Iterable) and not isinstance(value, str) else str(value).replace(",", " ").split()
    )
    try:
        return tuple(sorted(set(map(_choice(choices), names))))
    except ValueError:
        raise ValueError(f"is not a list of {', '.join(choices)}") from None


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError("is not 0 or 1")
    return word in ("1", "true", "yes", "on")


_PARSERS: dict[str, Callable[[object], Any]] = {
    "gemm_backend": _choice(GEMM_BACKENDS),
    "low_m_max": _count,
    "tuning_table": _path,
    "cache_dir": _path,
    "activations": _choice(("auto", "mxfp8", "mxfp4")),
    "disable": functools.partial(_names, FUSIONS),
    "strict": _switch,
    "batch_invariant": _switch,
    "quantize": functools.partial(_names, REMAINING_LAYERS),
}
_VARIABLES = {name: f"MX_FUSION_{name.upper()}" for name in _PARSERS}


def _parse(name: str, value: object, shown_as: str) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as problem:
        raise ValueError(f"{shown_as}={value!r} {problem}") from None


def encode(**overrides: object) -> str:
    """Validates Python options and returns them as an operator's ``options`` argument. ``None`` leaves one unset."""
    for name in overrides.keys() - _PARSERS.keys():
        raise TypeError(f"{name}={overrides[name]!r} is not an option; the options are {', '.join(_PARSERS)}")
    given = {name: _parse(name, value, name) for name, value in overrides.items() if value is not None}
    return json.dumps(given, sort_keys=True, separators=(",", ":"))


@functools.cache
def _warn_of_unknown(variables: tuple[str, ...]) -> None:
    known = list(_VARIABLES.values())
    for variable in set(variables) - set(known):
        logger.warning("%s is not a setting and has no effect; the settings are %s", variable, ", ".join(known))


@functools.lru_cache(maxsize=256)
def _resolve(overrides: str, environment: tuple[bytes | None, ...]) -> Options:
    _warn_of_unknown(tuple(name for name in os.environ if name.upper().startswith("MX_FUSION_")))
    values = {name: _parse(name, value, name) for name, value in json.loads(overrides).items()}
    for name in _unset(overrides):
        if (text := os.environ.get(_VARIABLES[name], "")).strip():
            values[name] = _parse(name, text, _VARIABLES[name])
    return Options(**values)


def _unset(overrides: str) -> list[str]:
    given = json.loads(overrides)
    return [name for name in _VARIABLES if name not in given]


@functools.lru_cache(maxsize=256)
def _keys(overrides: str) -> tuple[bytes, ...]:
    return tuple(os.environ.encodekey(_VARIABLES[name]) for name in _unset(overrides))  # type: ignore[misc]


def environment(overrides: str) -> tuple[bytes | None, ...]:
    """The variables that ``overrides`` leaves in force, as a key. ``os.environ.get`` would take 1 us for each."""
    return tuple(map(os.environ._data.get, _keys(overrides)))  # type: ignore[attr-defined]


def from_json(overrides: str) -> Options:
    """The environment's settings, overridden by those that ``encode`` or ``Options.to_json`` wrote."""
    return _resolve(overrides, environment(overrides))


def resolve(**overrides: object) -> Options:
    """The environment's settings, overridden by Python options."""
    return from_json(encode(**overrides))

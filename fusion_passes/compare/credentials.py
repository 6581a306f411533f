"""Keeps the credentials in a user's flags out of the results and the logs, which get passed around."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

_NAME = (
    r"(?:(?:api|access|account|private|secret)[-_]?key(?:[-_]id)?|(?:access|auth|hf|session)[-_]?token"
    r"|secret|passw(?:or)?d|credentials?|authorization|(?<=[\"'.])(?:key|token))"
)
_FLAG = re.compile(rf"(?i)-.*{_NAME}|--api[-_]ke?|--hf[-_]t\w*")
"""vLLM takes a flag by its first letters too."""
_VALUE = re.compile(
    rf"""(?ix) {_NAME} (?: \\?["'] \s*:\s* | = )
        (?: (\\?["']) (?P<quoted> (?: (?!\1) (?: \\. | . ) )* ) | (?P<bare> [^\s,&)}}"']+ ) )
    | :// (?P<user> [^\s/@"']+ ) @"""
)
"""A field of JSON or of a Python value, a URL's parameter, or the user and password before its host."""


def hide(text: str) -> str:
    """Each secret becomes as many stars as it has characters."""

    def starred(found: re.Match[str]) -> str:
        start, end = found.span(found.lastgroup or 0)
        return text[found.start() : start] + "*" * (end - start) + text[end : found.end()]

    return _VALUE.sub(starred, text)


def hide_in_flags(flags: Sequence[str]) -> list[str]:
    shown, is_secret = [], False
    for word in flags:
        if re.match(r"--|-[a-zA-Z]{1,3}($|[.=\d])", word):
            name, equals, _ = word.partition("=")
            is_secret = bool(_FLAG.fullmatch(name))
            shown.append(f"{name}=***" if is_secret and equals else hide(word))
        else:
            shown.append("***" if is_secret else hide(word))
    return shown


def hide_in_log(log: Path) -> None:
    """vLLM logs its arguments. No byte moves, so the server can go on writing."""
    with contextlib.suppress(FileNotFoundError), log.open("r+b") as file:
        if (hidden := hide(text := file.read().decode("latin-1"))) != text:
            file.seek(0)
            file.write(hidden.encode("latin-1"))

"""The text on which accuracy is measured, and its passages of tokens."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from fusion_passes.compare.server import Server

LONGEST, SHORTEST = 512, 32
"""Tokens in a passage."""
_MOST_CHARACTERS_A_TOKEN = 16


def bundled() -> str:
    """Parts of Python's language reference, which every installation of Python has."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in ("types", "objects", "execmodel", "compound"))


def read(path: Path, passages: int) -> str:
    """Differences that an editor does not show, such as line endings and spaces before them, change no figure."""
    data = path.read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).replace("\N{NO-BREAK SPACE}", " ").splitlines()
    except UnicodeError as problem:
        raise ValueError(f"{path} is not plain Unicode text ({problem}); save it as UTF-8") from None
    text = unicodedata.normalize("NFC", "\n".join(map(str.rstrip, lines)).strip())
    if len(text) < passages * SHORTEST:
        raise ValueError(f"{path} has {len(text)} characters, too few for {passages} passages of {SHORTEST} tokens")
    return text


def cut(tokens: Sequence[int], count: int, longest: int = LONGEST, start: Sequence[int] = ()) -> list[list[int]]:
    """Consecutive passages of one length, each after ``start``. A short text gives shorter passages."""
    length = min(len(tokens) // count, longest - len(start))
    if len(tokens) // count < SHORTEST:
        raise ValueError(
            f"the text has {len(tokens)} tokens, too few for {count} passages of {SHORTEST}; "
            "give a longer one, or fewer --passages"
        )
    return [[*start, *tokens[at : at + length]] for at in range(0, count * length, length)]


def passages(server: Server, text: str, count: int) -> list[list[int]]:
    """Cuts the text's beginning with the server's own tokenizer. Each passage gets any token that opens a prompt."""

    def tokenize(prompt: str, special: bool) -> list[int]:
        return server.post("/tokenize", prompt=prompt, add_special_tokens=special)["tokens"]

    wrapped = tokenize("a", True)
    start = wrapped[: wrapped.index(tokenize("a", False)[0])]
    tokens = tokenize(text[: count * LONGEST * _MOST_CHARACTERS_A_TOKEN], False)
    return cut(tokens, count, min(LONGEST, server.max_model_len - 1), start)

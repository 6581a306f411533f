"""The draft layers that some checkpoints hold for speculative decoding. vLLM reads them, and transformers does not."""

import re
from typing import Any

_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")


def levels(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config, and its language model's if it has one."""
    return [each for each in (config, config.get("text_config")) if isinstance(each, dict)]


def numbers(config: dict[str, Any]) -> range:
    """The draft layers that a config declares, counted on from the model's own."""
    count = max((each.get(name) or 0 for each in levels(config) for name in _COUNTS), default=0)
    first = levels(config)[-1].get("num_hidden_layers") or 0
    return range(first, first + count)


def is_draft(key: str, declared: range) -> bool:
    """Whether a key that is none of the model's belongs to a draft layer."""
    layer = re.search(r"\blayers\.(\d+)\.", key)
    return bool(re.search(r"(^|\.)(mtp|nextn)", key) or (layer and int(layer[1]) in declared))


def undeclare(config: dict[str, Any]) -> None:
    for each in levels(config):
        each.update({name: 0 for name in _COUNTS if each.get(name)})

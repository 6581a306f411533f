"""The log line that says what was fused, and the warning or error when nothing was.

vLLM compiles each distinct piece of a model once, and on a warm start none at all. So a piece's tally is counted
once for each use of it, and the result is kept beside vLLM's compile cache. Each range of token counts has its own
graphs, which vLLM's passes may have left with other sites.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch._dynamo.utils import counters

from fusion_passes.integrations.vllm.graph_pass import COUNTER, VllmFusionPass, installed
from fusion_passes.report import Tally

logger = logging.getLogger("fusion_passes")

_by_artifact: dict[int, Tally] = {}
_by_piece: dict[tuple[str, int], Tally | None] = {}
"""By the range of token counts, and the piece's number."""


def nothing_fused(fusion: VllmFusionPass, reason: str | None = None) -> None:
    """Says so once, and only of the main model: a draft model that comes after it need have no MX layers."""
    if fusion.announced:
        return
    message = f"mx-fusion is switched on, but nothing is fused: {fusion.obstacle or reason}"
    if fusion.options.strict:
        raise RuntimeError(f"strict mode: {message}")
    logger.warning(message)
    fusion.announced = True


def announce(fusion: VllmFusionPass, line: str) -> None:
    logger.info("mx-fusion: %s", line)
    fusion.announced = True


def count_piece(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = counters["inductor"].copy()
    artifact = original(*args, **kwargs)
    for name in counters["inductor"] - before:
        if name.startswith(COUNTER):
            _by_artifact[id(artifact)] = Tally(**json.loads(name.removeprefix(COUNTER)))
    tokens = kwargs["compile_range"]
    _by_piece[f"{tokens.start} to {tokens.end}", kwargs.get("graph_index", 0)] = _by_artifact.get(id(artifact))
    return artifact


def _totals(saved: Path) -> dict[str, Tally]:
    """By range, from the fewest tokens to the most. It is empty if some piece's tally is unknown."""
    if not _by_piece or None in _by_piece.values():
        try:
            return {tokens: Tally(**each) for tokens, each in json.loads(saved.read_text()).items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}
    totals: dict[str, Any] = {}
    for (tokens, _), tally in sorted(_by_piece.items(), key=lambda item: int(item[0][0].split()[-1])):
        totals[tokens] = totals[tokens] + tally if tokens in totals else tally
    with contextlib.suppress(OSError):
        partial = saved.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({tokens: vars(each) for tokens, each in totals.items()}))
        partial.replace(saved)
    return totals


def _line(total: Tally) -> str:
    return "; skipped because ".join([total.summary(), *dict.fromkeys(total.skipped)])


@contextlib.contextmanager
def watch_compilation(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Surrounds both a compilation and a load from the cache."""
    folder = config.compilation_config.local_cache_dir
    _by_artifact.clear()
    _by_piece.clear()
    with original(config, *args, **kwargs):
        yield
    if (fusion := installed(config)) is None or not fusion.piecewise:
        return
    name = f"mx_fusion_{config.parallel_config.rank}.json"  # Pipeline ranks share the folder, but not their layers.
    totals = _totals(Path(folder or config.compilation_config.local_cache_dir, name))
    if not totals:
        announce(fusion, "the graph came from a compile cache that holds no count of its sites")
        return
    best = max(reversed(totals.values()), key=lambda each: len(each.fused))
    if best.fused:
        announce(fusion, _line(best))
    elif not kwargs.get("is_encoder"):
        nothing_fused(fusion, best.why_nothing_fused())
    for tokens, total in totals.items():
        if len(total.fused) < len(best.fused):
            announce(fusion, f"for {tokens} tokens, only {_line(total)}")

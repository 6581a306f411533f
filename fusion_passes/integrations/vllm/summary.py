"""The log line that says what was fused, and the warning or error when nothing was.

vLLM compiles each distinct piece of a model once, and on a warm start none at all. So a piece's report is counted
once for each use of it, and the result is kept beside vLLM's compile cache.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fusion_passes.integrations.vllm.graph_pass import VllmFusionPass, installed, latest_reports
from fusion_passes.report import Report

logger = logging.getLogger("fusion_passes")

_by_artifact: dict[int, Report] = {}
_by_piece: dict[int, Report | None] = {}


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
    latest_reports.clear()
    artifact = original(*args, **kwargs)
    if latest_reports:
        _by_artifact[id(artifact)] = latest_reports.pop()
    _by_piece[kwargs.get("graph_index", 0)] = _by_artifact.get(id(artifact))
    return artifact


def _outcome(saved: Path) -> dict[str, Any]:
    if not _by_piece or None in _by_piece.values():
        try:
            return json.loads(saved.read_text())
        except (OSError, ValueError):
            return {"fused": True, "line": "the graph came from a compile cache that holds no count of its sites"}
    total = Report()
    for report in filter(None, _by_piece.values()):
        total.extend(report)
    reasons = "".join(f"; skipped because {reason}" for reason in dict.fromkeys(site.reason for site in total.skipped))
    outcome = {"fused": bool(total.fused), "line": total.summary() + reasons, "why": total.why_nothing_fused()}
    with contextlib.suppress(OSError):
        (partial := saved.with_suffix(f".{os.getpid()}")).write_text(json.dumps(outcome))
        partial.replace(saved)
    return outcome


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
    outcome = _outcome(Path(folder or config.compilation_config.local_cache_dir, "mx_fusion.json"))
    if outcome["fused"]:
        announce(fusion, outcome["line"])
    elif not kwargs.get("is_encoder"):
        nothing_fused(fusion, outcome["why"])

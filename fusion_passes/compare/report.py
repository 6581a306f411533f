"""The verdict of a comparison, as text and as JSON."""

import dataclasses
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusion_passes.compare.accuracy import Distance
from fusion_passes.compare.estimate import CONFIDENCE, Estimate
from fusion_passes.compare.speed import METRICS, Cell

WIDTH = 100
_NOISY = 0.9
"""A level reading whose interval reaches below this gain has not ruled out a loss that matters."""
_ROWS = {
    "kl_mean": ("KL, mean", ".4f"),
    "kl_p99": ("KL, 99th percentile", ".3f"),
    "agreement": ("same top token", ".1%"),
    "perplexity": ("perplexity", ".4g"),
    "perplexity_ratio": ("perplexity / stock's", ".3f"),
}


def plain(value: Any) -> Any:
    """Dataclasses and estimates as JSON's objects."""
    if dataclasses.is_dataclass(value) or isinstance(value, Estimate):
        value = value._asdict() if isinstance(value, Estimate) else vars(value)
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def _shown(estimate: Estimate, form: str) -> str:
    return "{} ({} to {})".format(*(format(each, form) for each in estimate))


def _table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class Verdict:
    speed: list[Cell]
    accuracy: dict[str, dict[str, Distance]]
    """By phase and side. It is empty with random weights."""
    max_kl: float

    @property
    def failures(self) -> list[str]:
        slower = [
            f"{METRICS[x.metric].partition(',')[0]} at load {x.load}" for x in self.speed if x.reading == "slower"
        ]
        found = [f"ours is slower in {', '.join(slower)}"] if slower else []
        for phase, sides in self.accuracy.items():
            if (kl := sides["ours"].kl_mean.value) > self.max_kl:
                also = ", as is stock's own" if sides["stock"].kl_mean.value > self.max_kl else ""
                found.append(f"the mean KL in {phase} is {kl:.4f}, past the limit of {self.max_kl:g}{also}")
        return found

    def summary(self) -> str:
        if self.failures:
            return f"FAIL: {'; '.join(self.failures)}."
        faster = sum(each.reading == "faster" for each in self.speed)
        said = f"ours is faster in {faster} of {len(self.speed)} figures, and slower in none"
        said = said if faster else "ours is level with stock in every figure"
        said += f". Its mean KL is within {self.max_kl:g}." if self.accuracy else ". Accuracy was not measured."
        if (worst := min(each.gain.low for each in self.speed)) < _NOISY:
            said += f" The noise could hide a gain as low as {worst:.2f}; more --cycles would narrow it."
        return f"PASS: {said}"

    def _speed_table(self) -> list[str]:
        rows = [("Load", "", "Stock", "Ours", f"Gain ({CONFIDENCE:.0%} interval)", "")]
        for each in self.speed:
            figures = (f"{x:,.0f}" if x >= 100 else f"{x:.2f}" for x in (each.stock, each.ours))
            rows.append((str(each.load), METRICS[each.metric], *figures, _shown(each.gain, ".2f"), each.reading))  # type: ignore[arg-type]
        return _table(rows, "><>><<")

    def _accuracy_table(self) -> list[str]:
        rows = [("", "", "Ours against stock", "Stock against itself")]
        for phase, sides in self.accuracy.items():
            labels = [phase.capitalize(), f"{sides['ours'].tokens:,} tokens", "", "", ""]
            for label, (name, (title, form)) in zip(labels, _ROWS.items(), strict=True):
                ours, stock = (_shown(getattr(sides[side], name), form) for side in ("ours", "stock"))
                rows.append((label, title, ours, stock))
        return _table(rows, "<<<<")

    def text(self, heading: Sequence[str]) -> str:
        parts = [[textwrap.shorten(line, 2 * WIDTH) for line in heading], self._speed_table()]
        parts += [self._accuracy_table()] if self.accuracy else []
        return "\n\n".join("\n".join(lines) for lines in (*parts, textwrap.wrap(self.summary(), WIDTH)))

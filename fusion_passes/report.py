"""What the pass did to a graph."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.fx import Node

import mx_kernels
from mx_kernels.plan.dispatch import Buckets

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = tuple(f"{Path(package.__file__ or '').parent}/" for package in (torch, mx_kernels))
_CALLERS = tuple(str(Path(__file__).with_name(name)) for name in ("capturing.py", "inspection.py"))


def _in_words(spans: tuple[range, ...]) -> str:
    starts, stops = {each.start for each in spans}, {each.stop for each in spans}
    words = []
    for start, stop in zip(sorted(starts - stops), sorted(stops - starts), strict=True):
        if stop == sys.maxsize:
            words.append(f"M >= {start}")
        else:
            words.append(f"M <= {stop - 1}" if start == 1 else f"{start} <= M <= {stop - 1}")
    return " and ".join(words)


@dataclass(frozen=True)
class Gemm:
    """A lowered GEMM. ``lowered`` is its backend for every M that the graph takes, or "auto" if M is read on a call."""

    n: int
    k: int
    buckets: Buckets
    lowered: str
    gates: tuple[range, ...] = ()
    """The M at which it applies the activation that follows it."""
    quantizes: tuple[range, ...] = ()
    """The M at which it quantizes its own input."""

    def backend(self, m: int) -> str:
        """The backend that dispatch gives ``m`` rows."""
        return self.buckets.at(m).name

    @property
    def backends(self) -> str:
        low, high = self.buckets.low.name, self.buckets.high.name
        cut = self.buckets.low_m_max
        return f"{high} at every M" if low == high or cut == 0 else f"{low} for M <= {cut}, {high} above"

    @property
    def steps(self) -> list[str]:
        """What it does beside multiplying."""
        named = {"the activation": self.gates, "the input's quantization": self.quantizes}
        return [f"with {name} for {_in_words(spans)}" for name, spans in named.items() if spans]

    def __str__(self) -> str:
        return "; ".join([f"N={self.n} K={self.k}: {self.backends}", *self.steps])


@dataclass(frozen=True)
class Site:
    """One quantization. ``kind`` is "act", "norm" or "plain", and ``reason`` says why it was not fused."""

    kind: str
    pattern: str
    format: str
    module: str
    source: str
    reason: str | None = None
    gemms: tuple[Gemm, ...] = ()

    def __str__(self) -> str:
        head = " ".join(filter(None, [f"{self.pattern} -> {self.format}", self.module, f"({self.source})"]))
        return "\n    ".join([head, *filter(None, [self.reason]), *dict.fromkeys(map(str, self.gemms))])


@dataclass
class Tally:
    """What a report's summary needs, as text that JSON can hold: each fused site's kind, each other site's reason, and
    each GEMM's backends and further steps."""

    fused: list[str]
    skipped: list[str]
    plain: list[str]
    gemms: list[str]
    steps: list[str] = field(default_factory=list)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: entries + getattr(other, name) for name, entries in vars(self).items()})

    def summary(self) -> str:
        kinds = Counter(self.fused)
        counts = f"fused {kinds['act']} activation and {kinds['norm']} norm sites, skipped {len(self.skipped)}"
        gemms = Counter([*(f"on {each}" for each in self.gemms), *self.steps])
        return "; ".join([counts, *(f"{count} GEMMs {text}" for text, count in gemms.items())])

    def why_nothing_fused(self) -> str:
        return "; ".join(dict.fromkeys(self.skipped or self.plain)) or "the graph has no MX quantization"


@dataclass
class Report:
    """``skipped`` holds the near misses, and ``plain`` the quantizations that follow no activation or norm."""

    fused: list[Site] = field(default_factory=list)
    skipped: list[Site] = field(default_factory=list)
    plain: list[Site] = field(default_factory=list)
    gemms: list[Gemm] = field(default_factory=list)

    def add(self, site: Site) -> None:
        (self.fused if site.reason is None else self.plain if site.kind == "plain" else self.skipped).append(site)

    def extend(self, other: "Report") -> None:
        for name, entries in vars(other).items():
            getattr(self, name).extend(entries)

    def tally(self) -> Tally:
        skipped, plain = ([f"{site.reason} ({site.source})" for site in sites] for sites in (self.skipped, self.plain))
        backends, steps = [gemm.backends for gemm in self.gemms], [each for gemm in self.gemms for each in gemm.steps]
        return Tally([site.kind for site in self.fused], skipped, plain, backends, steps)

    def summary(self) -> str:
        return self.tally().summary()

    def __str__(self) -> str:
        groups = {"fused  ": self.fused, "skipped": self.skipped, "plain  ": self.plain}
        return "\n".join([*(f"{label} {site}" for label, sites in groups.items() for site in sites), self.summary()])


def locate(node: Node) -> tuple[str, str]:
    """The path of the module that computed a node, and the innermost line of the model's own code."""
    stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    module = re.sub(r"\._modules\['(\w+)'\]", r".\1", stack[-1]) if stack else ""
    if stack and stack[0]:  # Dynamo's paths begin with the variable that holds the model, and export's do not.
        module = module.partition(".")[2]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES + _CALLERS)] or frames
    return module, ":".join(own[-1]) if own else "unknown source"

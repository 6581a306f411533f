"""Turns the times of several servers of each side into gains, with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusion_passes.compare.estimate import CONFIDENCE, Estimate

METRICS = {"output_throughput": "Output tok/s", "mean_ttft_ms": "TTFT, ms", "mean_tpot_ms": "TPOT, ms"}
"""By their names in the results of ``vllm bench serve``."""

Samples = Sequence[Sequence[float]]
"""For each server of a side, a figure from each round."""


@dataclass(frozen=True)
class Cell:
    load: int
    metric: str
    stock: float
    ours: float
    gain: Estimate
    """Above 1 where ours is better."""
    reading: str
    """ "faster" or "slower" if the whole interval is beyond the margin, and otherwise "level"."""


def compare(load: int, metric: str, stock: Samples, ours: Samples, margin: float) -> Cell:
    """A t interval over servers, since two starts of one command differ by more than the rounds of one server do."""
    from scipy import stats

    logs = np.log([stock, ours])
    _, servers, rounds = logs.shape
    means = logs.mean(-1)
    # So few servers can agree by chance, but their means vary at least as much as their rounds imply.
    variance = max(means.var(-1, ddof=1).mean(), logs.var(-1, ddof=1).mean() / rounds if rounds > 1 else 0)
    error = stats.t.ppf((1 + CONFIDENCE) / 2, 2 * servers - 2) * math.sqrt(2 * variance / servers)
    theirs, own = means.mean(-1)
    difference = own - theirs if metric == "output_throughput" else theirs - own
    gain = Estimate(*(math.exp(difference + each) for each in (0, -error, error)))
    reading = "faster" if gain.low > 1 + margin else "slower" if gain.high < 1 / (1 + margin) else "level"
    return Cell(load, metric, math.exp(theirs), math.exp(own), gain, reading)

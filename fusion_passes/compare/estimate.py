"""A measured figure with its uncertainty."""

from typing import NamedTuple

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """``low`` and ``high`` bound its confidence interval."""

    value: float
    low: float
    high: float

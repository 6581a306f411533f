"""How far one server's distributions are from another's. Intervals come from resampling whole passages."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusion_passes.compare.estimate import CONFIDENCE, Estimate
from fusion_passes.compare.scores import TOP, Scores

_RESAMPLES = 1000
_LEAST = 1e-7
"""What is left of a sum of float32 probabilities is rounding error below this."""


@dataclass(frozen=True)
class Distance:
    tokens: int
    kl_mean: Estimate
    kl_p99: Estimate
    agreement: Estimate
    """The share of positions at which both have the same likeliest token."""
    perplexity: Estimate
    perplexity_ratio: Estimate
    """To stock's."""


def _completed(own: dict[int, float], other: dict[int, float]) -> dict[int, float]:
    """One side's probabilities for the tokens that either side lists.

    A token that it does not list gets the other side's share of what is left, but no more than its last likely token.
    """
    known, theirs = ({token: math.exp(each) for token, each in side.items()} for side in (own, other))
    shared = known.keys() & theirs.keys()
    left, left_to_them = (max(1 - sum(side[token] for token in shared), _LEAST) for side in (known, theirs))
    ceiling = sorted(known.values(), reverse=True)[:TOP][-1]
    guesses = {token: min(each * left / left_to_them, ceiling) for token, each in theirs.items() if token not in known}
    room = min(1, max(1 - sum(known.values()), 0) / max(sum(guesses.values()), _LEAST))
    return known | {token: each * room for token, each in guesses.items()}


def kl(reference: dict[int, float], other: dict[int, float]) -> float:
    """The divergence at one position. Tokens that neither side lists count as one, so it errs on the low side."""
    p, q = _completed(reference, other), _completed(other, reference)
    pairs = [*((p[token], q[token]) for token in p), (1 - sum(p.values()), 1 - sum(q.values()))]
    return max(0.0, sum(a * math.log(a / max(b, _LEAST)) for a, b in pairs if a > _LEAST))


def _agree(reference: dict[int, float], other: dict[int, float]) -> bool:
    """16-bit logits often tie, so either side may have several likeliest tokens."""
    best, others_best = max(reference.values()), max(other.values())
    return any(each == best and other.get(token) == others_best for token, each in reference.items())


def _paired(measure: Callable[[dict[int, float], dict[int, float]], float], left: Scores, right: Scores) -> np.ndarray:
    passages = (zip(*pair, strict=True) for pair in zip(left, right, strict=True))
    return np.array([[measure(a.logprobs, b.logprobs) for a, b in passage] for passage in passages], dtype=float)


def _surprise(scores: Scores) -> np.ndarray:
    return np.array([[-at.logprobs[at.token] for at in passage] for passage in scores])


def _estimate(statistic: Callable[[np.ndarray], float], values: np.ndarray) -> Estimate:
    """``values`` has a row for each passage, whose tokens are far from independent."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    low, high = np.quantile([statistic(values[rows]) for rows in draws], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(statistic(values)), float(low), float(high))


def _exp_mean(values: np.ndarray) -> float:
    return math.exp(min(values.mean(), 700))


def perplexity(scores: Scores) -> float:
    return _exp_mean(_surprise(scores))


def distance(reference: Scores, other: Scores, judged: tuple[Scores, Scores] | None = None) -> Distance:
    """Both score the same tokens. Perplexity is of ``judged``, stock's and this side's, or else of the same two."""
    stock, own = map(_surprise, judged or (reference, other))
    divergence = _paired(kl, reference, other)
    return Distance(
        divergence.size,
        _estimate(np.mean, divergence),
        _estimate(lambda values: float(np.quantile(values, 0.99)), divergence),
        _estimate(np.mean, _paired(_agree, reference, other)),
        _estimate(_exp_mean, own),
        _estimate(_exp_mean, own - stock),
    )

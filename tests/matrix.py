"""Large test matrices: a pairwise subset runs by default, and the rest with ``--full``."""

import itertools

import pytest


def matrix(**axes):
    """Parametrizes over the product of ``axes``, marking as ``full`` the cases that a pairwise cover does not need."""
    cases = list(itertools.product(*(range(len(values)) for values in axes.values())))
    pairs = {case: set(itertools.combinations(enumerate(case), min(2, len(case)))) for case in cases}
    uncovered, cover = set().union(*pairs.values()), set()
    while uncovered:
        best = max(cases, key=lambda case: len(pairs[case] & uncovered))
        cover.add(best)
        uncovered -= pairs[best]
    params = []
    for case in cases:
        values = [list(axis)[index] for axis, index in zip(axes.values(), case, strict=True)]
        name = "-".join(getattr(value, "__name__", str(value)).removeprefix("torch.") for value in values)
        params.append(pytest.param(*values, id=name, marks=() if case in cover else pytest.mark.full))
    return pytest.mark.parametrize(list(axes), params)

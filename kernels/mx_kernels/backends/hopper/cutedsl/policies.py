"""How much of a multiprocessor the low-M GEMM takes: what was fastest in a search over models' layers.

A small weight gains most from leaving room for its neighbours, and a large one from a deep pipeline. MXFP4 wants more
blocks, because one warpgroup decodes more slowly than its share of the memory delivers. NVFP4 decodes more slowly
still, and follows MXFP4 where it has no entry.
"""

from typing import NamedTuple


class Policy(NamedTuple):
    blocks_per_sm: float
    kib: int
    """A block's shared memory, which its pipeline fills."""
    prefetch: int
    """Further stages that are fetched into L2 while the preceding kernel runs."""


SMALL, MEDIUM, LARGE, HUGE = 0, 27e6, 100e6, 300e6
"""The elements of a weight from which a policy holds."""
_GEMM = {
    ("mxfp8", 8): {SMALL: Policy(2.5, 72, 4), MEDIUM: Policy(2, 110, 4), LARGE: Policy(64, 72, 4)},
    ("mxfp8", 16): {SMALL: Policy(2.5, 72, 16), MEDIUM: Policy(2.5, 110, 4), LARGE: Policy(2, 220, 2)},
    ("mxfp8", 32): {SMALL: Policy(1.5, 110, 2), MEDIUM: Policy(1, 220, 2), LARGE: Policy(1, 220, 4)},
    ("mxfp8", 64): {SMALL: Policy(1.5, 72, 2), MEDIUM: Policy(1, 220, 2)},
    ("mxfp4", 8): {SMALL: Policy(3, 36, 8), MEDIUM: Policy(4, 36, 2), LARGE: Policy(2, 110, 8)},
    ("mxfp4", 16): {SMALL: Policy(3, 36, 0), MEDIUM: Policy(3, 44, 0), LARGE: Policy(2, 110, 2)},
    ("mxfp4", 32): {SMALL: Policy(2.5, 44, 16), MEDIUM: Policy(2.5, 54, 2), LARGE: Policy(2, 110, 0)},
    ("mxfp4", 64): {SMALL: Policy(1.5, 72, 2), MEDIUM: Policy(2, 110, 0)},
    ("nvfp4", 16): {SMALL: Policy(3, 36, 0), MEDIUM: Policy(3, 44, 0), LARGE: Policy(4, 54, 2)},
    ("nvfp4", 32): {SMALL: Policy(2.5, 44, 16), MEDIUM: Policy(2.5, 54, 2), LARGE: Policy(4, 54, 2)},
}
"""By the weight's format and the tokens in a tile, as are the next two."""
_GATED = {
    ("mxfp8", 8): {SMALL: Policy(2.5, 72, 4), MEDIUM: Policy(1, 220, 4)},
    ("mxfp4", 8): {SMALL: Policy(4, 36, 2), LARGE: Policy(2, 110, 4), HUGE: Policy(4, 54, 2)},
}
_QUANTIZING = {
    ("mxfp8", 8): {SMALL: Policy(2, 110, 4), LARGE: Policy(64, 54, 2)},
    ("mxfp4", 8): {SMALL: Policy(2, 54, 4), MEDIUM: Policy(4, 36, 2), LARGE: Policy(2, 110, 4)},
}
ALONE = Policy(1, 220, 4)
"""A block has a multiprocessor to itself."""
FOR_TUNING = (
    *(ALONE, Policy(2, 54, 4), Policy(2, 110, 4), Policy(3, 72, 4)),
    *(Policy(4, 36, 2), Policy(4, 54, 2), Policy(64, 54, 2)),
)
"""Users' tuning tables hold their tiles, so none may go."""


def searched(weights: str, elements: int, tokens: int, gated: bool, quantizes: bool) -> Policy:
    table = _QUANTIZING if quantizes else _GATED if gated else _GEMM
    by_size = table.get((weights, tokens)) or table["mxfp4", tokens]
    return by_size[max(size for size in by_size if size <= elements)]

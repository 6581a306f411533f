"""The kernels that sort pairs by expert. They give each pair its row, and each expert its number of rows."""

import triton
import triton.language as tl

from mx_kernels.backends.triton.producer_kernels import _start


@triton.jit
def expert_of(
    pair: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
) -> tl.tensor:
    """The local expert, or ``EXPERTS`` where there is none, so that such a pair sorts last."""
    expert = tl.load(ids + pair, pair < pairs, -1)
    if MAPPED > 0:
        expert = tl.load(expert_map + expert, (expert >= 0) & (expert < MAPPED), -1)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS).to(tl.int32)


@triton.jit
def mx_moe_sort(
    rows: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """One program an expert. Pair p is in lane ``p % LANES``. Numbering lane by lane needs one sum across threads."""
    expert, _ = _start(1, SM)
    chunk = tl.arange(0, CHUNK // LANES)[:, None] * LANES + tl.arange(0, LANES)
    earlier, own = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for first in range(0, pairs, CHUNK):
        found = expert_of(first + chunk, pairs, ids, expert_map, EXPERTS, MAPPED)
        earlier += tl.sum((found < expert).to(tl.int32), 0)
        own += tl.sum((found == expert).to(tl.int32), 0)
    tl.store(counts + expert, tl.sum(own))
    row = tl.sum(earlier) + tl.cumsum(own, 0) - own
    for first in range(0, pairs, CHUNK):
        taken = expert_of(first + chunk, pairs, ids, expert_map, EXPERTS, MAPPED) == expert
        tl.store(rows + first + chunk, row - 1 + tl.cumsum(taken.to(tl.int32), 0), taken)
        row += tl.sum(taken.to(tl.int32), 0)


@triton.jit
def mx_moe_count(
    tallies: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Counts each expert's pairs in one chunk."""
    chunk, _ = _start(1, SM)
    found = expert_of(chunk * CHUNK + tl.arange(0, CHUNK), pairs, ids, expert_map, EXPERTS, MAPPED)
    tl.store(tallies + chunk * BINS + tl.arange(0, BINS), tl.histogram(found, BINS))


@triton.jit
def mx_moe_rank(
    tallies: tl.tensor,
    rows: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """With ``mx_moe_count``, a sort that reads each id only twice. An expert's rows are in the order of its pairs."""
    STEP: tl.constexpr = 16384 // BINS
    chunk, _ = _start(1, SM)
    chunks, bins, place = tl.cdiv(pairs, CHUNK), tl.arange(0, BINS), tl.arange(0, CHUNK)
    found = expert_of(chunk * CHUNK + place, pairs, ids, expert_map, EXPERTS, MAPPED)
    own = tl.load(tallies + chunk * BINS + bins)
    sizes, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for first in range(0, chunks, STEP):
        others = first + tl.arange(0, STEP)[:, None]
        some = tl.load(tallies + others * BINS + bins, others < chunks, 0)
        sizes += tl.sum(some, 0)
        earlier += tl.sum(tl.where(others < chunk, some, 0), 0)
    tl.store(counts + bins, sizes, (bins < EXPERTS) & (chunk == 0))
    # From a pair's place in the sorted chunk to its row.
    offsets = tl.cumsum(sizes - own, 0) - (sizes - own) + earlier
    keys = tl.sort(found * CHUNK + place)
    expert = keys // CHUNK
    tl.store(rows + chunk * CHUNK + keys % CHUNK, tl.gather(offsets, expert, 0) + place, expert < EXPERTS)

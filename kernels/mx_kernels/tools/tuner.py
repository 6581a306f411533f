"""Measures both Hopper GEMMs and their tiles on one weight shape."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from mx_kernels import ops
from mx_kernels.backends import Operands, Problem, Tunable
from mx_kernels.backends.cpu import dequantize_weight
from mx_kernels.backends.hopper import cutedsl as cutedsl_sm90
from mx_kernels.backends.hopper import cutlass as cutlass_sm90
from mx_kernels.build import machine
from mx_kernels.ops.weights import prepare_in_layout
from mx_kernels.plan import tuning
from mx_kernels.plan.options import Options
from mx_kernels.plan.tuning import Results, Timing
from mx_kernels.spec import formats, reference
from mx_kernels.spec.formats import FOLDED, ceil_div, round_up
from mx_kernels.tools import samples, timing

DEFAULT_MS = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
MARGIN = 1.03
"""How much faster than the rule's choice another must be to enter a table. Less would record noise."""
_MAX_ERROR = 5e-3
_OVERLAP_M_MAX = 128


class Tuner:
    """Times a GEMM as a model runs it: after its quantizer, with a weight that is not in L2."""

    def __init__(self, shape: tuning.Shape, options: Options, device: torch.device) -> None:
        weights, self.n, self.k = shape
        problem = Problem(machine.device_arch(device), weights, "mxfp8", self.n, self.k, FOLDED)
        self.device = device
        self.gemms: dict[str, Tunable] = {
            "cutedsl": cutedsl_sm90.Gemm(problem, options, device),
            "cutlass": cutlass_sm90.Gemm(problem, options, device),
        }
        self.weight = prepare_in_layout(FOLDED, **samples.quantized(self._random(self.n), weights).arguments)
        self.values = dequantize_weight(self.weight.data, self.weight.scales, weights, FOLDED, self.k, torch.float32)
        self.copies = [self.weight.data.clone() for _ in range(timing.cold_copies(self.weight.data.numel()))]

    def _random(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, self.k, device=self.device, dtype=torch.bfloat16)

    def _call(self, gemm: Tunable, tile: Any, x: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), self.n)
        payload, scales = ops.quantize(x, "mxfp8", "rceil", FOLDED, [self.weight.scales])
        gemm.run(tile, Operands(payload, scales, FOLDED, tiles, self.weight.scales, FOLDED, None, out))
        return out

    def _time(self, gemm: Tunable, tiles: Sequence[Any], x: torch.Tensor) -> list[float]:
        """``tiles`` begins with the rule's. At low M neighbouring kernels overlap, so each alternates with that one."""
        rows = slice(None, None, ceil_div(len(x), 16))
        payload, scales = ops.quantize(x[rows], "mxfp8", "rceil", "row_major")
        exact = reference.dequantize(payload, scales, "row_major", torch.float32) @ self.values.T
        count, alternate = round_up(max(len(self.copies), 12), 2) if len(x) <= 256 else 4, len(x) <= _OVERLAP_M_MAX
        graphs = []
        for tile in tiles:
            error = ((self._call(gemm, tile, x, self.copies[0])[rows] - exact).norm() / exact.norm()).item()
            if not error < _MAX_ERROR:
                raise RuntimeError(f"{tile} is wrong at M={len(x)}, N={self.n}, K={self.k}: relative error {error:.2g}")
            turns = zip([tile, tiles[0] if alternate else tile] * (count // 2), itertools.cycle(self.copies))
            graphs.append(timing.capture([functools.partial(self._call, gemm, each, x, copy) for each, copy in turns]))
        times = [time / count for time in timing.replay_times(graphs, repeats=5)]
        return [2 * time - times[0] for time in times] if alternate else times

    def measure(self, m: int) -> dict[str, Timing]:
        x, results = self._random(m), {}
        for name, gemm in self.gemms.items():
            tiles = list(dict.fromkeys([gemm.default(m), *gemm.candidates(m)]))
            results[name] = fastest(tiles, self._time(gemm, tiles, x))
        return results


def fastest(tiles: Sequence[Any], times: Sequence[float]) -> Timing:
    """``tiles`` begins with the rule's, which wins unless another beats it by the margin."""
    best = min(times)
    return Timing(best, tiles[times.index(best)]) if best * MARGIN < times[0] else Timing(times[0], None)


def _loss(results: Results, low: str, cut: int) -> float:
    """The sum over M of the time that a cut-off gives, relative to the best."""
    return sum(
        times[low if m <= cut else "cutlass"].microseconds / min(each.microseconds for each in times.values())
        for m, times in results.items()
    )


def _cut_off(new: Results, known: Results, low: str, present: int, others: Sequence[int]) -> int:
    """The cut-off moves only if the new results call for it, and then as little as all known results allow."""
    cuts = sorted({0, *known, *others}, key=lambda cut: abs(cut - present))
    for results in (new, known):
        best = min(cuts, key=functools.partial(_loss, results, low))
        if _loss(results, low, present) - _loss(results, low, best) <= (MARGIN - 1) / 2:
            return present
    return best


def summarize(
    results: Results, low: str = "cutedsl", default: int = tuning.DEFAULT_LOW_M_MAX, earlier: tuning.Entry | None = None
) -> tuning.Entry:
    """The cut-off between ``low`` and CUTLASS that loses least, with the tiles that beat the rule's.

    What an ``earlier`` entry says of other values of M is kept.
    """
    new = {
        m: {
            name: Timing(each.microseconds, each.tile and dataclasses.asdict(each.tile)) for name, each in times.items()
        }
        for m, times in results.items()
    }
    before = earlier or tuning.Entry(default)
    known = before.results | new
    # An entry vouches for the low backend up to its cut-off, even if it does not hold the times behind that.
    vouched = [m for m in DEFAULT_MS if m < earlier.low_m_max] if earlier else []
    cut = _cut_off(new, known, low, before.low_m_max, vouched)
    tiles = {(name, m): tile for name, by_m in before.tiles.items() for m, tile in by_m.items() if m not in new}
    for m, times in known.items():
        name = low if m <= cut else "cutlass"
        if times[name].tile and (m in new or (m <= cut) != (m <= before.low_m_max)):
            tiles[name, m] = times[name].tile
    entry = tuning.Entry(cut, results=known)
    for name, m in sorted(tiles):
        entry.tiles.setdefault(name, {})[m] = tiles[name, m]
    return entry


def record(path: Path, table: tuning.Table, shape: tuning.Shape, results: tuning.Results) -> tuning.Entry:
    """Merges results into what the file holds by now, since other runs may be extending it too."""
    low, default = ("triton", 0) if shape[0] in formats.EXPERT_FORMATS else ("cutedsl", tuning.DEFAULT_LOW_M_MAX)
    with filelock.FileLock(f"{(path := path.resolve())}.lock"):
        present = tuning.to_extend(path, table.arch, table.gpu)
        # The new entry will hide the shipped one from dispatch, so it starts from that.
        earlier = present.entries.get(shape) or tuning.shipped_entry(shape, table.arch, table.gpu)
        entry = present.entries[shape] = summarize(results, low, default, earlier)
        tuning.write(path, present)
    return entry

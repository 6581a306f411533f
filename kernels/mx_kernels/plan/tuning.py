"""Tuning tables: for each measured weight shape, where the low-M bucket ends and which tiles beat the rule's."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mx_kernels.backends import Problem, Tunable
from mx_kernels.build import jit, machine
from mx_kernels.plan.options import Options
from mx_kernels.spec import formats

logger = logging.getLogger("mx_kernels")

VERSION = 1
DEFAULT_LOW_M_MAX = 32
_SHIPPED = str(Path(__file__).with_name("tables") / "sm_90.json")

Shape = tuple[str, int, int]
"""A weight's format, N and K."""


@dataclass(frozen=True)
class Timing:
    """A backend's best tile at one M. ``tile`` is None where that is the rule's."""

    microseconds: float
    tile: Any


Results = dict[int, dict[str, Timing]]
"""By ``bucket`` and then by backend."""


@dataclass(frozen=True)
class Entry:
    low_m_max: int
    tiles: dict[str, dict[int, dict[str, int]]] = field(default_factory=dict)
    """A tile's fields, by backend and then by ``bucket``."""
    results: Results = field(default_factory=dict, repr=False)
    """What was measured, with each tile as its fields. Only a later tuning run reads it, and never dispatch."""


@dataclass(frozen=True)
class Table:
    arch: str
    gpu: str
    entries: dict[Shape, Entry]

    def entry(self, shape: Shape) -> Entry | None:
        """An FP8 weight that was not measured follows MXFP8's of its size, whose tiles it shares.

        Block scales slow the widest tile of the low-M kernel, so that one is not taken on trust.
        """
        if shape in self.entries or shape[0] not in formats.FP8_FORMATS:
            return self.entries.get(shape)
        alike = self.entries.get((formats.MXFP8.name, *shape[1:]))
        if alike and shape[0] == formats.FP8_BLOCK.name:
            return dataclasses.replace(alike, low_m_max=min(alike.low_m_max, DEFAULT_LOW_M_MAX))
        return alike


_followed: dict[str, tuple[bytes, Table]] = {}
"""The tables that this process has used, as they were when last read."""
on_change: list[Callable[[], None]] = []
"""Called when one of those has been rewritten, to drop what was decided from it."""


def bucket(m: int) -> int:
    """The largest M that shares a table's tile with ``m``: no dense tile's token count tells them apart."""
    return formats.round_up(m, 64) if m > 32 else max(8, 1 << (m - 1).bit_length())


def _whole(value: object, name: str, least: int) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} is {value!r}, not a whole number of {least} or more")
    return value


def _duration(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"time is {value!r}, not a positive number")
    return value


def _parse(document: dict[str, Any]) -> Table:
    if document["version"] != VERSION:
        raise ValueError(f"it has version {document['version']!r}, and this release reads version {VERSION}")
    entries = {}
    for row in document["shapes"]:
        grouped = row["weights"] in formats.EXPERT_FORMATS
        weights = row["weights"] if grouped else formats.gemm_format(row["weights"]).name
        shape = (weights, _whole(row["n"], "n", 1), _whole(row["k"], "k", 1))
        if shape in entries:
            raise ValueError(f"it lists {shape} twice")
        entry = entries[shape] = Entry(_whole(row["low_m_max"], "low_m_max", 0))
        backends = ("triton" if grouped else "cutedsl", "cutlass")
        for tile in map(dict, row.get("tiles", ())):
            formats.check_choice("backend", backend := tile.pop("backend"), backends)
            entry.tiles.setdefault(backend, {})[bucket(_whole(tile.pop("m"), "m", 1))] = tile
        for times in row.get("measured", ()):
            entry.results[bucket(_whole(times["m"], "m", 1))] = {
                name: Timing(_duration(times[name]["time"]), dict(times[name].get("tile", {})) or None)
                for name in backends
            }
    return Table(str(document["arch"]), str(document["gpu"]), entries)


def _unusable(path: object, cause: object) -> ValueError:
    return ValueError(f"the tuning table {path} is unusable: {cause}. Write a new one with `mx-fusion tune`")


@contextlib.contextmanager
def _reading(path: str | Path) -> Iterator[bytes]:
    try:
        yield Path(path).read_bytes()
    except KeyError as missing:
        raise _unusable(path, f"it lacks the field {missing}") from None
    except (OSError, TypeError, ValueError) as cause:
        raise _unusable(path, cause) from None


def read(path: str | Path) -> Table:
    with _reading(path) as data:
        return _parse(json.loads(data))


def follow(path: str) -> Table:
    """The table as it is now. If it has been rewritten since it was last used, later calls are planned anew."""
    known = _followed.get(path)
    with _reading(path) as data:
        table = known[1] if known and known[0] == data else _parse(json.loads(data))
    _followed[path] = data, table
    if known and known[1] != table:
        for forget in on_change:
            forget()
    return table


def to_extend(path: Path, arch: str, gpu: str) -> Table:
    """The table at ``path``, or an empty one, to which measurements of ``gpu`` may be added."""
    table = read(path) if path.exists() else Table(arch, gpu, {})
    if table.gpu != gpu:
        raise ValueError(f"{path} holds measurements of {table.gpu}, not {gpu}; name another file")
    return table


def shipped_entry(shape: Shape, arch: str, gpu: str) -> Entry | None:
    """What dispatch takes from the shipped table on a GPU, for as long as the user's table lacks the shape."""
    table = follow(_SHIPPED)
    if table.arch != arch or (entry := table.entry(shape)) is None:
        return None
    return entry if table.gpu == gpu else Entry(entry.low_m_max)


def _row(shape: Shape, entry: Entry) -> dict[str, Any]:
    row: dict[str, Any] = dict(zip(("weights", "n", "k"), shape, strict=True), low_m_max=entry.low_m_max)
    row["tiles"] = [{"backend": name, "m": m, **tile} for name, by_m in entry.tiles.items() for m, tile in by_m.items()]
    for m, times in sorted(entry.results.items()):
        measured = {name: {"time": each.microseconds, "tile": each.tile or {}} for name, each in times.items()}
        row.setdefault("measured", []).append({"m": m, **measured})
    return row


def write(path: str | Path, table: Table) -> None:
    """Replaces the file in one step, so that a reader sees the old table or the new one."""
    shapes = [_row(shape, entry) for shape, entry in sorted(table.entries.items())]
    head = json.dumps({"version": VERSION, "arch": table.arch, "gpu": table.gpu})[:-1]
    rows = ",\n  ".join(map(json.dumps, shapes))
    draft = Path(f"{path}.{os.getpid()}.tmp")
    draft.write_text(f'{head}, "shapes": [\n  {rows}\n]}}\n')
    if Path(path).exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def _measured(problem: Problem, options: Options) -> tuple[Table, Entry] | None:
    """A shape's entry in the user's table, or else in the shipped one."""
    for path in filter(None, (options.tuning_table, _SHIPPED)):
        table = follow(path)
        if table.arch == problem.arch:
            if entry := table.entry((problem.weights, problem.n, problem.k)):
                return table, entry
        elif path != _SHIPPED:
            raise _unusable(path, f"it was measured on {table.arch}, not {problem.arch}")
    return None


def low_m_max(problem: Problem, options: Options) -> int:
    """For experts it counts tokens per expert, and is where Triton's bucket ends. Only a table gives it one."""
    grouped = problem.weights in formats.EXPERT_FORMATS
    if options.low_m_max is not None and not grouped:
        return options.low_m_max
    measured = _measured(problem, options)
    return measured[1].low_m_max if measured else 0 if grouped else DEFAULT_LOW_M_MAX


def fingerprint(options: Options) -> str:
    """What a compile cache keys on beside the options: the tables in force, and with no nvcc the libraries built."""
    own = [path for path in (options.tuning_table, _SHIPPED) if path]
    tables = [follow(path) for path in own]
    # A layer may name a table of its own, and a graph holds only its path.
    for path in sorted(_followed.keys() - own):
        with contextlib.suppress(ValueError):  # It is an error only for a graph that names it, when that is lowered.
            tables.append(follow(path))
    libraries = jit.cache_dir(options.cache_dir).glob("*.so") if machine.nvcc_obstacle() else ()
    return hashlib.sha256(
        repr((DEFAULT_LOW_M_MAX, tables, sorted(each.name for each in libraries))).encode()
    ).hexdigest()


def _measured_tiles(gemm: Tunable, options: Options, backend: str) -> dict[int, Any]:
    gpu, path = torch.cuda.get_device_name(gemm.device), options.tuning_table
    if path and (other := follow(path).gpu) != gpu:
        raise _unusable(path, f"it was measured on {other}, not {gpu}")
    measured = _measured(gemm.problem, options)
    stored = measured[1].tiles.get(backend, {}) if measured and measured[0].gpu == gpu else {}
    # Only a candidate is safe to launch. Cards of one name can differ in the clusters that fit, so others are no error.
    tiles = {m: tile for m in stored for tile in gemm.candidates(m) if dataclasses.asdict(tile) == stored[m]}
    for m in stored.keys() - tiles.keys():
        logger.warning("the tuned %s tile %s for M=%d does not fit this GPU; using the rule's", backend, stored[m], m)
    return tiles


def tile_chooser(gemm: Tunable, options: Options, backend: str) -> Callable[[int], Any]:
    """Gives the measured tile for each M, or else the rule's. Batch invariance needs one tile for all."""
    measured = _measured_tiles(gemm, options, backend)

    @functools.cache
    def tile(m: int) -> Any:
        return gemm.invariant() if options.batch_invariant else measured.get(bucket(m)) or gemm.default(m)

    return tile

"""Tables and a plot from the results of ``benchmarks.mlp``: python -m benchmarks.mlp_report RESULTS.json"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Cell = dict[str, Any]
RANGES = {"M <= 32": range(1, 33), "M = 33 to 1023": range(33, 1024), "M >= 1024": range(1024, 1 << 31)}


def speedup(cell: Cell) -> float | None:
    """Against the cell's best peer."""
    times = cell["microseconds"]
    peers = [time for name, time in times.items() if not name.startswith("ours")]
    return min(peers) / times["ours"] if peers and "ours" in times else None


def _grouped(cells: Iterable[Cell], *keys: str) -> dict[tuple[str, ...], list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[tuple(cell[key] for key in keys)].append(cell)
    return {key: sorted(group, key=lambda cell: cell["m"]) for key, group in groups.items()}


def markdown(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _time(cell: Cell, name: str) -> str:
    time = cell["microseconds"].get(name)
    return "skipped" if time is None else f"{time:.1f}" if time < 100 else f"{time:.0f}"


def _mean(cells: Iterable[Cell]) -> str:
    ratios = list(filter(None, map(speedup, cells)))
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else "-"


def text(results: dict[str, Any]) -> str:
    sections = [f"{results['gpu']}, torch {results['torch']}. Times are microseconds."]
    for key, cells in _grouped(results["cells"], "model", "weights", "part").items():
        names = dict.fromkeys(name for cell in cells for name in (*cell["microseconds"], *cell["skipped"]))
        rows = [[name, *(_time(cell, name) for cell in cells)] for name in names]
        rows.append(["best peer / ours", *(_mean([cell]) for cell in cells)])
        sections.append(markdown([", ".join(key) + "; M =", *(cell["m"] for cell in cells)], rows))
        sections += dict.fromkeys(f"{name} skipped: {why}" for cell in cells for name, why in cell["skipped"].items())
    means = [
        [", ".join(key), *(_mean(cell for cell in cells if cell["m"] in each) for each in RANGES.values())]
        for key, cells in _grouped(results["cells"], "weights", "part").items()
    ]
    return "\n\n".join([*sections, markdown(["best peer / ours, geometric mean", *RANGES], means)])


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = _grouped(results["cells"], "weights", "part")
    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    for axes, (key, cells) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for (model,), line in _grouped(cells, "model").items():
            axes.plot([cell["m"] for cell in line], [speedup(cell) for cell in line], marker="o", label=model)
        axes.axhline(1, color="grey", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(
            title=f"{', '.join(key)} on {results['gpu']}", xlabel="M, tokens", ylabel="speed-up over the best peer"
        )
        axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    loaded = json.loads(source.read_text())
    print(text(loaded))
    plot(loaded, source.with_suffix(".svg"))

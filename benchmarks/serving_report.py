"""A table and a plot from ``benchmarks.serving``: python -m benchmarks.serving_report RESULTS.json ..."""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.serving.engines import BEFORE, SIDES, SWEEP_PROMPT, SWEEP_REPLY
from benchmarks.serving.models import LLAMA_FORMATS

HOST_BOUND = 1.05
"""A step that takes this many times the GPU's own time is waiting for the host."""

APART = {"fp8": "To FP8", "stock-graphs": "To stock with graphs", BEFORE: "To before"}
"""The sides that each get a ratio of their own."""

Results = list[dict[str, Any]]


def _cells(results: Results) -> dict[tuple[str, str], dict[str, list[float]]]:
    """Each side's figures, by model and measure. Plain FP8 joins each format of its model."""
    cells: dict[tuple[str, str], dict[str, list[float]]] = {}
    for result in results:
        for name, figure in result.items():
            if isinstance(figure, float):
                cells.setdefault((result["model"], name), {}).setdefault(result["side"], []).append(figure)
    for model, name in [key for key in cells if key[0].startswith("bf16")]:
        if formats := [key for each in LLAMA_FORMATS if (key := (model.replace("bf16", each), name)) in cells]:
            plain = cells.pop((model, name))
            for key in formats:
                cells[key] |= plain
    return cells


def _gain(ours: list[float] | None, rivals: list[list[float]], power: int) -> str:
    """Of the medians, on the best rival. With several turns, also the least and the most of a round."""
    if not ours or not rivals:
        return ""
    best = max(rivals, key=lambda each: median(each) ** power)
    rounds = [(own / theirs) ** power for own, theirs in zip(ours, best, strict=False)]
    spread = f" ({min(rounds):.2f} to {max(rounds):.2f})" * (len(rounds) > 1)
    return f"{(median(ours) / median(best)) ** power:.2f}x{spread}"


def table(results: Results) -> str:
    """A ratio is above 1 where ours is better than the best of vLLM's kernels on the same checkpoint."""
    cells, sides = _cells(results), [side for side in SIDES if any(result["side"] == side for result in results)]
    same = [side for side in sides if side not in APART and not side.startswith("ours")]
    ratios = {"Ratio": ("ours", same), **{title: ("ours", [side]) for side, title in APART.items()}}
    ratios["Ratio, quantize"] = "ours-quantize", same
    ratios = {
        title: (ours, rivals) for title, (ours, rivals) in ratios.items() if rivals and {ours, *rivals} <= {*sides}
    }
    header = ["Model", "Measure", *(side.capitalize() for side in sides), *ratios]
    rows = [header, ["---"] * len(header)]
    for (model, name), found in cells.items():
        power, row = 1 if "tok/s" in name else -1, [model, name]
        own = cells.get((model, name.replace("decode", "GPU")), {})
        digits = 0 if power > 0 else 3 if min(map(median, found.values())) < 1 else 2
        for side in sides:
            waits = side in found and side in own and median(found[side]) > HOST_BOUND * median(own[side])
            row.append(f"{median(found[side]):,.{digits}f}{' (host)' * waits}" if side in found else "")
        for ours, rivals in ratios.values():
            row.append(_gain(found.get(ours), [found[side] for side in rivals if side in found], power))
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def text(results: Results) -> str:
    """The table, and what each side ran or why it did not."""
    notes = [
        f"{result['model']}, {result['side']}{verb}{result[key]}"
        for key, verb in {"kernels": " ran ", "error": " FAILED: "}.items()
        for result in results
        if key in result
    ]
    return "\n".join([table(results), "", *dict.fromkeys(notes)])


def curves(results: Results) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """By model and side: ms for each token of a reply, and output tok/s, as more requests come at once."""
    found: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for result in (each for each in results if "sweep seconds" in each):
        model, side = result["model"], result["side"]
        if (format := model.partition(",")[0]) in (*LLAMA_FORMATS, "bf16"):
            model, side = model.replace(format, "Llama-3.1-8B"), "FP8" if side == "fp8" else f"{format.upper()}, {side}"
        points = result["sweep seconds"].items()
        found.setdefault(model, {})[side] = [(1e3 * t / SWEEP_REPLY, int(n) * SWEEP_REPLY / t) for n, t in points]
    return found


def plot(results: Results, path: Path) -> None:
    if not (panels := curves(results)):
        return
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    for axes, (model, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for side, points in lines.items():
            axes.plot(*zip(*points, strict=True), "o-" if "ours" in side else "o--", markersize=3, label=side)
        title = f"{model}: {SWEEP_PROMPT} tokens in, {SWEEP_REPLY} out"
        axes.set(title=title, xlabel="a request's ms per output token, with its prompt", ylabel="output tok/s")
        axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


if __name__ == "__main__":
    loaded = [result for name in sys.argv[1:] for result in json.loads(Path(name).read_text())]
    print(text(loaded))
    plot(loaded, Path(sys.argv[1]).with_suffix(".svg"))

"""A table and a plot from ``benchmarks.serving``: python -m benchmarks.serving_report RESULTS.json ..."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.serving.engines import SIDES, SWEEP_PROMPT, SWEEP_REPLY
from benchmarks.serving.models import LLAMA_FORMATS

HOST_BOUND = 1.05
"""A step that takes this many times the GPU's own time is waiting for the host."""

Results = list[dict[str, Any]]


def _means(results: Results) -> dict[tuple[str, str], dict[str, float]]:
    """Over each side's runs, by model and measure. Plain FP8 joins each format of its model."""
    cells: dict[tuple[str, str], dict[str, list[float]]] = {}
    for result in results:
        for name, figure in result.items():
            if isinstance(figure, float):
                cells.setdefault((result["model"], name), {}).setdefault(result["side"], []).append(figure)
    for name in [name for model, name in cells if model == "bf16"]:
        if formats := [cells[each, name] for each in LLAMA_FORMATS if (each, name) in cells]:
            plain = cells.pop(("bf16", name))
            for found in formats:
                found |= plain
    return {key: {side: statistics.mean(each) for side, each in found.items()} for key, found in cells.items()}


def table(results: Results) -> str:
    """A ratio is above 1 where ours is better than the best of vLLM's kernels on the same checkpoint."""
    cells, sides = _means(results), [side for side in SIDES if any(result["side"] == side for result in results)]
    same = [side for side in sides if side != "fp8" and not side.startswith("ours")]
    ratios = {"Ratio": ("ours", same), "To FP8": ("ours", ["fp8"]), "Ratio, quantize": ("ours-quantize", same)}
    ratios = {
        title: (ours, rivals) for title, (ours, rivals) in ratios.items() if rivals and {ours, *rivals} <= {*sides}
    }
    header = ["Model", "Measure", *(side.capitalize() for side in sides), *ratios]
    rows = [header, ["---"] * len(header)]
    for (model, name), means in cells.items():
        power, row = 1 if "tok/s" in name else -1, [model, name]
        own = cells.get((model, name.replace("decode", "GPU")), {})
        for side, mean in ((side, means.get(side)) for side in sides):
            shown = "" if mean is None else f"{mean:,.{0 if power > 0 else 2}f}"
            row.append(shown + " (host)" * bool(mean and mean > HOST_BOUND * own.get(side, mean)))
        for ours, rivals in ratios.values():
            gains = [(means[ours] / means[side]) ** power for side in rivals if {side, ours} <= means.keys()]
            row.append(f"{min(gains):.2f}x" if gains else "")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def curves(results: Results) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """By model and side: ms for each token of a reply, and output tok/s, as more requests come at once."""
    found: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for result in (each for each in results if "sweep seconds" in each):
        model, side = result["model"], result["side"]
        if model in (*LLAMA_FORMATS, "bf16"):
            model, side = "Llama-3.1-8B", "FP8" if side == "fp8" else f"{model.upper()}, {side}"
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
    print(table(loaded))
    plot(loaded, Path(sys.argv[1]).with_suffix(".svg"))

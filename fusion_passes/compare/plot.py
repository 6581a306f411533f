"""A picture of a comparison's speed."""

from collections.abc import Sequence
from pathlib import Path

from fusion_passes.compare.runs import Run
from fusion_passes.compare.speed import METRICS, Cell

_COLOURS = {"stock": "tab:gray", "ours": "tab:blue"}


def write(path: Path, title: str, cells: Sequence[Cell], runs: Sequence[Run]) -> None:
    """A panel for each metric against the load, with a line for each side and a dot for each round."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(METRICS), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (metric, label) in zip(figure.subplots(1, len(METRICS)), METRICS.items(), strict=True):
        own = [each for each in cells if each.metric == metric]
        loads = [each.load for each in own]
        for side, colour in _COLOURS.items():
            axes.plot(loads, [getattr(each, side) for each in own], "_-", color=colour, label=side)
            dots = [(x, y[metric]) for run in runs if run.side == side for x in loads for y in run.rounds[x]]
            axes.plot(*zip(*dots, strict=True), ".", color=colour, alpha=0.5)
        axes.set(xscale="log", xlabel="requests at once", ylabel=label, ylim=(0, None))
        axes.set_xticks(loads, map(str, loads))
        axes.minorticks_off()
        axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)

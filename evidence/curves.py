"""Learning curves, from the columns of `metrics.jsonl` that the result files keep."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .experiment import CONTROL, RL, START
from .verdict import Arms

_WINDOW = 5
_COLOURS = {RL: "#0072b2", CONTROL: "#777777"}
_RIVAL = "#d55e00"


def smoothed(values: Sequence[float | None]) -> list[float]:
    """The mean of the last few steps that have a value."""
    windows = (values[max(0, end - _WINDOW) : end] for end in range(1, len(values) + 1))
    return [fmean([value for value in window if value is not None] or [float("nan")]) for window in windows]


def draw_curves(path: Path, arms: Arms, columns: Sequence[str]) -> None:
    figure = Figure(figsize=(4.2 * len(columns), 2.8), layout="constrained")
    for place, column in enumerate(columns, 1):
        axes = figure.add_subplot(1, len(columns), place)
        for (arm, seed), result in arms.items():
            if arm != START:
                values, colour = smoothed(result.curve[column]), _COLOURS.get(arm, _RIVAL)
                style = "--" if seed else "-"
                axes.plot(range(1, len(values) + 1), values, style, color=colour, label=f"{arm}, seed {seed}")
        axes.set(xlabel="RL step", ylabel=f"{column}, mean of {_WINDOW} steps")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    # With a fixed salt and no date, the same results give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "covey", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})

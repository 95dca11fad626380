"""Draws the charts. Each one draws on the axes that it is given, so the page and the picture share the code."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from bert_recipes.reporting.runs import Run, series

Chart = Callable[[Axes], None]
KEY = "Lines are training and dots are validation. A dashed line is a new phase, and a dotted one a restart."
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
# Each part of a step's time has a label and a colour.
_PARTS = {
    "compute": ("compute", "#7f9fbf"),
    "optimizer": ("optimizer", "#3d5a80"),
    "data": ("data wait", "#e69f00"),
    "wait": ("other ranks, overhead", "#d55e00"),
    "checkpoint": ("checkpoint", "#009e73"),
}
_AXES = {"steps": "steps", "tokens_seen": "real tokens", "hours": "hours"}
_MOST_POINTS = 300
_STYLE = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none"}
_STYLE |= {"text.parse_math": False, "axes.titlelocation": "left", "axes.titleweight": "bold"}


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _thinned(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the means of at most `_MOST_POINTS` equal stretches. A value that is not finite leaves a gap."""
    parts = np.array_split(values, min(len(values), _MOST_POINTS) or 1)
    return np.array([part.mean() for part in parts if len(part)])


def _finish(axes: Axes, title: str, x: str, runs: Sequence[tuple[int, Run]]) -> None:
    """Marks the phases and restarts, and labels the axes."""
    for index, run in runs:
        for lines, style in ((run.phases, "--"), (run.restarts, ":")):
            for line in lines:
                axes.axvline(line[x], color=colour(index), linestyle=style, linewidth=1, alpha=0.7)
    axes.set(title=title, xlabel=_AXES[x])
    axes.set_xlim(left=0)
    axes.grid(alpha=0.2)
    if x != "hours":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        cast(MaxNLocator, axes.xaxis.get_major_locator()).set_params(integer=True, nbins=6)


def _curves(runs: Sequence[Run], title: str, x: str, trained: str | None, evaluated: str | None, axes: Axes) -> None:
    """Plots the key `trained` of the training steps and the key `evaluated` of the evaluations, against the key `x`."""
    for index, run in enumerate(runs):
        if trained:
            points = (_thinned(series(run.steps, key)) for key in (x, trained))
            axes.plot(*points, color=colour(index), linewidth=1, alpha=0.5 if evaluated else 1)
        if evaluated:
            points = (series(run.evaluations, key) for key in (x, evaluated))
            axes.plot(*points, "o" if trained else "o-", color=colour(index), markersize=4, linewidth=1)
    if not evaluated:
        axes.set_ylim(bottom=0)
    _finish(axes, title, x, list(enumerate(runs)))


def _step_time_breakdown(index: int, run: Run, axes: Axes) -> None:
    lines = [line for line in run.steps if "compute_seconds" in line]
    layers = [_thinned(np.nan_to_num(series(lines, f"{part}_seconds"))) for part in _PARTS]
    labels, colours = zip(*_PARTS.values(), strict=True)
    axes.stackplot(_thinned(series(lines, "steps")), *layers, labels=labels, colors=colours, linewidth=0)
    axes.set_ylim(top=axes.get_ylim()[1] * 1.35)
    axes.legend(loc="upper left", ncols=3, frameon=False, fontsize=7, columnspacing=1, handlelength=1)
    _finish(axes, f"Seconds a step, run {index + 1}", "steps", [(index, run)])


def charts(runs: Sequence[Run]) -> list[Chart]:
    drawn: list[Chart] = [partial(_curves, runs, "Loss", x, "loss", "eval_loss") for x in _AXES]
    logged = {key for run in runs for line in run.evaluations[-1:] for key in line}
    for name in ("accuracy", "f1", "spearman"):
        if f"eval_{name}" in logged:
            drawn += [partial(_curves, runs, f"Validation {name}", x, None, f"eval_{name}") for x in _AXES]
    for title, key in (
        ("Learning rate", "lr"),
        ("Real tokens a second", "tokens_per_second"),
        ("Gradient norm", "grad_norm"),
    ):
        drawn.append(partial(_curves, runs, title, "steps", key, None))
    timed = [(index, run) for index, run in enumerate(runs) if run.steps and "compute_seconds" in run.steps[-1]]
    return drawn + [partial(_step_time_breakdown, index, run) for index, run in timed]


def _saved(figure: Figure, **options: Any) -> bytes:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name's script may be missing from the picture's font.
        figure.savefig(file, **options)
        return file.getvalue()


def as_svg(chart: Chart) -> str:
    """Returns the chart as an `<svg>` element. It holds no text from the user, so it needs no escaping."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.4, 2.9), layout="constrained")
        chart(figure.subplots())
        text = _saved(figure, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))).decode()
    return text[text.index("<svg") :]


def as_png(runs: Sequence[Run]) -> bytes:
    drawn = charts(runs)
    rows = -(-len(drawn) // 3)
    with matplotlib.rc_context(_STYLE):
        figure = Figure((13, 2.8 * rows + 0.8), layout="constrained")
        for place, chart in enumerate(drawn, 1):
            chart(figure.add_subplot(rows, 3, place))
        handles = [Line2D([], [], color=colour(index)) for index in range(len(runs))]
        names = [f"{number}: {run.name}".encode(errors="replace").decode() for number, run in enumerate(runs, 1)]
        figure.legend(handles, names, loc="outside upper left", ncols=3, frameon=False, title=KEY, alignment="left")
        return _saved(figure, format="png", dpi=100)

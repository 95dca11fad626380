"""Draws the charts. Each one draws on the axes that it is given, so the page and the picture share the code."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from numpy.typing import NDArray

from bert_recipes.reporting.checksums import with_checksum
from bert_recipes.reporting.runs import PROBE, STREAM_LOSS, Run, probe_keys, series, stream_keys

Chart = Callable[[Axes], None]
KEY = (
    "Lines are training and dots are validation. "
    "A dashed line is a new phase, a dotted one a restart, and one of dashes and dots a change of data."
)
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#999933",
    "#882255",
    "#332288",
)
_FURTHER_COLOUR = "#b0b0b0"
# Each part of a step's time has a label and a colour.
_PARTS = {
    "compute": ("compute", "#7f9fbf"),
    "optimizer": ("optimizer", "#3d5a80"),
    "data": ("data wait", "#e69f00"),
    "wait": ("waiting, overhead", "#d55e00"),
    "checkpoint": ("checkpoint", "#009e73"),
}
_AXES = {"steps": "steps", "tokens_seen": "real tokens", "hours": "hours"}
_MOST_POINTS = 300
_MOST_DOTS = 40
_LONGEST_TITLE = 44
_DIVERGED = 3  # A loss of this many times the first counts as diverged.
_STYLE = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none"}
_STYLE |= {"text.parse_math": False, "axes.titlelocation": "left", "axes.titleweight": "bold", "lines.linewidth": 1}


def colour(index: int) -> str:
    return _COLOURS[index] if index < len(_COLOURS) else _FURTHER_COLOUR


def _printable(text: str) -> str:
    """Replaces what neither a font nor XML can hold, such as a control character in a name."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _thinned(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the means of at most `_MOST_POINTS` equal stretches. A value that is not finite leaves a gap."""
    parts = np.array_split(values, min(len(values), _MOST_POINTS) or 1)
    return np.array([part.mean() for part in parts if len(part)])


def _mark_causal_stages(axes: Axes, x: str, runs: Sequence[Run]) -> None:
    """Shades the steps that predict the next token. Their loss, scores and speed do not compare with the later ones."""
    bands = [(begin[x], end[x], run.colour) for run in runs for begin, end in run.causal_stages]
    for left, right, index in bands:
        overlapping = sum(other == left for other, _, _ in bands)  # Together they are as dark as a single band.
        axes.axvspan(left, right, color=colour(index), alpha=0.12 / overlapping, linewidth=0, zorder=0)
    if bands:
        left, _, _ = max(bands, key=lambda band: band[1] - band[0])
        axes.annotate(
            "causal stage",
            (left, 0),
            rotation=90,
            va="bottom",
            fontsize=7,
            color="#444444",
            xycoords=axes.get_xaxis_transform(),
            xytext=(2, 4),
            textcoords="offset points",
        )


def _finish(axes: Axes, title: str, x: str, runs: Sequence[Run]) -> None:
    """Marks the causal stages, the phases, the restarts and the changes of data, and labels the axes."""
    _mark_causal_stages(axes, x, runs)
    for run in runs:
        for lines, style in ((run.phases, "--"), (run.restarts, ":"), (run.data_changes, "-.")):
            for line in lines:
                axes.axvline(line[x], color=colour(run.colour), linestyle=style, linewidth=1, alpha=0.7)
    if len(title) > _LONGEST_TITLE:
        title = f"{title[: _LONGEST_TITLE // 2]}…{title[-_LONGEST_TITLE // 2 :]}"
    axes.set(title=_printable(title), xlabel=_AXES[x])
    axes.set_xlim(left=0)
    axes.grid(alpha=0.2)
    cast(MaxNLocator, axes.xaxis.get_major_locator()).set_params(integer=x != "hours", nbins=5 if x == "hours" else 6)
    if x != "hours":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_steps(axes: Axes, runs: Sequence[Run], x: str, key: str, alpha: float = 1) -> None:
    for run in reversed(runs):  # The first run lies on top.
        points = (_thinned(series(run.steps, name)) for name in (x, key))
        axes.plot(*points, color=colour(run.colour), linewidth=1, alpha=alpha)


def _leave_out_divergence(axes: Axes, runs: Sequence[Run]) -> None:
    """Fits the axis to the losses before any run diverged, since that run would flatten all the others."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    first = max(filter(math.isfinite, series([line for run in runs for line in run.steps[:1]], "loss")), default=0)
    sound = np.concatenate([curve[np.cumsum(curve > _DIVERGED * first) == 0] for curve in curves])
    sound = sound[np.isfinite(sound)]
    if len(sound) and axes.dataLim.ymax > sound.max() > 0:
        margin = 0.05 * (np.ptp(sound) or sound.max())
        axes.set_ylim(sound.min() - margin, sound.max() + margin)


def _loss(runs: Sequence[Run], x: str, axes: Axes) -> None:
    _draw_steps(axes, runs, x, "loss", alpha=0.5 if len(runs) < 5 else 0.25)
    for run in reversed(runs):
        points = (series(run.evaluations, key) for key in (x, "eval_loss"))
        axes.plot(*points, "o", color=colour(run.colour), markersize=4)
    _leave_out_divergence(axes, runs)
    _finish(axes, "Loss", x, runs)


def _scores(runs: Sequence[Run], title: str, x: str, key: str, axes: Axes) -> None:
    """Plots a key of the evaluations or of the probes, with a band where it has an interval."""
    drawn = []
    for run in reversed(runs):
        if lines := [line for line in (run.probes if key.startswith(PROBE) else run.evaluations) if key in line]:
            along, shade = series(lines, x), colour(run.colour)
            axes.plot(along, series(lines, key), "o-", color=shade, markersize=4 if len(lines) <= _MOST_DOTS else 1.5)
            if any(f"{key}/low" in line for line in lines):
                low, high = (series(lines, f"{key}/{end}") for end in ("low", "high"))
                axes.fill_between(along, low, high, color=shade, alpha=0.15, linewidth=0 if len(lines) > 1 else 4)
            drawn.append(run)
    _finish(axes, title, x, drawn)


def _of_steps(runs: Sequence[Run], title: str, key: str, axes: Axes) -> None:
    _draw_steps(axes, runs, "steps", key)
    values = np.concatenate([series(run.steps, key) for run in runs])
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and values.max() > 100 * np.median(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        axes.set_ylim(bottom=0)
    _finish(axes, title, "steps", runs)


def _step_time_breakdown(run: Run, axes: Axes) -> None:
    lines = [line for line in run.steps if "compute_seconds" in line]
    layers = [_thinned(np.nan_to_num(series(lines, f"{part}_seconds"))) for part in _PARTS]
    labels, colours = zip(*_PARTS.values(), strict=True)
    axes.stackplot(_thinned(series(lines, "steps")), *layers, labels=labels, colors=colours, linewidth=0)
    axes.set_ylim(top=axes.get_ylim()[1] * 1.35)
    axes.legend(loc="upper left", ncols=3, edgecolor="none", framealpha=1, fontsize=7, columnspacing=1, handlelength=1)
    _finish(axes, f"Seconds a step, run {run.colour + 1}", "steps", [run])


def _metric_charts(runs: Sequence[Run], along: Sequence[str]) -> list[Chart]:
    """A run appears only in the charts of its own metric. The loss has its charts already."""
    drawn: list[Chart] = []
    for metric in dict.fromkeys(run.metric for run in runs if run.evaluations and run.metric != "loss"):
        scored = [run for run in runs if run.metric == metric]
        drawn += [partial(_scores, scored, f"Validation {metric}", x, f"eval_{metric}") for x in along]
    return drawn


def _probe_charts(runs: Sequence[Run]) -> list[Chart]:
    """A score on a part of the data, whose key has further slashes, gets one chart."""
    return [
        partial(_scores, runs, f"Probe: {key.removeprefix(PROBE)}", x, key)
        for key in probe_keys(runs)
        for x in (_AXES if key.count("/") == 1 else ["tokens_seen"])
    ]


def brief_charts(runs: Sequence[Run]) -> list[Chart]:
    """Returns the few charts that one task of a suite gets."""
    return [partial(_loss, runs, "steps"), *_metric_charts(runs, ("steps", "hours")), *_probe_charts(runs)]


def charts(runs: Sequence[Run], with_step_times: bool = True) -> dict[str, list[Chart]]:
    """Returns the charts under their headings."""
    streams = {key: f"Validation loss: {key.removeprefix(STREAM_LOSS)}" for key in stream_keys(runs)}
    of_steps = {"lr": "Learning rate", "tokens_per_second": "Real tokens a second", "grad_norm": "Gradient norm"}
    timed = [run for run in runs if with_step_times and run.steps and "compute_seconds" in run.steps[-1]]
    groups: dict[str, list[Chart]] = {
        "Loss and validation": [*(partial(_loss, runs, x) for x in _AXES), *_metric_charts(runs, [*_AXES])],
        "Probes": _probe_charts(runs),
        "Streams": [partial(_scores, runs, title, "tokens_seen", key) for key, title in streams.items()],
        "Training and speed": [
            *(partial(_of_steps, runs, title, key) for key, title in of_steps.items()),
            *(partial(_step_time_breakdown, run) for run in timed),
        ],
    }
    return {heading: drawn for heading, drawn in groups.items() if drawn}


def _saved(figure: Figure, **options: Any) -> bytes:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name's script may be missing from the picture's font.
        figure.savefig(file, **options)
        return file.getvalue()


def as_svg(chart: Chart) -> str:
    """Returns the chart as an `<svg>` element. Matplotlib escapes the names of probes and streams in it."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.4, 2.9), layout="constrained")
        chart(figure.subplots())
        text = _saved(figure, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))).decode()
    return text[text.index("<svg") :]


def as_png(runs: Sequence[Run]) -> bytes:
    rows = [drawn[first : first + 3] for drawn in charts(runs).values() for first in range(0, len(drawn), 3)]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((13, 2.8 * len(rows) + 0.8), layout="constrained")
        for index, row in enumerate(rows):
            for place, chart in enumerate(row, 3 * index + 1):
                chart(figure.add_subplot(len(rows), 3, place))
        handles = [Line2D([], [], color=colour(run.colour)) for run in runs]
        names = [_printable(f"{run.colour + 1}: {run.title}") for run in runs]
        figure.legend(handles, names, loc="outside upper left", ncols=3, frameon=False, title=KEY, alignment="left")
        return with_checksum(_saved(figure, format="png", dpi=100))


def trade_offs_png(routes: Sequence[Mapping[str, Any]], metric: str, winner: str | None, limit: float | None) -> bytes:
    """Draws the score of each of `auto`'s routes against its time and its size. `limit` is in milliseconds."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((10, 3.8), layout="constrained")
        by_time, by_size = figure.subplots(1, 2, sharey=True)
        for axes, key, title in ((by_time, "milliseconds", "ms for one text"), (by_size, "megabytes", "MB to serve")):
            for number, route in enumerate(routes):
                marker, size = ("*", 220) if route["name"] == winner else ("o", 45)
                axes.scatter(route[key], route["score"], size, colour(number), marker, label=_printable(route["name"]))
            axes.set(xscale="log", xlabel=title)
            axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
            axes.margins(0.08)
            axes.grid(alpha=0.3)
        if limit:
            by_time.axvline(limit, color="grey", linestyle="--")
        by_time.set_ylabel(f"{metric} on the validation rows")
        figure.legend(*by_time.get_legend_handles_labels(), loc="outside lower left", ncols=2, frameon=False)
        return with_checksum(_saved(figure, format="png", dpi=120))

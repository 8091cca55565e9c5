"""Draw metrics as inline SVG charts with matplotlib.

A chart's legend is returned beside it, for the page to write as HTML. So no user's text enters the
SVG, where matplotlib would read `$` as mathematics and could not wrap a long name.
"""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    FuncFormatter,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from finetune.config.schema import ParityLimits

Records = Sequence[Mapping[str, Any]]

COLOURS = ("#0072b2", "#d55e00", "#009e73")  # a colour-blind-safe palette
_ALL_COLOURS = (*COLOURS, "#cc79a7", "#e69f00", "#56b4e9", "#8c6bd8", "#8a8a5c")
_DASHES: Sequence[tuple[float, ...]] = ((), (4, 2), (6, 2, 1, 2), (9, 3))
LIMIT_COLOUR, LIMIT_DASHES = "#888888", (1, 2)
MAX_MARKERS = 40
MAX_LINEAR_RATIO = 50  # Values that span a wider ratio get a logarithmic axis.
MAX_LOSS_GROWTH = 2  # Among several runs, a loss is shown up to this many times its start.
# The margins are fixed, because matplotlib's layout engines draw every chart twice.
MARGINS = {"left": 0.16, "right": 0.97, "bottom": 0.16, "top": 0.96}
STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


class Chart(NamedTuple):
    title: str
    keys: Mapping[str, str]  # maps each metric to its label in the legend
    limits: Sequence[float] = ()  # drawn as dotted horizontal lines
    from_zero: bool = False
    percent: bool = False
    may_be_log: bool = False
    ceiling: float | None = None  # the top of the axis


class Pen(NamedTuple):
    colour: str
    dashes: tuple[float, ...]


class Drawing(NamedTuple):
    title: str
    svg: str
    legend: list[tuple[str, Pen]]


def pen_of(run: int, key: int = 0) -> Pen:
    """Return the line style of a run's `key`-th metric. Colours repeat with other dashes."""
    lap, place = divmod(run, len(_ALL_COLOURS))
    return Pen(_ALL_COLOURS[place], _DASHES[(lap + key) % len(_DASHES)])


def draw_charts(
    runs: Mapping[str, Records], limits: ParityLimits | None, score_is_share: bool = True
) -> list[Drawing]:
    """Draw each chart that has data. The keys of `runs` label the curves."""
    logged = {key for records in runs.values() for record in records for key in record}
    charts = _list_charts(limits, score_is_share)
    if len(runs) > 1:
        charts = [part for chart in charts for part in _for_several_runs(chart, runs)]
    with matplotlib.rc_context(STYLE):
        return [
            Drawing(chart.title, _draw(chart, runs), _legend(chart, runs))
            for chart in charts
            if logged & chart.keys.keys()
        ]


def _list_charts(limits: ParityLimits | None, score_is_share: bool) -> list[Chart]:
    deltas = (-limits.max_loss_delta, limits.max_loss_delta) if limits else ()
    cosines = (limits.min_grad_cosine,) if limits else ()
    return [
        Chart("Task score", {"eval/score": ""}, percent=score_is_share),
        Chart("Answers that never stopped", {"eval/unfinished": ""}, percent=True),
        Chart("Training loss", {"train/loss": ""}, may_be_log=True),
        Chart("Held-out loss", {"eval/loss": ""}, may_be_log=True),
        Chart("Held-out cross-entropy", {"eval/cross_entropy": ""}, may_be_log=True),
        Chart("Reward margin", _both_splits("reward_margin")),
        Chart("Reward accuracy", _both_splits("reward_accuracy"), percent=True),
        Chart("An answer's log-probability, training", _both_sides("train")),
        Chart("An answer's log-probability, held out", _both_sides("eval")),
        Chart("The routers' load-balancing loss", {"train/aux_loss": ""}),
        Chart("Learning rate", {"train/lr": ""}, from_zero=True),
        Chart("Gradient norm, before clipping", {"train/grad_norm": ""}, may_be_log=True),
        Chart("Parity: loss minus the reference's", {"parity/loss_delta": ""}, deltas),
        Chart(
            "Parity: a token's log-probability minus the reference's",
            {"parity/log_prob_delta": ""},
            deltas,
        ),
        Chart("Parity: gradient cosine", {"parity/grad_cosine": ""}, cosines),
        Chart("Tokens a second", {"perf/tokens_per_s": ""}, from_zero=True),
        Chart(
            "Peak GPU memory, GiB",
            {"memory/allocated_gib": "allocated", "memory/reserved_gib": "reserved"},
            from_zero=True,
        ),
    ]


def _both_splits(name: str) -> dict[str, str]:
    return {f"train/{name}": "training", f"eval/{name}": "held out"}


def _both_sides(split: str) -> dict[str, str]:
    return {f"{split}/{side}_log_prob": side for side in ("chosen", "rejected")}


def _for_several_runs(chart: Chart, runs: Mapping[str, Records]) -> Iterator[Chart]:
    """Give each metric a chart of its own, scaled so that one run cannot flatten the others."""
    for key, name in chart.keys.items():
        part = chart._replace(title=f"{chart.title}: {name}".removesuffix(": "), keys={key: ""})
        curves = [curve for records in runs.values() if (curve := _finite(records, key))]
        if curves and key in ("train/loss", "eval/loss", "eval/cross_entropy"):
            # The ceiling leaves at least one run whole, even where losses start at 0.
            top = MAX_LOSS_GROWTH * max(*(curve[0] for curve in curves), min(map(max, curves)))
            if 0 < top < max(map(max, curves)):
                part = part._replace(title=f"{part.title}, cut off at {top:.3g}", ceiling=top)
        elif curves and key == "train/lr":
            peaks = list(map(max, curves))
            if max(peaks) > MAX_LINEAR_RATIO * min(peaks) > 0:
                part = part._replace(from_zero=False, may_be_log=True)
        yield part


def _finite(records: Records, key: str) -> list[float]:
    values = (record.get(key) for record in records)
    return [value for value in values if value is not None and math.isfinite(value)]


def _legend(chart: Chart, runs: Mapping[str, Records]) -> list[tuple[str, Pen]]:
    entries = [
        (f"{run} {name}".strip(), pen_of(order, index))
        for order, (run, records) in enumerate(runs.items())
        for index, (key, name) in enumerate(chart.keys.items())
        if (run or name) and any(key in record for record in records)
    ]
    return entries + [("limit", Pen(LIMIT_COLOUR, LIMIT_DASHES))] * bool(chart.limits)


def plot(axes: Axes, chart: Chart, runs: Mapping[str, Records]) -> None:
    for order, (run, records) in enumerate(runs.items()):
        for index, (key, name) in enumerate(chart.keys.items()):
            steps = [record["step"] for record in records if key in record]
            values = [math.nan if r[key] is None else r[key] for r in records if key in r]
            if chart.ceiling:  # A line to a point that is very far away is slow to draw.
                values = [min(value, 100 * chart.ceiling) for value in values]
            colour, dashes = pen_of(order, index)
            axes.plot(
                steps,
                values,
                linestyle=(0, dashes) if dashes else "-",
                color=colour,
                # Curves that agree hide each other, so the first is wider and lies beneath.
                linewidth=2.4 if order == 0 and 1 < len(runs) <= len(COLOURS) else 1.2,
                marker="o" if len(steps) <= MAX_MARKERS else "",
                markersize=3,
                label=f"{run} {name}".strip(),
            )
    for index, limit in enumerate(chart.limits):
        label = "" if index else "limit"
        axes.axhline(limit, color=LIMIT_COLOUR, linestyle=(0, LIMIT_DASHES), label=label)
    shown = [v for records in runs.values() for key in chart.keys for v in _finite(records, key)]
    _scale_values(axes, chart, shown)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _scale_values(axes: Axes, chart: Chart, values: Sequence[float]) -> None:
    general = FuncFormatter(lambda value, _: f"{value:.3g}")
    positive = [value for value in values if value > 0] or [1.0]
    if chart.ceiling:
        axes.set_ylim(min(values) - 0.05 * (chart.ceiling - min(values)), chart.ceiling)
    elif chart.may_be_log and max(positive) > MAX_LINEAR_RATIO * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(general)
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif chart.percent:
        top = min(max(1.15 * max(values, default=0), 0.1), 1)
        axes.set_ylim(-0.03 * top, 1.03 * top)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif chart.from_zero:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        is_thousands = 1000 < axes.get_ylim()[1] < 1e9
        axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_thousands else general)


def _draw(chart: Chart, runs: Mapping[str, Records]) -> str:
    figure = Figure(figsize=(5.0, 2.9))
    figure.subplots_adjust(**MARGINS)
    plot(figure.subplots(), chart, runs)
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata, transparent=True)
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    # The axes and the grid take their colours from the page, which may be light or dark.
    return svg.replace("#000000", "currentColor").replace(STYLE["grid.color"], "var(--rule)")

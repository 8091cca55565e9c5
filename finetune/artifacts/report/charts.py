"""Draw metrics as inline SVG charts with matplotlib."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from finetune.config.schema import ParityLimits

Records = Sequence[Mapping[str, Any]]

COLOURS = ("#0072b2", "#d55e00", "#009e73")  # a colour-blind-safe palette
MAX_MARKERS = 40
# The margins are fixed, because matplotlib's layout engines draw every chart twice.
MARGINS = {"left": 0.15, "right": 0.98, "bottom": 0.15, "top": 0.95}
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


def draw_charts(runs: Mapping[str, Records], limits: ParityLimits) -> list[tuple[str, str]]:
    """Return the title and SVG of each chart that has data. The keys of `runs` label the curves."""
    delta = limits.max_loss_delta
    charts = (
        Chart("Training loss", {"train/loss": ""}),
        Chart("Held-out loss", {"eval/loss": ""}),
        Chart("Held-out cross-entropy", {"eval/cross_entropy": ""}),
        Chart("Reward margin", _both_splits("reward_margin")),
        Chart("Reward accuracy", _both_splits("reward_accuracy"), from_zero=True),
        Chart("An answer's log-probability, training", _both_sides("train")),
        Chart("An answer's log-probability, held out", _both_sides("eval")),
        Chart("The routers' load-balancing loss", {"train/aux_loss": ""}),
        Chart("Parity: loss minus the reference's", {"parity/loss_delta": ""}, (-delta, delta)),
        Chart(
            "Parity: a token's log-probability minus the reference's",
            {"parity/log_prob_delta": ""},
            (-delta, delta),
        ),
        Chart("Parity: gradient cosine", {"parity/grad_cosine": ""}, (limits.min_grad_cosine,)),
        Chart("Tokens a second", {"perf/tokens_per_s": ""}, from_zero=True),
        Chart(
            "Peak GPU memory, GiB",
            {"memory/allocated_gib": "allocated", "memory/reserved_gib": "reserved"},
            from_zero=True,
        ),
    )
    logged = {key for records in runs.values() for record in records for key in record}
    with matplotlib.rc_context(STYLE):
        return [(chart.title, _draw(chart, runs)) for chart in charts if logged & chart.keys.keys()]


def _both_splits(name: str) -> dict[str, str]:
    return {f"train/{name}": "training", f"eval/{name}": "held out"}


def _both_sides(split: str) -> dict[str, str]:
    return {f"{split}/{side}_log_prob": side for side in ("chosen", "rejected")}


def plot(axes: Axes, chart: Chart, runs: Mapping[str, Records]) -> None:
    for order, ((run, records), colour) in enumerate(zip(runs.items(), COLOURS, strict=False)):
        for (key, name), style in zip(chart.keys.items(), ("-", "--"), strict=False):
            steps = [record["step"] for record in records if key in record]
            values = [math.nan if r[key] is None else r[key] for r in records if key in r]
            axes.plot(
                steps,
                values,
                style,
                color=colour,
                # Curves that agree hide each other, so the first is wider and lies beneath.
                linewidth=2.4 if order == 0 and len(runs) > 1 else 1.2,
                marker="o" if len(steps) <= MAX_MARKERS else "",
                markersize=3,
                label=f"{run} {name}".strip(),
            )
    for index, limit in enumerate(chart.limits):
        axes.axhline(limit, color="#666", linestyle=":", label="" if index else "limit")
    if chart.from_zero:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        if axes.get_ylim()[1] > 1000:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _draw(chart: Chart, runs: Mapping[str, Records]) -> str:
    figure = Figure(figsize=(5.4, 3.2))
    figure.subplots_adjust(**MARGINS)
    axes = figure.subplots()
    plot(axes, chart, runs)
    if num_labels := len(axes.get_legend_handles_labels()[0]):
        columns = 3 if len(chart.keys) > 1 else 4
        figure.legend(loc="upper center", ncols=columns)
        figure.subplots_adjust(top=MARGINS["top"] - 0.075 * math.ceil(num_labels / columns))
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]

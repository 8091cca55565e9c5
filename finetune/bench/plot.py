"""Draw a benchmark's report as one SVG picture."""

import io
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from finetune.artifacts.report.charts import COLOURS, STYLE
from finetune.bench.tables import COLUMNS, describe_attention, describe_work, title_of

BARS = ("tokens_per_s", "allocated_gib", "first_step_s")


def plot(report: dict[str, Any]) -> str:
    results = {name: r for name, r in report["results"].items() if "failure" not in r}
    keys = [key for key in BARS if all(key in result for result in results.values())]
    attention = report.get("attention")
    # A dollar sign in the user's paths and names must not start a formula.
    with matplotlib.rc_context(STYLE | {"text.parse_math": False}):
        figure = Figure(figsize=(11, 6.8 if attention else 3), layout="constrained")
        parts = figure.subfigures(1 + bool(attention), squeeze=False)[:, 0]
        parts[0].suptitle(describe_work(report))
        for axes, key in zip(parts[0].subplots(1, len(keys), sharey=True), keys, strict=True):
            _bars(axes, key, results)
        if attention:
            parts[1].suptitle(describe_attention(attention))
            panels = parts[1].subplots(1, 2, sharey=True)
            for axes, kind in zip(panels, ("full", "packed"), strict=True):
                _lines(axes, kind, attention["times"])
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Creator": None, "Date": None})
    return text.getvalue()


def _bars(axes: Axes, key: str, results: dict[str, Any]) -> None:
    title, style = COLUMNS[key]
    names, values = [title_of(name) for name in results], [r[key] for r in results.values()]
    colours = [COLOURS[0], *["#999"] * (len(names) - 1)]
    bars = axes.barh(names, values, color=colours)
    axes.bar_label(bars, [format(value, style) for value in values], padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.5, -0.5))
    axes.spines.bottom.set_visible(False)
    axes.grid(False)


def _lines(axes: Axes, kind: str, times: list[dict[str, Any]]) -> None:
    measured = [entry for entry in times if not entry["failure"]]
    backends = dict.fromkeys(entry["backend"] for entry in measured)
    lengths = sorted({entry["length"] for entry in times})
    for backend, marker in zip(backends, cycle("osD^vx")):
        timed = [e for e in measured if e["rows"] == kind and e["backend"] == backend]
        points = ([entry[key] for entry in timed] for key in ("length", "milliseconds"))
        axes.plot(*points, marker=marker, markersize=4, label=backend)
    axes.set(title=f"{kind} rows", xlabel="tokens a row", xscale="log", yscale="log")
    axes.minorticks_off()
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")

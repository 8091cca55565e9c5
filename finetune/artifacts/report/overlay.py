"""Show several runs together: a table for the terminal, and a page that overlays their curves."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from finetune.artifacts.ownership import is_foreign
from finetune.artifacts.report.charts import draw_charts, pen_of
from finetune.artifacts.report.ranking import judge, rank
from finetune.artifacts.report.results import Result, differing_settings, format_setting
from finetune.artifacts.report.task import Json, describe_interval, format_number
from finetune.artifacts.report.templates import write_html
from finetune.artifacts.report.verdict import list_warnings
from finetune.config.schema import METRICS
from finetune.evaluate.statistics import format_score
from finetune.utils.errors import InputError
from finetune.utils.text import printable, table

KIND = "overlay.html"  # the name of this page's signature in `ownership`
MAX_NAMED_CURVES = 6  # With more runs, a legend has only their numbers.
_STATUS_LABELS = {"started": "running or killed", "parity_failed": "parity failed"}


def require_overlay_or_nothing(path: Path, option: str, fix: str) -> None:
    if is_foreign(path, KIND):
        raise InputError(f"{option}: {path} exists, and is not a page of several runs. {fix}")


def compare_runs(results: Sequence[Result], settings: Sequence[Json]) -> Json:
    """Return the JSON report on `results`, each of which is listed with its `settings`."""
    ranking = rank(results)
    runs = {
        run.name: {"name": run.name, "settings": own, "output": str(run.folder)} | run.figures()
        for run, own in zip(results, settings, strict=True)
    }
    verdict = judge(ranking, results)
    return {
        "runs": list(runs.values()),
        "best": runs[ranking.best.name] if ranking.best else None,
        "ranked_by": ranking.metric,
        "comparable": not ranking.caveats,
        "lead": ranking.lead,
        "verdict": " ".join(
            [f"{'Best: ' * bool(ranking.best)}{verdict.headline}.", *verdict.statements]
        ),
        "warnings": [
            _name_runs(text, names, results) for text, names in _warnings(results).items()
        ],
    }


def _warnings(results: Sequence[Result]) -> dict[str, list[str]]:
    """Map each error and warning to the names of the runs that had it."""
    names = defaultdict(list)
    for run in results:
        for text in filter(
            None, [run.error, run.summary.get("warning"), *list_warnings(run.summary)]
        ):
            names[text].append(run.name)
    return names


def _name_runs(text: str, names: Sequence[str], results: Sequence[Result]) -> str:
    return f"{'every run' if len(names) == len(results) > 1 else '; '.join(names)}: {text}"


def describe_run(run: Json) -> dict[str, str]:
    """Return the table's cells for one of the report's `runs`, by column. Some may be empty."""
    task, parity = run.get("task"), run.get("parity")
    status: str = run["status"]
    cells = {"status": _STATUS_LABELS.get(status, status), "score": ""}
    if task:
        cells["score"] = format_score(task["after"]["score"], task["metric"])
    elif (score := run.get("eval_score", {}).get("last")) is not None:  # It has no summary yet.
        cells["score"] = format_score(score, run.get("metric", ""))
    cells["95% interval"] = describe_interval(task["after"], task["metric"]) if task else ""
    cells["never stopped"] = f"{task['after']['unfinished']:,}" if task else ""
    loss = run.get("eval_loss", {}).get("last")
    spec = ".3g" if (loss or 0) > 1e4 else ".4f"
    cells["held-out loss"] = format_number(loss, spec) if "eval_loss" in run else ""
    if (step := run.get("eval_step", run["steps"])) != run["steps"] or not step:
        for label in filter(cells.get, ("score", "held-out loss")):
            cells[label] += f" at step {step:,}"
    cells["steps"] = f"{run['steps']:,}" if run["steps"] else ""
    cells["tokens/s"] = f"{run['tokens_per_s']:,.0f}" if "tokens_per_s" in run else ""
    cells["reserved GiB"] = f"{run['memory']['reserved_gib']:.2f}" if "memory" in run else ""
    cells["parity"] = ("FAILED" if parity["failed"] else "passed") if parity else ""
    return cells


def _figures_table(runs: Sequence[Json], skipped: Sequence[str] = ()) -> list[list[str]]:
    """Return a header and a row for each run, without the columns that no run fills."""
    rows = list(map(describe_run, runs))
    columns = [c for c in rows[0] if c not in skipped and any(row[c] for row in rows)]
    return [columns, *([row[column] or "-" for column in columns] for row in rows)]


def render_runs(report: Json, locations: Sequence[tuple[str, str]]) -> str:
    """Format the result of `compare_runs` for the terminal."""
    runs, best = report["runs"], report["best"]
    names = ["  run", *(f"{'*' if run == best else ' '} {run['name']}" for run in runs)]
    figures = _figures_table(runs, ("95% interval", "reserved GiB"))
    lines = [report["verdict"], *(f"warning: {warning}" for warning in report["warnings"])]
    return "\n".join(
        [
            *(printable(line).replace("\n", "\\n") for line in lines),
            table([[name, *row] for name, row in zip(names, figures, strict=True)]),
            table([*([("best run", best["output"])] if best else []), *locations]),
        ]
    )


def write_overlay(path: Path, title: str, results: Sequence[Result]) -> None:
    """Write the page. The caller has checked that `path` may be replaced."""
    settings, ranking = differing_settings(results), rank(results)
    report = compare_runs(results, settings)
    header, *figures = _figures_table(report["runs"])
    numbered = len(results) > MAX_NAMED_CURVES
    rows: list[dict[str, Any]] = [
        {
            "name": f"{index + 1}. {run.name}" if numbered else run.name,
            "pen": pen_of(index),
            "link": _link(run.folder / "report.html", path) if run.summary else None,
            "is_best": run is ranking.best,
            "figures": figures[index],
            "settings": list(map(format_setting, settings[index].values())),
        }
        for index, run in enumerate(results)
    ]
    curves = {str(i) if numbered else run.name: run.records for i, run in enumerate(results, 1)}
    limits = {run.config.limits for run in results}
    are_shares = all(run.config.eval.metric in (*METRICS, None) for run in results)
    write_html(
        path,
        "overlay.html",
        title=title,
        verdict=judge(ranking, results),
        header=header,
        keys=list(settings[0]),
        rows=rows,
        warnings=report["warnings"],
        charts=draw_charts(curves, limits.pop() if len(limits) == 1 else None, are_shares),
    )


def _link(target: Path, page: Path) -> str | None:
    if not target.is_file():
        return None
    return "./" + quote(os.fsencode(os.path.relpath(target.resolve(), page.parent.resolve())))

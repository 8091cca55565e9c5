"""Write the report.html of a run, or of `finetune compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finetune.artifacts.history import History
from finetune.artifacts.ownership import is_foreign
from finetune.artifacts.report.answers import group_answers, list_samples
from finetune.artifacts.report.charts import Records, draw_charts
from finetune.artifacts.report.regression import find_regression
from finetune.artifacts.report.summary import describe, describe_path
from finetune.artifacts.report.task import describe_interval
from finetune.artifacts.report.templates import write_html
from finetune.artifacts.report.verdict import Verdict, conclude, list_warnings
from finetune.config import Config
from finetune.config.schema import METRICS
from finetune.evaluate.statistics import format_score
from finetune.utils.errors import RunError

EXAMPLES_SHOWN = 3  # in a group of answers, before the rest are unfolded


class Card(NamedTuple):
    label: str
    value: str
    notes: list[str]


def _write_page(path: Path, config: Config, runs: Mapping[str, Records], **values: Any) -> None:
    """Render page.html. Each row of `figures` starts with a label, which is empty in a header."""
    if is_foreign(path):
        raise RunError(f"cannot write {path}: a file of yours has that name.")
    settings = config.model_dump(mode="json")
    write_html(
        path,
        "page.html",
        config=config,
        charts=draw_charts(runs, config.limits, config.eval.metric in METRICS),
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        examples_shown=EXAMPLES_SHOWN,
        **{"cards": (), "groups": (), "samples": ()} | values,
    )


def write_run_report(
    path: Path, config: Config, summary: dict[str, Any], history: History, problem: str
) -> None:
    """Write a run's report. `problem` says why the run ended early, and is empty if it did not."""
    verdict = conclude(summary)
    if problem and summary["status"] != "stopped":
        problem = f"The run stopped: {problem}"
    _, finding, advice = find_regression(history) or (False, "", "")
    statements = [problem, finding, *verdict.statements, advice, _parity_sentence(summary)]
    _write_page(
        path,
        config,
        {"": history.records},
        title=f"Run {path.parent.name}",
        question="Did it work?",
        verdict=verdict._replace(statements=list(filter(None, statements))),
        cards=_score_cards(summary["task"]) if "task" in summary else (),
        warnings=list_warnings(summary),
        groups=group_answers(history.task) if history.task else (),
        samples=list_samples(history.samples),
        figures=describe(summary),
        choices=summary["choices"],
    )


def _parity_sentence(summary: dict[str, Any]) -> str:
    if not (parity := summary.get("parity")):
        return "Parity was not checked."
    if parity["failed"]:
        return (
            "The run left the reference in {failed} of {checks} parity checks. "
            "Run finetune parity to find the culprit."
        ).format(**parity)
    return "The run matched the reference in every parity check."


def _score_cards(task: dict[str, Any]) -> Sequence[Card]:
    metric, cards = task["metric"], []
    for key, label in (("before", "Score before"), ("after", f"Score at step {task['step']:,}")):
        if side := task[key]:
            notes = [f"95% interval {describe_interval(side, metric)}"]
            notes.append(f"{side['unfinished']:,} of {side['examples']:,} never stopped")
            notes += [f"the metric failed on {side['failed']:,}"] * bool(side["failed"])
            cards.append(Card(label, format_score(side["score"], metric), notes))
    if verdict := task["verdict"]:
        change = "+" * (verdict["difference"] > 0) + format_score(verdict["difference"], metric)
        notes = [
            f"95% interval {describe_interval(verdict, metric).replace('%', '')}",
            f"metric: {metric}",
        ]
        cards.append(Card("Change", change.replace("%", " points"), notes))
    return cards


def comparison_table(report: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("", "held-out loss in fp32", "parity", "tokens/s", "reserved GiB", "micro-batch", "path")
    ]
    for name, run in report["runs"].items():
        parity, memory = run.get("parity"), run.get("memory")
        passed = parity and parity["checks"] - parity["failed"]
        cells = (
            f"{run['held_out_loss']:.4f}",
            f"passed {passed} of {parity['checks']}" if parity else "-",
            f"{run['tokens_per_s']:,.0f}",
            f"{memory['reserved_gib']:.2f}" if memory else "-",
            str(run["choices"]["micro_batch_size"]),
            describe_path(run["choices"]),
        )
        rows.append((name, *cells))
    return rows


def write_comparison_report(
    path: Path, config: Config, report: dict[str, Any], curves: Mapping[str, Records]
) -> None:
    """Write the report of `finetune compare`. Its first run must be the fast path."""
    fast = next(iter(report["runs"].values()))
    is_good = report["passed"] and not fast.get("got_worse")
    headline = "Yes" if is_good else "Yes, but the model got worse" if report["passed"] else "No"
    _write_page(
        path,
        config,
        curves,
        title=f"Comparison {path.parent.name}",
        question="Did the fast path keep fp32's quality?",
        verdict=Verdict("good" if is_good else "bad", headline, [report["verdict"]]),
        warnings=list_warnings(fast),
        figures=comparison_table(report),
        choices=fast["choices"],
    )

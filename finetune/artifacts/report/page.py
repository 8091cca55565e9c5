"""Write report.html. Every value is escaped except the charts, which hold no text from a user."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from finetune.artifacts.history import History, Sample
from finetune.artifacts.ownership import is_foreign
from finetune.artifacts.report.charts import Records, draw_charts
from finetune.artifacts.report.summary import describe, describe_path
from finetune.config import Config
from finetune.utils.durable import replace_text
from finetune.utils.errors import RunError
from finetune.utils.text import printable, redact

Tone = Literal["good", "bad", "neutral"]  # the colour of the verdict


def _write_page(
    path: Path,
    config: Config,
    *,
    title: str,
    verdict: str,
    tone: Tone,
    figures: Sequence[Sequence[str]],
    runs: Mapping[str, Records],
    choices: Mapping[str, Any],
    samples: Sequence[Sample] = (),
) -> None:
    """Render page.html. Each row of `figures` starts with a label, which is empty in a header."""
    environment = Environment(
        loader=PackageLoader("finetune.artifacts.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    settings = config.model_dump(mode="json")
    page = environment.get_template("page.html").render(
        title=title,
        config=config,
        verdict=verdict,
        tone=tone,
        figures=figures,
        charts=draw_charts(runs, config.limits),
        choices=choices,
        samples=samples,
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
    )
    if is_foreign(path):
        raise RunError(f"cannot write {path}: a file of yours has that name.")
    replace_text(path, printable(redact(page)))


def write_run_report(
    path: Path, config: Config, summary: dict[str, Any], history: History, problem: str
) -> None:
    """Write a run's report. `problem` says why the run ended early, and is empty if it did not."""
    tone: Tone = "bad"
    parity = summary.get("parity")
    if summary["status"] == "stopped" and not (parity and parity["failed"]):
        tone, verdict = "neutral", problem
    elif problem:
        verdict = f"The run stopped: {problem}"
    elif not parity:
        tone, verdict = "neutral", "The run finished. Parity was not checked."
    elif parity["failed"]:
        verdict = (
            "The run left the reference in {failed} of {checks} parity checks. "
            "Run finetune parity to find the culprit."
        ).format(**parity)
    else:
        tone, verdict = "good", "The run matched the reference in every parity check."
    if notes := sum(len(source["notes"]) for source in summary.get("data", ())):
        verdict += f" The data has {notes} warning{'s' * (notes > 1)}, listed below."
        tone = "bad" if tone == "bad" else "neutral"
    if warning := summary.get("warning"):
        verdict = f"{warning} {verdict}"
        tone = "bad" if summary["got_worse"] or tone == "bad" else "neutral"
    _write_page(
        path,
        config,
        title=f"Run {path.parent.name}",
        verdict=verdict,
        tone=tone,
        figures=describe(summary),
        runs={"": history.records},
        samples=history.samples,
        choices=summary["choices"],
    )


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
    _write_page(
        path,
        config,
        title=f"Comparison {path.parent.name}",
        verdict=report["verdict"],
        tone="good" if report["passed"] and not fast.get("got_worse") else "bad",
        figures=comparison_table(report),
        runs=curves,
        choices=fast["choices"],
    )

"""The report of one run."""

from pathlib import Path
from typing import Any, Literal

from finetune.artifacts.history import History
from finetune.artifacts.report.page import write_page
from finetune.artifacts.report.summary import describe
from finetune.config import Config


def write_run_report(
    path: Path, config: Config, summary: dict[str, Any], history: History, problem: str
) -> None:
    """`problem` is why the run ended early, if it did."""
    tone: Literal["good", "bad", "neutral"] = "bad"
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
    write_page(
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

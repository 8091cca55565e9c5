"""Answer "did it work?" from a run's summary, which may be that of an earlier version."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from finetune.artifacts.report.regression import scored_nothing
from finetune.artifacts.report.task import Json
from finetune.config.schema import METRICS
from finetune.evaluate.statistics import format_score

Tone = Literal["good", "bad", "neutral"]

NOT_SCORED = (
    "The task was not scored, and a lower loss does not show that answers are right. Set "
    f"eval.metric ({', '.join(METRICS)} or FILE.py:function), or run "
    "`finetune eval RUN --metric M --base`."
)
_STEP = re.compile(r"step \d")
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)*")


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    statements: list[str]  # what the summary's `warning` does not say


def conclude(summary: Json) -> Verdict:
    task = summary.get("task")
    outcome = task and task["verdict"] and task["verdict"]["outcome"]
    statements = _describe_outcome(task) if task else [NOT_SCORED]
    if not task and summary.get("samples", {}).get("unfinished"):
        never_stopped = (
            "{unfinished} of the {prompts} answers to eval.prompts never stopped, within "
            "eval.max_new_tokens."
        )
        statements.insert(0, never_stopped.format(**summary["samples"]))
    if summary["status"] in ("failed", "parity_failed"):
        return Verdict("bad", "No: the run failed", statements)
    if summary.get("got_worse"):
        return Verdict("bad", "No: the model got worse", statements)
    tone: Tone = "bad" if summary.get("parity", {}).get("failed") else "neutral"
    if summary["status"] != "finished":
        return Verdict(tone, "The run has not finished", statements)
    if not task:
        return Verdict(tone, "Unknown: the task was not scored", statements)
    if scored_nothing(task):
        return Verdict("bad", "No: the model scored 0", statements)
    if outcome == "noise":
        return Verdict(tone, "Not measurably: the change may be noise", statements)
    if not outcome:
        return Verdict(tone, "Unknown: there is no score to compare with", statements)
    if tone == "bad" or "warning" in summary or list_warnings(summary):
        return Verdict(tone, "Yes, but read the warnings", statements)
    return Verdict("good", "Yes: the model got better at the task", statements)


def _describe_outcome(task: Json) -> list[str]:
    if not task["after"]:
        return ["The task has not been scored since training began."]
    if not (verdict := task["verdict"]):
        return [
            "The model was not scored before training. `finetune eval RUN --base` compares the two."
        ]
    if verdict["outcome"] == "better":
        before, after = (
            format_score(task[s]["score"], task["metric"]) for s in ("before", "after")
        )
        return [f"The task score rose from {before} to {after}. {verdict['text']}"]
    return [verdict["text"]] if verdict["improved"] or verdict["worsened"] else []


def list_warnings(summary: Json) -> list[str]:
    """Return each warning of the log and of the data once, without the summary's own `warning`.

    Those that several steps gave with only other numbers, as skipped steps do, become one.
    """
    notes = [note for source in summary.get("data", ()) for note in source.get("notes", ())]
    alike = defaultdict(list)
    for warning in dict.fromkeys([*summary.get("warnings", ()), *notes]):
        if warning != summary.get("warning"):
            alike[_NUMBER.sub("", warning) if _STEP.match(warning) else warning].append(warning)
    return [
        f"{first} (and likewise at {len(rest):,} more, up to step {_NUMBER.findall(rest[-1])[0]})"
        if rest
        else first
        for first, *rest in alike.values()
    ]

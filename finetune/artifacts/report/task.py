"""Summarize and describe the scores that `eval.metric` gave, before and after training."""

from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from finetune.artifacts.history import ScoredAnswer, TaskResults
from finetune.evaluate.statistics import compare_scores, format_score, summarize_answers
from finetune.utils.text import to_json

Json = dict[str, Any]


def summarize_task(task: TaskResults) -> Json:
    """Return the summary's `task`. A side without answers is None, and then so is the verdict.

    `scores` and `examples_digest` let two runs be compared example by example.
    """
    before, after = task["before"], task["after"]
    examples = [[answer["prompt"], answer["reference"]] for answer in after or before]
    return {
        "metric": task["metric"],
        "step": task["step"],
        "before": _summarize_answers(before),
        "after": _summarize_answers(after),
        "verdict": compare_scores(scores_of(before), scores_of(after)) if is_paired(task) else None,
        "scores": scores_of(after),
        "examples_digest": xxh3_64_hexdigest(to_json(examples).encode()),
    }


def is_paired(task: TaskResults) -> bool:
    return 0 < len(task["after"]) == len(task["before"])


def scores_of(answers: Sequence[ScoredAnswer]) -> list[float | None]:
    return [answer["score"] for answer in answers]


def _summarize_answers(answers: Sequence[ScoredAnswer]) -> Json | None:
    return summarize_answers(answers) if answers else None


def format_number(value: float | None, spec: str) -> str:
    return "not finite" if value is None else format(value, spec)


def describe_interval(side: Json, metric: str) -> str:
    return " to ".join(format_score(side["interval"][end], metric) for end in ("low", "high"))


def describe_task(task: Json) -> list[tuple[str, str]]:
    """Return the summary's rows about the task: its score, and any answers that went wrong."""
    metric, latest = task["metric"], task["after"] or task["before"]
    if not latest:
        return []
    sides = [side for side in (task["before"], task["after"]) if side]
    scores = " -> ".join(format_score(side["score"], metric) for side in sides)
    when = f"at step {task['step']:,}" if task["after"] else "before training"
    about = f"{metric} on {latest['examples']:,} held-out examples"
    interval = f"95% interval {describe_interval(latest, metric)}"
    rows = [("task score", f"{scores} {when} ({interval}); {about}")]
    for key, label in (("unfinished", "never stopped"), ("failed", "metric failed")):
        if any(side[key] for side in sides):
            counts = " -> ".join(f"{side[key]:,}" for side in sides)
            rows.append((label, f"{counts} of {latest['examples']:,} answers"))
    return rows

"""Arrange a run's answers for its page: before and after side by side, the worst news first."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from finetune.artifacts.history import Sample, ScoredAnswer, TaskResults
from finetune.artifacts.report.task import is_paired, scores_of
from finetune.config.schema import METRICS
from finetune.evaluate.statistics import count_failures_as_worst, format_score

MAX_CHARACTERS = 4000  # of one text on the page
WORSE, FAILED, BETTER = "Got worse", "The metric failed", "Got better"
STILL_WRONG, STILL_RIGHT, SAME = "Still wrong", "Still right", "Same score"
WRONG, RIGHT, UNPAIRED = "Wrong", "Right", "Lowest scores first"
ORDER = (WORSE, FAILED, BETTER, STILL_WRONG, SAME, STILL_RIGHT, WRONG, UNPAIRED, RIGHT)


class Reply(NamedTuple):
    label: str
    text: str
    finished: bool = True
    mark: str = ""  # the score, in words or as a number
    tone: str = ""  # the mark's CSS class
    error: str | None = None


class Example(NamedTuple):
    label: str
    prompt: str
    replies: list[Reply]
    earlier: Sequence[Reply] = ()


class Group(NamedTuple):
    title: str
    examples: list[Example]


def group_answers(task: TaskResults) -> list[Group]:
    """Group the held-out examples by how their score changed, with the largest changes first."""
    metric, paired = task["metric"], is_paired(task)
    if not (latest := task["after"] or task["before"]):
        return []
    label = f"at step {task['step']:,}" if task["after"] else "before"
    old, new = count_failures_as_worst(
        scores_of(task["before"] if paired else latest), scores_of(latest)
    )
    groups = defaultdict(list)
    for index in sorted(range(len(latest)), key=lambda i: (-abs(new[i] - old[i]), new[i])):
        answer = latest[index]
        replies = [_reply("before", task["before"][index], metric)] if paired else []
        replies += [_reply(label, answer, metric), Reply("reference", _cut(answer["reference"]))]
        title = _group_of(answer, new[index] - old[index], metric, paired)
        groups[title].append(Example(PurePath(answer["where"]).name, answer["prompt"], replies))
    return [Group(title, groups[title]) for title in ORDER if title in groups]


def _group_of(answer: ScoredAnswer, change: float, metric: str, paired: bool) -> str:
    if answer["score"] is None:
        return FAILED
    if change:
        return BETTER if change > 0 else WORSE
    if metric not in METRICS:
        return SAME if paired else UNPAIRED
    if answer["score"] == 1:
        return STILL_RIGHT if paired else RIGHT
    return STILL_WRONG if paired else WRONG


def _reply(label: str, answer: ScoredAnswer, metric: str) -> Reply:
    if (score := answer["score"]) is None:
        mark, tone = "the metric failed", "wrong"
    elif metric in METRICS and score in (0, 1):
        mark = tone = "right" if score else "wrong"
    else:
        mark, tone = f"scored {format_score(score, metric)}", ""
    return Reply(label, _cut(answer["answer"]), answer["finished"], mark, tone, answer["error"])


def list_samples(samples: Sequence[Sample]) -> list[Example]:
    """Put the first and the latest answer to each of `eval.prompts` side by side."""
    by_prompt = defaultdict(list)
    for sample in samples:
        label = f"at step {sample['step']:,}" if sample["step"] else "before"
        by_prompt[sample["prompt"]].append(Reply(label, sample["answer"], sample["finished"]))
    return [
        Example("prompt", prompt, replies[:1] + replies[1:][-1:], replies[1:-1])
        for prompt, replies in by_prompt.items()
    ]


def _cut(text: str) -> str:
    """Drop the middle of a long text, as the final answer is often at its end."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half, dropped = MAX_CHARACTERS // 2, len(text) - MAX_CHARACTERS
    return f"{text[:half]}\n[{dropped:,} characters left out]\n{text[-half:]}"

"""Detect a run that made the model worse or did not teach it the task, and say what to try."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from finetune.artifacts.history import History, TaskResults, best_step
from finetune.artifacts.report.task import Json, summarize_task
from finetune.config.schema import METRICS
from finetune.evaluate.statistics import format_score

MIN_RISE = 0.001  # a smaller rise in the held-out loss is rounding noise
MIN_SHARE_ABOVE_BEST = 0.02  # ending this far above the best held-out loss counts as overfitting
# The training loss varies from batch to batch, so only a large rise counts: by 25%, plus 0.25.
TRAINING_RISE = 0.25
TRAINING_WINDOW = 10  # the final training loss is the median of at most this many steps
MIN_UNFINISHED_SHARE = 0.1  # With fewer answers that never stop, the summary only counts them.


class Regression(NamedTuple):
    got_worse: bool  # True if worse than the base model, and False for any other shortfall
    finding: str
    advice: str


def find_regression(history: History) -> Regression | None:
    """Judge a run by its task score or, if it has none, by its held-out or training loss."""
    by_loss = _by_loss(history)
    if not (history.task and history.task["after"]):
        return by_loss
    task, losses = summarize_task(history.task), history.eval_losses()
    by_score = _by_score(
        task, loss_fell=len(losses) > 1 and losses[max(losses)] < losses[min(losses)]
    )
    outcome = task["verdict"] and task["verdict"]["outcome"]
    # The score decides. A worse loss counts only where the score shows no change.
    if outcome in ("better", "worse") or not (by_loss and by_loss.got_worse):
        by_loss = None
    found = [by_loss, by_score, _by_peak(task, history), _by_stops(task), _by_errors(history.task)]
    if not (regressions := [regression for regression in found if regression]):
        return None
    # Advice to train more would contradict that for a model that got worse.
    worse = [regression for regression in regressions if regression.got_worse]
    return Regression(
        bool(worse),
        " ".join(regression.finding for regression in regressions),
        " ".join(regression.advice for regression in worse or regressions),
    )


def scored_nothing(task: Json) -> bool:
    """Return True if every answer scored 0, unless that is a rise from a user's negative scores."""
    rose = task["verdict"] and task["verdict"]["difference"] > 0
    return bool(task["after"]) and not any(task["scores"]) and not rose


def _by_score(task: Json, loss_fell: bool) -> Regression | None:
    metric, before, after, verdict = (task[key] for key in ("metric", "before", "after", "verdict"))
    although = ", although its held-out loss fell" if loss_fell else ""
    read = "Read its answers in the report. If eval.metric judges them fairly,"
    train_more = f"{read} try a higher train.lr, more steps, more data or a larger model."
    change = " to ".join(format_score(side["score"], metric) for side in (before, after) if side)
    if verdict and verdict["outcome"] == "worse":
        finding = f"The model got worse at the task: its score fell from {change}{although}."
        return Regression(
            True,
            finding,
            f"{read} lower train.lr or train less.",
        )
    if scored_nothing(task):
        result = (
            "got 0 of {:,} held-out answers right"
            if metric in METRICS
            else "scored 0 on all {:,} held-out examples"
        )
        finding = f"The model has not learned the task: it {result.format(after['examples'])}"
        return Regression(False, f"{finding}{although}.", train_more)
    if verdict and verdict["outcome"] == "noise":
        finding = f"The task score went from {change}, which is no better than noise{although}."
        if metric in METRICS and before["score"] == 1:
            return Regression(False, finding, "The model got every answer right before training.")
        more = " More held-out examples would show a smaller gain." * (verdict["difference"] > 0)
        return Regression(False, finding, train_more + more)
    return None


def _by_peak(task: Json, history: History) -> Regression | None:
    """Find an earlier step of training whose score is above the interval of the latest."""
    scores = {int(r["step"]): r["eval/score"] for r in history.records if "eval/score" in r}
    above = [step for step in scores if step and scores[step] > task["after"]["interval"]["high"]]
    if not above:
        return None
    step = max(above, key=lambda step: scores[step])
    peak = format_score(scores[step], task["metric"])
    advice = "With checkpoint.keep_best=true, `finetune export --best` takes the best step."
    return Regression(False, f"The score was higher at step {step:,}: {peak}.", advice)


def _by_stops(task: Json) -> Regression | None:
    unfinished, examples = task["after"]["unfinished"], task["after"]["examples"]
    if unfinished < MIN_UNFINISHED_SHARE * examples:
        return None
    advice = (
        "If the right answers are longer than eval.max_new_tokens, raise it. Otherwise the model "
        "has not learned its stop token, and needs more training."
    )
    return Regression(False, f"{unfinished:,} of its {examples:,} answers never stopped.", advice)


def _by_errors(task: TaskResults) -> Regression | None:
    if not (failed := sum(answer["score"] is None for answer in task["after"])):
        return None
    finding = (
        f"The metric failed on {failed:,} of {len(task['after']):,} answers, which count as wrong."
    )
    return Regression(False, finding, "The report has each of the metric's errors.")


def _by_loss(history: History) -> Regression | None:
    if len(losses := history.eval_losses()) > 1:
        return _by_held_out_loss(losses)
    return _by_training_loss([r["train/loss"] for r in history.records if "train/loss" in r])


def _by_held_out_loss(losses: Mapping[int, float]) -> Regression | None:
    first, last, best = losses[min(losses)], losses[max(losses)], best_step(losses, losses)
    if best is None or last <= losses[best] + MIN_RISE:
        return None
    lowest = f"{losses[best]:,.4f} at step {best:,}"
    overfitting_advice = (
        "Train for fewer steps or on more data, or set checkpoint.keep_best=true and use "
        "`finetune export --best`."
    )
    if not last <= first + MIN_RISE:  # also if it is NaN
        ended = f"{last:,.4f}" if math.isfinite(last) else "a value that is not finite"
        finding = f"The model got worse: its held-out loss rose from {first:,.4f} to {ended}"
        if best != min(losses):
            return Regression(True, f"{finding}, after a low of {lowest}.", overfitting_advice)
        advice = (
            "Lower train.lr, say to a tenth. If that does not help, check the examples with "
            "`finetune data`."
        )
        return Regression(True, f"{finding}.", advice)
    if last > losses[best] * (1 + MIN_SHARE_ABOVE_BEST):
        finding = f"The held-out loss ended at {last:,.4f}, above its low of {lowest}."
        return Regression(False, finding, overfitting_advice)
    return None


def _by_training_loss(losses: Sequence[float]) -> Regression | None:
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(finite) < 2:
        return None
    first, late = finite[0], median(finite[-min(TRAINING_WINDOW, len(finite) // 2) :])
    if late <= first * (1 + TRAINING_RISE) + TRAINING_RISE:
        return None
    return Regression(
        True,
        f"The model got worse, to judge by its training loss, which rose from {first:,.4f} to "
        f"about {late:,.4f}.",
        "Lower train.lr, say to a tenth. A held-out loss (data.eval_fraction) is a surer measure.",
    )

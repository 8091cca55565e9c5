"""Find out whether training made the model worse."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from finetune.artifacts.history import History, best_step

# A held-out loss that rose by less is within rounding of where it started.
MIN_RISE = 0.001
# The last held-out loss is past the best if it is higher by this share, and by MIN_RISE.
MIN_SHARE_ABOVE_BEST = 0.02
# Each training loss is of another batch, so only a large rise counts: by a quarter, plus 0.25.
TRAINING_RISE = 0.25
TRAINING_WINDOW = 10


class Regression(NamedTuple):
    got_worse: bool  # than the base model; otherwise only than an earlier step
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}"


def find_regression(history: History) -> Regression | None:
    """Judge by the held-out loss, or by the training loss if it was not measured twice."""
    if len(losses := history.eval_losses()) > 1:
        return _by_held_out_loss(losses)
    return _by_training_loss([r["train/loss"] for r in history.records if "train/loss" in r])


def _by_held_out_loss(losses: Mapping[int, float]) -> Regression | None:
    first, last, best = losses[min(losses)], losses[max(losses)], best_step(losses, losses)
    if best is None or last <= losses[best] + MIN_RISE:
        return None
    lowest = f"{losses[best]:,.4f} at step {best:,}"
    overfit = (
        "Train for fewer steps or on more data, or set checkpoint.keep_best=true and use "
        "`finetune export --best`."
    )
    if not last <= first + MIN_RISE:  # also if it is NaN
        ended = f"{last:,.4f}" if math.isfinite(last) else "a value that is not finite"
        finding = f"The model got worse: its held-out loss rose from {first:,.4f} to {ended}"
        if best != min(losses):
            return Regression(True, f"{finding}, after a low of {lowest}.", overfit)
        advice = (
            "Lower train.lr, say to a tenth. If that does not help, check the examples with "
            "`finetune data`."
        )
        return Regression(True, f"{finding}.", advice)
    if last > losses[best] * (1 + MIN_SHARE_ABOVE_BEST):
        finding = f"The held-out loss ended at {last:,.4f}, above its low of {lowest}."
        return Regression(False, finding, overfit)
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

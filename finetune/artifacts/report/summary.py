"""Summarize a run's history, detect a model that got worse, and format the summary as text."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import PurePath
from statistics import median
from typing import Any, NamedTuple

from finetune.artifacts.history import History, best_step
from finetune.data.stats import describe_changes, describe_check
from finetune.utils.text import printable, table

MIN_RISE = 0.001  # a smaller rise in the held-out loss is rounding noise
MIN_SHARE_ABOVE_BEST = 0.02  # ending this far above the best held-out loss counts as overfitting
# The training loss varies from batch to batch, so only a large rise counts: by 25%, plus 0.25.
TRAINING_RISE = 0.25
TRAINING_WINDOW = 10  # the final training loss is the median of at most this many steps
# Each metric of a preference objective, with its label and its format.
PREFERENCE_METRICS = {
    "reward_margin": ("reward margin", "+.4f"),
    "reward_accuracy": ("reward accuracy", ".1%"),
    "chosen_log_prob": ("chosen log-prob", ".2f"),
    "rejected_log_prob": ("rejected log-prob", ".2f"),
}


class Regression(NamedTuple):
    got_worse: bool  # True if worse than the base model, False if only worse than an earlier step
    finding: str
    advice: str


def find_regression(history: History) -> Regression | None:
    """Look for a rise in the held-out loss or, without two evaluations, in the training loss."""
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


def summarize(history: History) -> dict[str, Any]:
    def series(key: str) -> list[float]:
        return [record[key] for record in history.records if key in record]

    summary: dict[str, Any] = {
        "steps": len(series("train/loss")),
        "skipped_steps": history.skipped_steps,
        "tokens": history.tokens,
        "training_seconds": history.training_seconds,
        "resumes": history.resumes,
    }
    if history.tokens:
        summary["tokens_per_s"] = history.tokens / history.training_seconds
    for name in ("train", "eval"):
        if losses := series(f"{name}/loss"):
            summary[f"{name}_loss"] = {"first": losses[0], "last": losses[-1]}
    for split, name in product(("train", "eval"), PREFERENCE_METRICS):
        if values := series(f"{split}/{name}"):
            summary[f"{split}_{name}"] = {"first": values[0], "last": values[-1]}
    if cosines := series("parity/grad_cosine"):
        summary["parity"] = {
            "checks": len(cosines),
            "failed": history.failed_checks,
            "worst_loss_delta": max(series("parity/loss_delta"), key=_magnitude),
            "worst_grad_cosine": max(cosines, key=lambda cosine: _magnitude(1 - cosine)),
            "seconds": history.parity_seconds,
        }
    if deltas := series("parity/log_prob_delta"):
        summary["parity"]["worst_log_prob_delta"] = max(deltas, key=_magnitude)
    if costs := series("parity/quantization_loss_delta"):
        summary["quantization_loss_delta"] = {"first": costs[0], "last": costs[-1]}
    if series("memory/allocated_gib"):
        names = ("allocated_gib", "reserved_gib", "driver_allocations")
        summary["memory"] = {name: series(f"memory/{name}")[-1] for name in names}
    regression = find_regression(history)
    summary["got_worse"] = bool(regression and regression.got_worse)
    if regression:
        summary["warning"] = f"{regression.finding} {regression.advice}"
    return summary


def _magnitude(error: float) -> float:
    return math.inf if math.isnan(error) else abs(error)


def render(summary: dict[str, Any]) -> str:
    results = [(name, summary[name]) for name in ("model", "report") if name in summary]
    figures = table([*describe(summary), *results])
    return f"{figures}\nwarning: {summary['warning']}" if "warning" in summary else figures


def describe(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the summary as rows of a label and a text, for the terminal and the report."""
    lines = [("steps", "{steps} ({skipped_steps} skipped), {tokens:,} tokens".format(**summary))]
    lines += [("resumed", printable(resume)) for resume in summary["resumes"]]
    if "tokens_per_s" in summary:
        lines.append(("speed", f"{summary['tokens_per_s']:,.0f} tokens/s"))
    for key, label in (("train_loss", "training loss"), ("eval_loss", "held-out loss")):
        if key in summary:
            lines.append((label, _first_to_last(summary[key], ".4f")))
    split, where = ("eval", "held out") if "eval_loss" in summary else ("train", "in training")
    for name, (label, spec) in PREFERENCE_METRICS.items():
        if values := summary.get(f"{split}_{name}"):
            lines.append((label, f"{_first_to_last(values, spec)} {where}"))
    verdict = describe_parity(parity := summary.get("parity"))
    if parity and (seconds := summary["training_seconds"]):
        verdict += f"; {parity['seconds'] / (parity['seconds'] + seconds):.1%} of the time"
    lines.append(("parity", verdict))
    if costs := summary.get("quantization_loss_delta"):
        meaning = (
            f"loss on the {describe_bits(summary['choices'])} weights minus that on the original"
        )
        lines.append(("quantization", f"{meaning}: {_first_to_last(costs, '+.4f')}"))
    if memory := summary.get("memory"):
        usage = (
            "{allocated_gib:.2f} GiB allocated, {reserved_gib:.2f} reserved, "
            "{driver_allocations} driver allocations after step 1"
        )
        lines.append(("memory", usage.format(**memory)))
    for source in summary.get("data", ()):
        counts = [f"{source['examples']:,} examples", *describe_changes(source, origins=False)]
        name = PurePath(source["path"]).name.replace("\n", "\\n")
        lines.append((source["key"], f"{name}: {', '.join(counts)}"))
        lines += [("warning", note.replace("\n", "\\n")) for note in source.get("notes", ())]
    if any("check" in source for source in summary.get("data", ())):
        lines.append(("data check", describe_check(summary["data"])))
    choices = summary["choices"]
    ranks = "" if choices["strategy"] == "single" else " x {processes} ({strategy})"
    devices = choices["device"] + ranks.format(**choices)
    lines.append(("path", f"{devices}, {describe_path(choices)}"))
    left_out = choices.get("left_out") or {}
    return lines + [("left out", f"{part}: {reason}") for part, reason in left_out.items()]


def _first_to_last(values: dict[str, float | None], spec: str) -> str:
    return " -> ".join(format_number(value, spec) for value in values.values())


def format_number(value: float | None, spec: str) -> str:
    return "not finite" if value is None else format(value, spec)


def describe_parity(parity: dict[str, Any] | None) -> str:
    if not parity:
        return "not checked"
    outcome = f"FAILED {parity['failed']} of" if parity["failed"] else "passed all"
    per_token = ""
    if "worst_log_prob_delta" in parity:
        per_token = f", log-prob {format_number(parity['worst_log_prob_delta'], '+.5f')} a token"
    return (
        f"{outcome} {parity['checks']} checks; at worst, loss "
        f"{format_number(parity['worst_loss_delta'], '+.5f')}{per_token} and gradient cosine "
        f"{format_number(parity['worst_grad_cosine'], '.5f')}"
    )


def describe_bits(choices: dict[str, Any]) -> str:
    """Name the precision of a quantized run's frozen weights."""
    return "fp8" if choices.get("quantization") == "fp8" else "4-bit"


def describe_path(choices: dict[str, Any]) -> str:
    path = "{precision}, blocks in {block_precision}, {attention} attention".format(**choices)
    path += ", shared prefixes" if choices.get("share_prefixes") else ""
    path += ", CUDA graphs" if choices.get("cuda_graphs") else ""
    return f"{path}, off the fast path" if choices.get("fast_path") is False else path

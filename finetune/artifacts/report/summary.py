"""Summarize a run's history, and format the summary as text."""

import math
from itertools import product
from pathlib import PurePath
from typing import Any

from finetune.artifacts.history import History
from finetune.artifacts.report.regression import find_regression
from finetune.artifacts.report.task import describe_task, format_number, summarize_task
from finetune.artifacts.report.verdict import conclude, list_warnings
from finetune.data.stats import describe_changes, describe_check
from finetune.utils.text import printable, table

# Each metric of a preference objective, with its label and its format.
PREFERENCE_METRICS = {
    "reward_margin": ("reward margin", "+.4f"),
    "reward_accuracy": ("reward accuracy", ".1%"),
    "chosen_log_prob": ("chosen log-prob", ".2f"),
    "rejected_log_prob": ("rejected log-prob", ".2f"),
}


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
    if scores := series("eval/score"):
        summary["eval_score"] = {"first": scores[0], "last": scores[-1]}
    if history.task:
        summary["task"] = summarize_task(history.task)
    if history.step and history.has_samples_for(history.step):
        ends = [sample["finished"] for sample in history.samples if sample["step"] == history.step]
        summary["samples"] = {"prompts": len(ends), "unfinished": ends.count(False)}
    if history.ran_out_of_patience:
        summary["ran_out_of_patience"] = True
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
    summary["warnings"] = list(history.warnings)
    return summary


def _magnitude(error: float) -> float:
    return math.inf if math.isnan(error) else abs(error)


def render(summary: dict[str, Any]) -> str:
    """Return the terminal's summary: whether the run worked, its warnings, and its figures."""
    lines = [f"warning: {summary['warning']}"] if "warning" in summary else []
    lines += conclude(summary).statements
    lines += [f"warning: {warning}" for warning in list_warnings(summary)]
    results = [(name, summary[name]) for name in ("model", "report") if name in summary]
    opening = [printable(line).replace("\n", "\\n") for line in lines]
    return "\n".join([*opening, table([*describe(summary), *results])])


def describe(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the summary as rows of a label and a text, for the terminal and the report."""
    lines = describe_task(summary["task"]) if "task" in summary else []
    lines.append(
        ("steps", "{steps} ({skipped_steps} skipped), {tokens:,} tokens".format(**summary))
    )
    if summary.get("ran_out_of_patience"):
        lines.append(("ended early", "by eval.patience, as the last evaluations had no new best"))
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
    if count := summary.get("sampled_examples"):
        lines.append(("sample", f"data.max_examples kept {count:,} of those to train on"))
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

"""The closing summary of a run."""

import math
from pathlib import PurePath
from typing import Any

from finetune.artifacts.history import History
from finetune.artifacts.report.regression import find_regression
from finetune.data.account import describe_changes, describe_check
from finetune.utils.text import printable, table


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
    if cosines := series("parity/grad_cosine"):
        summary["parity"] = {
            "checks": len(cosines),
            "failed": history.failed_checks,
            "worst_loss_delta": max(series("parity/loss_delta"), key=_badness),
            "worst_grad_cosine": max(cosines, key=lambda cosine: _badness(1 - cosine)),
            "seconds": history.parity_seconds,
        }
    if costs := series("parity/quantization_loss_delta"):
        summary["quantization_loss_delta"] = {"first": costs[0], "last": costs[-1]}
    if series("memory/allocated_gib"):
        names = ("allocated_gib", "reserved_gib", "driver_allocations")
        summary["memory"] = {name: series(f"memory/{name}")[-1] for name in names}
    regression = find_regression(history)
    summary["got_worse"] = bool(regression and regression.got_worse)
    if regression:
        summary["warning"] = str(regression)
    return summary


def _badness(error: float) -> float:
    return math.inf if math.isnan(error) else abs(error)


def render(summary: dict[str, Any]) -> str:
    results = [(name, summary[name]) for name in ("model", "report") if name in summary]
    figures = table([*describe(summary), *results])
    return f"{figures}\nwarning: {summary['warning']}" if "warning" in summary else figures


def describe(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """Each figure's label and text."""

    lines = [("steps", "{steps} ({skipped_steps} skipped), {tokens:,} tokens".format(**summary))]
    lines += [("resumed", printable(resume)) for resume in summary["resumes"]]
    if "tokens_per_s" in summary:
        lines.append(("speed", f"{summary['tokens_per_s']:,.0f} tokens/s"))
    for key, label in (("train_loss", "training loss"), ("eval_loss", "held-out loss")):
        if key in summary:
            lines.append(
                (label, " -> ".join(number(loss, ".4f") for loss in summary[key].values()))
            )
    verdict = describe_parity(parity := summary.get("parity"))
    if parity and (seconds := summary["training_seconds"]):
        verdict += f"; {parity['seconds'] / (parity['seconds'] + seconds):.1%} of the time"
    lines.append(("parity", verdict))
    if costs := summary.get("quantization_loss_delta"):
        moved = " -> ".join(number(cost, "+.4f") for cost in costs.values())
        lines.append(
            ("quantization", f"loss on the 4-bit weights minus that on the original: {moved}")
        )
    if memory := summary.get("memory"):
        usage = (
            "{allocated_gib:.2f} GiB allocated, {reserved_gib:.2f} reserved, "
            "{driver_allocations} driver allocations after step 1"
        )
        lines.append(("memory", usage.format(**memory)))
    for source in summary.get("data", ()):
        counts = [
            "{examples:,} examples".format(**source),
            *describe_changes(source, origins=False),
        ]
        name = PurePath(source["path"]).name.replace("\n", "\\n")
        lines.append((source["key"], f"{name}: {', '.join(counts)}"))
        lines += [("warning", note.replace("\n", "\\n")) for note in source.get("notes", ())]
    if any("check" in source for source in summary.get("data", ())):
        lines.append(("data check", describe_check(summary["data"])))
    choices = summary["choices"]
    spread = (
        "" if choices["strategy"] == "single" else " x {processes} ({strategy})".format(**choices)
    )
    return [*lines, ("path", f"{choices['device']}{spread}, {describe_path(choices)}")]


def number(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)


def describe_parity(parity: dict[str, Any] | None) -> str:
    if not parity:
        return "not checked"
    outcome = f"FAILED {parity['failed']} of" if parity["failed"] else "passed all"
    return (
        f"{outcome} {parity['checks']} checks; at worst, loss "
        f"{number(parity['worst_loss_delta'], '+.5f')} and gradient cosine "
        f"{number(parity['worst_grad_cosine'], '.5f')}"
    )


def describe_path(choices: dict[str, Any]) -> str:
    return "{precision}, blocks in {block_precision}, {attention} attention".format(**choices)

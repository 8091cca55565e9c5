"""Tell the user what became of each setting, for the terminal and for the written file."""

from collections import defaultdict
from typing import Any

Setting = dict[str, Any]  # an `Entry`, as the report holds it


def describe(report: dict[str, Any]) -> list[str]:
    """Return the lines that account for every setting, with what matters most at the end."""
    by_status: dict[str, list[Setting]] = defaultdict(list)
    for setting in report["settings"]:
        status = "changes_result" if setting["changes_result"] else setting["status"]
        by_status["default" if status == "carried" and setting["is_default"] else status] += [
            setting
        ]
    trainer = report["trainer"]
    sections = {
        "Carried over": _names(by_status["carried"]),
        f"Unset there, so {trainer}'s defaults are written": _names(by_status["default"]),
        "Overridden on the command line": _names(by_status["overridden"]),
        "No effect on the result here": _by_reason(by_status["no_effect"]),
        "Not carried over, with little or no effect on the result": _each(by_status["not_carried"]),
        "Notes": report["notes"],
        "NOT CARRIED OVER, AND THE RESULT CAN DIFFER": _each(by_status["changes_result"]),
        "NOT CHECKED, as `finetune train` would stop here": report["not_checked"],
    }
    lines = [f"Translated from {report['from']}, a config of {trainer}."]
    for title, items in sections.items():
        lines += ["", f"{title}:", *(f"  {item}" for item in items)] if items else []
    if report["not_checked"]:
        lines.append("  Once that is mended, init with a new --to completes the translation.")
    return [*lines, ""]


def _names(settings: list[Setting]) -> list[str]:
    return [", ".join(setting["key"] for setting in settings)] if settings else []


def _by_reason(settings: list[Setting]) -> list[str]:
    reasons = defaultdict(list)
    for setting in settings:
        reasons[setting["reason"]].append(setting)
    return [f"{_names(group)[0]} ({reason})" for reason, group in reasons.items()]


def _each(settings: list[Setting]) -> list[str]:
    lines = []
    for setting in settings:
        value = f"{setting['value']}"
        if setting["is_default"]:
            value = "unset" if value in ("null", "") else f"{value}, by default"
        lines.append(f"{setting['key']}: {value} ({setting['reason']})")
    return lines

"""A source's statistics: what became of its records, and the warnings for the user about that."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from finetune.data.check import DataCheck
from finetune.data.findings import describe_finding
from finetune.data.io.files import File
from finetune.data.packing.fit import Fitted
from finetune.data.tokenize.cache import TokenizedSource
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

SourceStats = dict[str, Any]  # as JSON reports hold it; `source_stats` gives the keys

CHANGE_LABELS = {
    "split": "split across rows",
    "turns_apart": "turns made examples of their own",
    "cut": "cut at the start",
    "cut_answers": "answers lost to those cuts",
    "dropped_overlong": "dropped as too long",
    "dropped_empty": "dropped as empty",
    "dropped_bad": "dropped as their label calls the answer bad",
    "dropped_equal": "dropped as both sides of the pair are the same",
    "skipped_broken": "skipped as broken",
}
_LOSSLESS = ("split", "turns_apart")


def source_stats(
    files: Sequence[File],
    source: TokenizedSource,
    fitted: Fitted,
    check: DataCheck,
    train_all: bool,
) -> SourceStats:
    """Gather a source's statistics, and run the data check. `train_all` is `data.train_on=all`."""
    metadata = source.metadata
    irrelevant = "prompt_marked_trained" if train_all else "mask_overridden"
    findings = [
        {"kind": kind, "subject": subject, "count": count, "first": f"{files[file].name}:{line}"}
        for kind, subject, count, file, line in metadata["findings"]
        if kind != irrelevant
    ]
    notes = [f"{files[file].name}: {note}" for file, note in metadata["notes"]]
    notes += [describe_finding(**finding) for finding in findings]
    if fitted.counts.dropped_bad:
        notes.append(
            "answers that are labelled bad are left out. train.objective=kto learns from them"
        )
    faults = [
        f"{files[specimen['file']].name}:{specimen['line']}: {fault}"
        for specimen in metadata["specimens"]
        if (fault := check.fault(specimen, source.tokens))
    ]
    checked = len(metadata["specimens"])
    if faults:
        notes.append(
            f"the data check failed on {len(faults)} of {checked} sampled records ({faults[0]}). "
            "`finetune data --dump` writes their tokens"
        )
    return {
        "files": len(files),
        "layouts": metadata["layouts"],
        "examples": len(fitted.places),
        "tokens": int(fitted.places["length"].sum(dtype=np.int64)),
        **asdict(fitted.counts),
        "first": {name: origins for name, origins in fitted.first.items() if origins},
        "broken": [f"{files[file].name}:{line}: {why}" for file, line, why in metadata["broken"]],
        "notes": notes,
        "findings": findings,
        "check": {"records": checked, "failed": len(faults), "faults": faults[:5]},
    }


def describe_changes(stats: SourceStats, origins: bool = True) -> list[str]:
    """Describe each kind of change to the records, as in `3 dropped as too long (a.jsonl:2)`."""
    changes = []
    for name, label in CHANGE_LABELS.items():
        if count := stats.get(name):
            first = stats["first"].get(name, [])[:3] if origins and name not in _LOSSLESS else []
            more = ", ..." if count > len(first) else ""
            changes.append(
                f"{count:,} {label}" + (f" ({join_names(first)}{more})" if first else "")
            )
    return changes


def describe_check(sources: Sequence[SourceStats]) -> str:
    """Say how the data check went on all sources together."""
    checks = [stats["check"] for stats in sources if "check" in stats]
    records, failed = (sum(check[name] for check in checks) for name in ("records", "failed"))
    if failed:
        return f"FAILED on {failed} of {records} sampled records"
    if not records:
        return "not run"
    return f"passed on {records} sampled records: their prompts, answers and stop tokens"


def log_stats(stats: SourceStats) -> None:
    """Log a source's statistics and warnings, and refuse it if it has nothing fit to train on."""
    name, changes = "{key}: {path}".format(**stats), describe_changes(stats)
    for finding in stats["findings"]:
        if (finding["kind"], finding["subject"]) == ("lost_characters", " "):
            raise InputError(
                f"model.name: its tokenizer drops the spaces between words ({finding['first']}). "
                "Check tokenizer_class in its tokenizer_config.json, or use another model."
            )
    for note in stats["notes"]:
        log.warning("%s", note)
    for fault in stats["broken"]:
        log.warning("skipped %s", fault)
    if not stats["records"]:
        raise InputError(f"{name} holds no records. Add some.")
    outcome = "{examples:,} examples from {records:,} records".format(**stats)
    if not stats["examples"]:
        fix = "Raise data.max_length." if stats["dropped_overlong"] else "Add text to train on."
        fix = (
            "Give pairs whose sides differ." if stats["dropped_equal"] == stats["records"] else fix
        )
        fix = "Mend the records." if stats["skipped_broken"] else fix
        raise InputError(f"{name}: {outcome}; {', '.join(changes)}. {fix}")
    reused = ", from the token cache" if stats["cached"] else ""
    log.info("%s: %s, read as %s%s", name, outcome, join_names(stats["layouts"]), reused)
    if changes:
        lost = any(stats[change] for change in CHANGE_LABELS if change not in _LOSSLESS)
        log.log(logging.WARNING if lost else logging.INFO, "%s: %s", name, ", ".join(changes))

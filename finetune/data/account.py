"""The account of a source: what became of its records, and what the user should know of that."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from finetune.data.check import DataCheck
from finetune.data.findings import Finding, describe_finding
from finetune.data.io.files import File
from finetune.data.packing.fit import Fitted
from finetune.data.tokenize.cache import Cached
from finetune.utils.errors import InputError
from finetune.utils.text import listing

log = logging.getLogger(__name__)

Account = dict[str, Any]

CHANGES = {
    "split": "split across rows",
    "turns_apart": "turns made examples of their own",
    "cut": "cut at the start",
    "cut_answers": "answers lost to those cuts",
    "dropped_overlong": "dropped as too long",
    "dropped_empty": "dropped as empty",
    "dropped_bad": "dropped as their label calls the answer bad",
    "skipped_broken": "skipped as broken",
}
_HARMLESS = ("split", "turns_apart")


def make_account(
    files: Sequence[File], cached: Cached, fitted: Fitted, check: DataCheck, train_all: bool
) -> Account:
    """This also runs the data check on the source's sample. `train_all` is `data.train_on=all`."""
    facts, moot = cached.facts, "prompt_marked_trained" if train_all else "mask_overridden"
    findings = [
        {"kind": kind, "subject": subject, "count": count, "first": f"{files[file].name}:{line}"}
        for kind, subject, count, file, line in facts["findings"]
        if kind != moot
    ]
    notes = [f"{files[file].name}: {note}" for file, note in facts["notes"]]
    notes += [
        describe_finding(Finding(found["kind"], found["subject"]), found["count"], found["first"])
        for found in findings
    ]
    faults = [
        f"{files[specimen['file']].name}:{specimen['line']}: {fault}"
        for specimen in facts["specimens"]
        if (fault := check.fault(specimen, cached.tokens))
    ]
    checked = len(facts["specimens"])
    if faults:
        notes.append(
            f"the data check failed on {len(faults)} of {checked} sampled records ({faults[0]}). "
            "`finetune data --dump` writes their tokens"
        )
    return {
        "files": len(files),
        "layouts": facts["layouts"],
        "examples": len(fitted.places),
        "tokens": int(fitted.places["length"].sum(dtype=np.int64)),
        **asdict(fitted.tally),
        "first": {name: origins for name, origins in fitted.first.items() if origins},
        "broken": [f"{files[file].name}:{line}: {why}" for file, line, why in facts["broken"]],
        "notes": notes,
        "findings": findings,
        "check": {"records": checked, "failed": len(faults), "faults": faults[:5]},
    }


def describe_changes(account: Account, origins: bool = True) -> list[str]:
    """Such as `3 dropped as too long (a.jsonl:2, ...)`."""
    changes = []
    for name, label in CHANGES.items():
        if count := account.get(name):
            first = account["first"].get(name, [])[:3] if origins and name not in _HARMLESS else []
            more = ", ..." if count > len(first) else ""
            changes.append(f"{count:,} {label}" + (f" ({listing(first)}{more})" if first else ""))
    return changes


def describe_check(accounts: Sequence[Account]) -> str:
    """Say how the data check went on all sources together."""
    checks = [account["check"] for account in accounts if "check" in account]
    records, failed = (sum(check[name] for check in checks) for name in ("records", "failed"))
    if failed:
        return f"FAILED on {failed} of {records} sampled records"
    if not records:
        return "not run"
    return f"passed on {records} sampled records: their prompts, answers and stop tokens"


def report_account(account: Account) -> None:
    """Log the account, and refuse a source that leaves nothing right to train on."""
    name, changes = "{key}: {path}".format(**account), describe_changes(account)
    for found in account["findings"]:
        if (found["kind"], found["subject"]) == ("lost_characters", " "):
            raise InputError(
                f"model.name: its tokenizer drops the spaces between words ({found['first']}). "
                "Check tokenizer_class in its tokenizer_config.json, or use another model."
            )
    for note in account["notes"]:
        log.warning("%s", note)
    for fault in account["broken"]:
        log.warning("skipped %s", fault)
    if not account["records"]:
        raise InputError(f"{name} holds no records. Add some.")
    outcome = "{examples:,} examples from {records:,} records".format(**account)
    if not account["examples"]:
        cure = "Raise data.max_length." if account["dropped_overlong"] else "Add text to train on."
        cure = "Mend the records." if account["skipped_broken"] else cure
        raise InputError(f"{name}: {outcome}; {', '.join(changes)}. {cure}")
    reused = ", from the token cache" if account["cached"] else ""
    log.info("%s: %s, read as %s%s", name, outcome, listing(account["layouts"]), reused)
    if changes:
        lost = any(account[change] for change in CHANGES if change not in _HARMLESS)
        log.log(logging.WARNING if lost else logging.INFO, "%s: %s", name, ", ".join(changes))

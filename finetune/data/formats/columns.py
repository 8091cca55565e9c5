"""The columns of a record that its layout does not read: a verdict, a pair, or unused text."""

import re
from functools import lru_cache
from typing import Any

from finetune.config.schema import Columns
from finetune.data.findings import Finding
from finetune.data.io import layouts
from finetune.data.io.cells import as_flag, optional
from finetune.data.io.layouts import Layout, Names, find_name, normal_name
from finetune.utils.errors import BadRecord

_LABELS = ("label", "kto_tag")
_NEGATIVE = ("no", "bad", "wrong", "incorrect", "rejected", "undesirable", "-1")  # or a class
# Columns that are likely to bear on what is trained, however short their values are.
_TELLING = {
    *(*layouts.SYSTEM, *layouts.ALPACA_INPUT, *layouts.HISTORY, *layouts.TOOLS),
    *(*layouts.VARIABLES, "instruction", "passage", "choices", "options", "reasoning"),
    *("weight", "loss", "loss_mask"),
}
# Three words, or a phrase in a script that has no spaces (Thai, kana and Han).
_PROSE = re.compile(r"[^\W\d_]\S*+\s++\S++\s++\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{6}")


@lru_cache(maxsize=4096)
def unused_columns(layout: Layout, named: Columns, names: Names) -> Names:
    used = {*layout.columns, *map(normal_name, named.ignore or ())}
    return tuple(name for name in names if normal_name(name) not in used)


def holds_pair(record: dict[str, Any], unused: Names) -> bool:
    """Return True if the layout leaves out both sides of a preference pair."""
    sides = (find_name(unused, (side,)) for side in layouts.PAIR)
    return len(unused) > 1 and all(name and record[name] for name in sides)


def unused_text(record: dict[str, Any], unused: Names) -> list[Finding]:
    findings = []
    if holds_pair(record, unused):
        findings.append(Finding("preference_pair"))
        unused = tuple(name for name in unused if normal_name(name) not in layouts.PAIR)
    for name in unused:
        condemns = normal_name(name) in _LABELS and str(record[name]).lower() in _NEGATIVE
        if condemns or _holds_text(record[name], normal_name(name) in _TELLING):
            findings.append(Finding("unused_column", name))
    return findings


def _holds_text(value: Any, however_short: bool) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_holds_text(item, however_short) for item in items)
    if isinstance(value, str):
        return bool(value.strip() if however_short else _PROSE.search(value))
    return however_short and value is not None and value == value


def read_label(record: dict[str, Any], layout: Layout, named: Columns, unused: Names) -> str:
    """Say what the record's label calls its answer: "good", "bad", "zero", "other" or "".

    A 0 may be a verdict or the number of a class, which only the source's other labels can tell.
    A column that `data.columns.label` names is always a verdict.
    """
    if named.label:
        if (flag := as_flag(optional(record, (named.label,)))) is None:
            raise BadRecord(f"{named.label!r}, the label, must be true or false. Mend it.")
        return "good" if flag else "bad"
    if layout.format == "text" or not (name := find_name(unused, _LABELS)):
        return ""
    if (value := record[name]) is None or value == "":
        return ""
    if (flag := as_flag(value)) is None:
        return "other"
    return "good" if flag else "bad" if str(value).strip().lower() == "false" else "zero"

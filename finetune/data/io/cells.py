"""Parse a JSON record, and read its cells as text, flags, lists or objects."""

import json
from collections import Counter
from typing import Any

from finetune.data.io.layouts import Names, find_name
from finetune.utils.errors import BadRecord
from finetune.utils.text import join_names

MAX_NESTING = 64
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
_NON_TEXT = {list: "a list", dict: "an object", float: "NaN or infinite", bytes: "binary"}


class Number(str):
    """A JSON number kept as the file spells it, so that an answer of 1.50 trains "1.50"."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(columns := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise BadRecord(f"the key {name[:60]!r} occurs twice. Keep one.")
    return columns


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_unique_keys)


def parse_json(text: str, column: str | None = None) -> Any:
    """Parse a whole record, or the cell of `column`. Numbers come back as `Number` strings."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        reason = describe_error(error)
        if column:
            raise BadRecord(f"{column!r} is {reason} Mend it.") from None
        raise BadRecord(f"{reason} Each line must be one whole JSON object.") from None
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _require_shallow(value)
    return value


def describe_error(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    raise BadRecord(TOO_DEEP)


def restore_numbers(value: Any) -> Any:
    """Turn each `Number` into an int or float, for a chat template that writes JSON."""
    if isinstance(value, Number):
        try:
            return json.loads(value)
        except ValueError:  # Python refuses integers of more than 4,300 digits
            raise BadRecord("a number has too many digits. Put it in quotes.") from None
    if isinstance(value, dict):
        return {name: restore_numbers(item) for name, item in value.items()}
    return list(map(restore_numbers, value)) if isinstance(value, list) else value


def optional(record: dict[str, Any], names: Names) -> Any:
    name = find_name(tuple(record), names)
    return None if name is None else record[name]


def required(record: dict[str, Any], names: Names, what: str = "column") -> Any:
    if (name := find_name(tuple(record), names)) is None:
        raise BadRecord(
            f"no {what} {names[0]!r}, only [{join_names(map(repr, record))}]. Add it, or remove "
            "the record."
        )
    return record[name]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and value - value == 0:  # neither NaN nor infinite
        return str(value)
    kind = "null" if value is None else _NON_TEXT.get(type(value), "not text")
    raise BadRecord(f"{name!r} is {kind}. Make it text, or remove the record.")


def as_flag(value: Any) -> bool | None:
    """Read true, false, 1 or 0, as JSON or a table spells it. Return None for anything else."""
    spelled = str(value).strip().lower().removesuffix(".0")
    return {"1": True, "true": True, "0": False, "false": False}.get(spelled)


def optional_text(record: dict[str, Any], names: Names) -> str:
    """Return a cell's text, or "" if it is missing, null or NaN (an empty cell in pandas)."""
    value = optional(record, names)
    return "" if value is None or value != value else as_text(value, names[0])


def as_list(value: Any, name: str) -> list[Any]:
    """Return a cell's list, parsing it first if it is JSON text, as in a CSV file."""
    if isinstance(value, str):
        value = parse_json(value, name) if value.strip() else []
    if not isinstance(value, list):
        raise BadRecord(f"{name!r} must be a list. Make it one, or remove the record.")
    return value


def as_object(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_json(value, name)
    if not isinstance(value, dict):
        raise BadRecord(f"{name!r} must be an object. Make it one, or remove the record.")
    return value

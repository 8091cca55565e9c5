"""Take values out of a record, or say what is wrong with them."""

from typing import Any

from finetune.data.io.json_values import parse_json
from finetune.data.io.layouts import Names, find_name
from finetune.utils.errors import BadRecord
from finetune.utils.text import listing

_KINDS = {
    type(None): "null",
    list: "a list",
    dict: "an object",
    float: "NaN or infinite",
    bytes: "binary",
}


def optional(record: dict[str, Any], names: Names) -> Any:
    name = find_name(tuple(record), names)
    return None if name is None else record[name]


def required(record: dict[str, Any], names: Names, what: str = "column") -> Any:
    if (name := find_name(tuple(record), names)) is None:
        raise BadRecord(
            f"no {what} {names[0]!r}, only [{listing(map(repr, record))}]. Add it, or remove the "
            "record."
        )
    return record[name]


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and value - value == 0:
        return str(value)
    kind = _KINDS.get(type(value), "not text")
    raise BadRecord(f"{name!r} is {kind}. Make it text, or remove the record.")


def as_flag(value: Any) -> bool | None:
    """Read true, false, 1 or 0, as JSON or a table spells it. None for anything else."""
    spelled = str(value).strip().lower().removesuffix(".0")
    return {"1": True, "true": True, "0": False, "false": False}.get(spelled)


def optional_text(record: dict[str, Any], names: Names) -> str:
    """pandas writes an empty cell as null or NaN."""
    value = optional(record, names)
    return "" if value is None or value != value else as_text(value, names[0])


def as_list(value: Any, name: str) -> list[Any]:
    """A table holds a list as JSON in a cell."""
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

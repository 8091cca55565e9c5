"""Parse one record's JSON, so that its numbers keep their spelling."""

import json
from typing import Any

from finetune.utils.errors import BadRecord

MOST_NESTING = 64
TOO_DEEP = f"nested deeper than the limit of {MOST_NESTING} levels. Flatten it."


class Number(str):
    """A number as the file spells it: an answer of 1.50 trains "1.50"."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(columns := dict(pairs)) < len(pairs):
        seen = set()
        for name, _ in pairs:
            if name in seen:
                raise BadRecord(f"the key {name[:60]!r} occurs twice. Keep one.")
            seen.add(name)
    return columns


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_unique)


def parse_json(text: str, column: str | None = None) -> Any:
    """`text` is a whole record, or the cell of `column`."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if column:
            raise BadRecord(f"{column!r} is {describe_error(error)} Mend it.") from None
        raise BadRecord(
            f"{describe_error(error)} Each line must be one whole JSON object."
        ) from None
    except RecursionError:
        raise BadRecord(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MOST_NESTING:
        _require_shallow(value)
    return value


def describe_error(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    raise BadRecord(TOO_DEEP)


def with_numbers(value: Any) -> Any:
    """`value` with real numbers, for a template that writes it as JSON again."""
    if isinstance(value, Number):
        try:
            return json.loads(value)
        except ValueError:  # Python reads no whole number of more than 4,300 digits
            raise BadRecord("a number has too many digits. Put it in quotes.") from None
    if isinstance(value, dict):
        return {name: with_numbers(item) for name, item in value.items()}
    return list(map(with_numbers, value)) if isinstance(value, list) else value

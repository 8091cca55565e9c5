"""Format text for a terminal or a JSON file, and redact secrets."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
MIN_SECRET_LENGTH = 8  # a shorter value would match ordinary text
HIDDEN = "[hidden]"
# The Hub's tokens, W&B's keys, and the login in a URL.
_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|(?<=://)[^/\s@]+(?=@)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    for variable in SECRET_VARIABLES:
        if len(secret := os.environ.get(variable, "").strip()) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
    return _SECRETS.sub(HIDDEN, text)


def printable(text: str) -> str:
    """Escape control characters, so that `text` cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: _escape(ord(match[0])), text)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def quote_short(text: str, limit: int = 100) -> str:
    """Quote `text` on one line, cut to `limit` characters."""
    return repr(text if len(text) <= limit else f"{text[: limit - 3]}...")


def join_names(items: Iterable[str], limit: int = 12) -> str:
    """Join at most `limit` names for a message, and shorten the long ones."""
    names = [name if len(name) <= 60 else f"{name[:25]}...{name[-32:]}" for name in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay rows of cells out as aligned columns. Control characters in a cell are escaped."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value` with null for NaN and infinity, which JSON does not have."""
    return json.dumps(_null_if_not_finite(value), allow_nan=False, indent=indent)


def to_jsonl(records: Iterable[Any]) -> str:
    return "".join(to_json(record) + "\n" for record in records)


def _null_if_not_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_null_if_not_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

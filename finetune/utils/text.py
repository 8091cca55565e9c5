"""Writing text for a terminal."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
SHORTEST = 8  # a shorter value is no key, and would match ordinary text
HIDDEN = "[hidden]"
# The Hub's tokens, W&B's keys, and the login in a URL.
_KEYS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|(?<=://)[^/\s@]+(?=@)")


def redact(text: str) -> str:
    for variable in VARIABLES:
        if len(secret := os.environ.get(variable, "").strip()) >= SHORTEST:
            text = text.replace(secret, HIDDEN)
    return _KEYS.sub(HIDDEN, text)


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: _spelled(ord(match[0])), text)


def _spelled(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def shorten_text(text: str, most: int = 100) -> str:
    """A user's text in quotes, on one short line."""
    return repr(text if len(text) <= most else f"{text[: most - 3]}...")


def listing(items: Iterable[str], most: int = 12) -> str:
    """Names from a user's file, few and short enough for a message."""
    names = [name if len(name) <= 60 else f"{name[:25]}...{name[-32:]}" for name in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay rows of cells out as aligned columns. Control characters in a cell are spelled out."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so those become null."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent)


def to_lines(records: Iterable[Any]) -> str:
    return "".join(to_json(record) + "\n" for record in records)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""JSON that any parser reads, for stored files and `--json`."""

import json
import math
from collections.abc import Iterable
from typing import Any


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

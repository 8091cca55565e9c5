"""metrics.jsonl"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finetune.artifacts.history import Metrics
from finetune.utils import durable
from finetune.utils.decode import read_text
from finetune.utils.errors import InputError
from finetune.utils.strict_json import to_lines


class MetricsFile:
    """One line a step. It need not survive a crash, as each checkpoint has the lines so far."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: Sequence[Metrics] = []

    def start(self, records: Sequence[Metrics]) -> None:
        durable.replace_text(self._path, to_lines(records))
        self._last = records[-1:]

    def append(self, record: Metrics) -> None:
        """A record of the last line's step takes its place."""
        replaced = [last for last in self._last if last["step"] == record["step"]]
        with durable.writing(self._path):
            self._write(to_lines([record]).encode(), len(to_lines(replaced)))
        self._last = [record]

    def _write(self, line: bytes, dropped_bytes: int) -> None:
        with self._path.open("ab", buffering=0) as file:
            end = max(file.tell() - dropped_bytes, 0)
            if dropped_bytes:
                file.truncate(end)
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(end)  # half a line is not JSON
                raise


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    records = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            record = json.loads(line)
            if not all(
                v is None or isinstance(v, int | float) for v in (record["step"], *record.values())
            ):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}:{number}: not a step's metrics. Mend or remove that line."
            ) from None
        records.append(record)
    return records

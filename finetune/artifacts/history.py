"""What a run has done so far. A checkpoint holds all of it."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from finetune.utils import durable
from finetune.utils.errors import InputError
from finetune.utils.files import read_text
from finetune.utils.text import to_lines

Metrics = dict[str, float]


class Sample(TypedDict):
    """The answer to one of `eval.prompts`."""

    step: int
    prompt: str
    answer: str
    finished: bool  # it reached an end token


@dataclass
class History:
    records: list[Metrics] = field(default_factory=list)
    step: int = 0  # the last that the weights have been through
    tokens: int = 0
    training_seconds: float = 0.0
    parity_seconds: float = 0.0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    failed_checks: int = 0
    resumes: list[str] = field(default_factory=list)  # each one's step, and what was changed
    samples: list[Sample] = field(default_factory=list)

    def has_answered(self, step: float) -> bool:
        """Whether the latest samples are those of `step`."""
        return bool(self.samples) and self.samples[-1]["step"] == step

    def eval_losses(self) -> dict[int, float]:
        """By step."""
        return {int(r["step"]): r["eval/loss"] for r in self.records if "eval/loss" in r}


def best_step(losses: Mapping[int, float], among: Container[int]) -> int | None:
    """That with the lowest held-out loss, and the latest of equals. None if none has one."""
    steps = [step for step, loss in losses.items() if step in among and math.isfinite(loss)]
    return min(reversed(steps), key=lambda step: losses[step], default=None)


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

"""A run's metrics and counters so far, which every checkpoint stores, and metrics.jsonl."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from finetune.utils import durable
from finetune.utils.errors import InputError
from finetune.utils.files import read_text
from finetune.utils.text import to_jsonl

Metrics = dict[str, float]


class Sample(TypedDict):
    """The model's answer to one of `eval.prompts`."""

    step: int
    prompt: str
    answer: str
    finished: bool  # generation reached a stop token


class ScoredAnswer(TypedDict):
    """The model's answer to one held-out example, and what `eval.metric` made of it."""

    where: str  # the example's file and line
    prompt: str  # the end of it, if it is long
    reference: str
    answer: str
    finished: bool  # generation reached a stop token
    score: float | None  # None if the user's function failed
    error: str | None  # why it did


class TaskResults(TypedDict):
    """What `eval.metric` gave before training and at the latest evaluation, example by example."""

    metric: str
    step: int  # of `after`
    before: list[ScoredAnswer]  # empty if the metric was first set when the run resumed
    after: list[ScoredAnswer]  # empty until a step after 0 has been scored


@dataclass
class History:
    records: list[Metrics] = field(default_factory=list)
    step: int = 0  # the last completed training step
    tokens: int = 0
    training_seconds: float = 0.0
    parity_seconds: float = 0.0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    failed_checks: int = 0
    resumes: list[str] = field(default_factory=list)  # a line for each: its step and its changes
    samples: list[Sample] = field(default_factory=list)
    task: TaskResults | None = None
    warnings: list[str] = field(default_factory=list)  # those of the log, each once
    ran_out_of_patience: bool = False  # `eval.patience` ended the run at `step`.

    def has_samples_for(self, step: float) -> bool:
        """Return True if the latest samples were generated at `step`."""
        return bool(self.samples) and self.samples[-1]["step"] == step

    def eval_losses(self) -> dict[int, float]:
        """Map each evaluated step to its held-out loss."""
        return {int(r["step"]): r["eval/loss"] for r in self.records if "eval/loss" in r}


def best_step(losses: Mapping[int, float], among: Container[int]) -> int | None:
    """Return the step in `among` with the lowest finite loss (the latest on a tie), or None."""
    steps = [step for step, loss in losses.items() if step in among and math.isfinite(loss)]
    return min(reversed(steps), key=lambda step: losses[step], default=None)


class MetricsFile:
    """The writer of metrics.jsonl. Appends are not synced, as checkpoints hold every line too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last: Sequence[Metrics] = []

    def start(self, records: Sequence[Metrics]) -> None:
        durable.replace_text(self._path, to_jsonl(records))
        self._last = records[-1:]

    def append(self, record: Metrics) -> None:
        """Append `record`, or replace the last line with it if that is for the same step."""
        replaced = [last for last in self._last if last["step"] == record["step"]]
        with durable.writing(self._path):
            self._write(to_jsonl([record]).encode(), len(to_jsonl(replaced)))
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
            values = record["step"], *record.values()
            if not all(isinstance(value, int | float | None) for value in values):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}:{number}: not a step's metrics. Mend or remove that line."
            ) from None
        records.append(record)
    return records

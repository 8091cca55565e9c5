"""A run's metrics and counters so far, which every checkpoint stores, and metrics.jsonl."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from finetune.evaluate.scored import ScoredAnswer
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


def standings(records: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    """Map each evaluated step to a number that is lower the better the step is.

    That is its held-out loss, or if the run has scores, its rank by score and then by loss.
    """
    evaluated = {int(r["step"]): r for r in records if r.get("eval/loss") is not None}
    keys = {
        step: (-record["eval/score"], record["eval/loss"])
        for step, record in evaluated.items()
        if math.isfinite(record["eval/loss"]) and record.get("eval/score") is not None
    }
    if not keys:
        return {step: record["eval/loss"] for step, record in evaluated.items()}
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    return {step: ranks[key] for step, key in keys.items()}


def evaluations_since_best(records: Sequence[Metrics]) -> int:
    """Count the evaluations after the first one that no later one has beaten."""
    values = [value if math.isfinite(value) else math.inf for value in standings(records).values()]
    return len(values) - 1 - values.index(min(values)) if values else 0


def best_step(losses: Mapping[int, float], among: Container[int]) -> int | None:
    """Return the step in `among` with the lowest finite loss or standing, the latest on a tie."""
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

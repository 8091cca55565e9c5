"""Read what a run has done so far from its folder, for comparing runs. This imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from finetune.artifacts.history import read_metrics
from finetune.artifacts.report.task import Json
from finetune.artifacts.run_record import read_record
from finetune.config import Config
from finetune.config.schema import dotted_values
from finetune.utils.text import to_json

_STEP_METRICS = ("train/loss", "train/grad_norm", "eval/loss")
_SUMMARY_FIGURES = ("tokens_per_s", "training_seconds", "parity", "memory", "got_worse", "warning")


class Result(NamedTuple):
    """A run. Its status is that of run.json, or `diverged`, or a sweep's `waiting`."""

    name: str
    folder: Path
    status: str
    config: Config
    summary: Json  # empty until the run has ended
    identity: Json
    records: list[Json]
    error: str | None = None  # why it failed, if a sweep saw that

    def series(self, key: str) -> list[float | None]:
        return [record[key] for record in self.records if key in record]

    def last(self, key: str) -> float | None:
        """Return the latest value of a metric, or None if it has none or that is not finite."""
        return values[-1] if (values := self.series(key)) else None

    @property
    def task(self) -> Json | None:
        """Return the summary's `task`, if the run was scored after it began to train."""
        task = self.summary.get("task")
        return task if task and task["after"] else None

    def figures(self) -> Json:
        """Return the main figures, under the keys that a run's summary has for them."""
        figures: Json = {"status": self.status, "steps": len(self.series("train/loss"))}
        for key in ("eval/score", "eval/loss", "train/loss"):
            if values := self.series(key):
                figures[key.replace("/", "_")] = {"first": values[0], "last": values[-1]}
        if evaluated := [record["step"] for record in self.records if "eval/loss" in record]:
            figures["eval_step"] = evaluated[-1]
        if self.config.eval.metric:
            figures["metric"] = self.config.eval.metric
        if self.task:
            figures["task"] = {key: value for key, value in self.task.items() if key != "scores"}
        figures |= {key: self.summary[key] for key in _SUMMARY_FIGURES if key in self.summary}
        return figures | ({"error": self.error} if self.error else {})


def read_result(folder: Path, name: str) -> Result | None:
    """Return the run in `folder`, or None if that has no run.json."""
    if not (record := read_record(folder)):
        return None
    records = read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
    is_not_finite = records and any(records[-1].get(key, 0) is None for key in _STEP_METRICS)
    status = "diverged" if record.status == "failed" and is_not_finite else record.status
    return Result(name, folder, status, record.config, record.summary, record.identity, records)


def differing_settings(results: Sequence[Result]) -> list[Json]:
    """Return, for each run, its values of the keys in which the runs differ."""
    settings = [dotted_values(result.config) for result in results]
    keys = [
        key
        for key, value in settings[0].items()
        if key not in ("output", "wandb.group") and any(other[key] != value for other in settings)
    ]
    return [{key: values[key] for key in keys} for values in settings]


def format_setting(value: Any) -> str:
    """Write a setting's value as it would be typed after `KEY=`, and a list of one as its item."""
    if isinstance(value, list) and len(value) == 1:
        return format_setting(value[0])
    if isinstance(value, list):
        return f"[{','.join(map(format_setting, value))}]"
    return value if isinstance(value, str) else to_json(value).removesuffix(".0")

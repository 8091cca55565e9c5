"""What a run has done so far. A checkpoint holds all of it."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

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

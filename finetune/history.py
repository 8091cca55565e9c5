"""What a run has done so far. A checkpoint holds all of it."""

from dataclasses import dataclass, field

Metrics = dict[str, float]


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

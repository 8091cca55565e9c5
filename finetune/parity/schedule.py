"""When a run checks parity."""

from typing import Literal

FEWEST_STEPS = 100
# The time that a check may take, as a share of the training since the one before.
TIME_SHARE = 0.01


class Schedule:
    """The first step, the last step, and those that `parity.every` asks for.

    A check changes nothing in a run, so `auto` is free to go by the clock.
    """

    def __init__(self, every: Literal["auto"] | int, steps: int, first: int = 1) -> None:
        """`first`: of this start. A resumed run may be on another GPU, with other kernels."""
        self._first = first
        self._every = every
        self._steps = steps
        self._last_step = 0
        self._due_at_s = 0.0

    def is_due(self, step: int, training_s: float) -> bool:
        """`training_s`: the time spent on all steps so far."""
        if step in (self._first, self._steps):
            return self._every != 0
        if self._every != "auto":
            return self._every > 0 and step % self._every == 0
        waited = step - self._last_step
        # With less than that to go, the check of the last step stands in for this one.
        room_for_another = self._steps - step >= waited / 2
        return waited >= FEWEST_STEPS and training_s >= self._due_at_s and room_for_another

    def checked(self, step: int, training_s: float, check_s: float) -> None:
        self._last_step = step
        self._due_at_s = training_s + check_s / TIME_SHARE

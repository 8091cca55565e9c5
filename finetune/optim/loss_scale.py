"""Dynamic loss scaling, which keeps fp16 gradients in range."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

log = logging.getLogger(__name__)

MIN_SCALE, MAX_SCALE = 2.0**-10, 2.0**10
BACKOFF = 4
STEPS_TO_GROW = 500


@dataclass
class LossScale:
    """The factor on the summed loss. A mean's gradients would shrink as the batch grows.

    An overflow repeats the step at a smaller scale. Skipping the step, as GradScaler does, would
    make the run diverge from the same run in fp32.
    """

    value: float = 1.0
    clean_steps: int = 0

    def attempts(self) -> Iterator[float]:
        scale = self.value
        while scale >= MIN_SCALE:
            yield scale
            scale /= BACKOFF

    def accept(self, scale: float) -> None:
        """Record that a step succeeded at `scale`, and double it after STEPS_TO_GROW such steps."""
        if scale < self.value:
            log.info(
                "loss scale: fp16 overflowed at %g; the step was repeated at %g", self.value, scale
            )
        self.clean_steps = self.clean_steps + 1 if scale == self.value else 0
        self.value = scale
        if self.clean_steps == STEPS_TO_GROW:
            self.value, self.clean_steps = min(2 * scale, MAX_SCALE), 0

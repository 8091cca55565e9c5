"""Choose the rows of each optimizer step."""

import math
from collections.abc import Sequence

import numpy as np

from finetune.config.schema import TrainConfig
from finetune.data.batch import Row


class Sampler:
    """Derives a step's rows from its number, the seed and the batch size, and nothing else.

    Every row is seen once an epoch, so an epoch's last step may have fewer rows.
    """

    def __init__(self, rows: Sequence[Row], config: TrainConfig) -> None:
        self._rows = rows
        self._config = config
        self._epoch = -1
        self._last: tuple[int, list[Row]] | None = None
        self._order = np.arange(len(rows))
        self.steps_per_epoch = math.ceil(len(rows) / config.batch_size)
        # Rounded first, since 1.1 * 10 is a hair over 11.
        steps = math.ceil(round(config.epochs * self.steps_per_epoch, 6))
        self.steps = config.steps or max(1, steps)

    def rows(self, step: int) -> list[Row]:
        """Return the global batch of `step`, which counts from 1.

        Asked for one step twice in a row, it returns the same list, which must not be changed.
        """
        if not self._last or self._last[0] != step:
            self._last = step, self._read(step)
        return self._last[1]

    def _read(self, step: int) -> list[Row]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if self._config.shuffle and epoch != self._epoch:
            rng = np.random.default_rng([self._config.seed, epoch + 1])
            self._epoch, self._order = epoch, rng.permutation(len(self._rows))
        size = self._config.batch_size
        return [self._rows[row] for row in self._order[index * size : (index + 1) * size]]

"""The progress bars."""

import logging
import sys
from contextlib import ExitStack
from typing import Any, Self

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

LOG_FILE_INTERVAL_S = 10


def _interval_s() -> float:
    return 0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_S


def byte_bar(label: str, total: int) -> "tqdm[Any]":
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=_interval_s())


class Progress(ExitStack):
    """Of training: loss, tokens a second and time left."""

    def __init__(self, steps: int, done: int, shown: bool) -> None:
        super().__init__()
        self._steps, self._done, self._shown = steps, done, shown

    def __enter__(self) -> Self:
        self._bar = self.enter_context(
            tqdm(
                total=self._steps,
                initial=self._done,
                disable=not self._shown,
                bar_format="{n}/{total} |{bar:20}| {desc}{remaining} left",
                mininterval=_interval_s(),
            )
        )
        if (logger := logging.getLogger("finetune")).handlers:
            self.enter_context(logging_redirect_tqdm([logger]))
        return self

    def advance(self, loss: float, tokens_per_s: float) -> None:
        self._bar.set_description_str(f"loss {loss:.4f}, {tokens_per_s:,.0f} tokens/s, ", False)
        self._bar.update()

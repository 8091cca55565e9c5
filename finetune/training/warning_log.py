"""Collect the warnings that a run logs, for its summary and its report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from finetune.utils.text import redact

MAX_WARNINGS = 200


class WarningLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._add(redact(record.getMessage()))

    def continue_in(self, messages: list[str]) -> None:
        """Add the warnings so far, and all later ones, to those of a run's earlier starts."""
        collected, self.messages = self.messages, messages
        for message in collected:
            self._add(message)

    def _add(self, message: str) -> None:
        if len(self.messages) < MAX_WARNINGS and message not in self.messages:
            self.messages.append(message)
            if len(self.messages) == MAX_WARNINGS:
                self.messages.append("Any further warnings are only in the log.")


@contextmanager
def collecting_warnings() -> Iterator[WarningLog]:
    logger, handler = logging.getLogger("finetune"), WarningLog()
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)

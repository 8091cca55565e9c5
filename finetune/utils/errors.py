"""Failures that the command line reports as a short message and an exit status."""

from typing import NamedTuple, Self

from finetune.utils.text import redact


class RunError(Exception):
    """The run failed for a reason that is not in its input: memory, divergence, disk."""

    exit_status = 1
    is_shared = False

    def shared(self) -> Self:
        """Mark the error as raised on every rank, so that only rank 0 reports it."""
        self.is_shared = True
        return self


class InputError(RunError):
    """A config, file or name is wrong. The message says where, and how to fix it."""

    exit_status = 2


class BadRecord(Exception):
    """One record of a data file is wrong. The caller adds the file and line."""


class ParityError(RunError):
    """A parity check failed under `parity.on_fail=stop`."""

    exit_status = 3


class Stop(NamedTuple):
    """A request that the run save a checkpoint and end before its last step."""

    reason: str
    exit_status: int


class Stopped(RunError):
    """The run ended before its last step because of a `Stop`."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Interrupted(KeyboardInterrupt):
    """A signal came while there was nothing to save. Its argument is the exit status."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, redacted and short enough to quote in ours."""
    lines = redact(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

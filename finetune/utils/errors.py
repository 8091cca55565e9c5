"""Failures that the command line reports as a short message and an exit status."""

from typing import NamedTuple, Self

from finetune.utils.text import redact


class RunError(Exception):
    """The run failed for a reason that is not in its input: memory, divergence, disk."""

    exit_status = 1
    is_shared = False

    def shared(self) -> Self:
        """Mark it as raised by all processes alike, so that only the main one reports it."""
        self.is_shared = True
        return self


class InputError(RunError):
    """A config, file or name is wrong. The message says where, and how to mend it."""

    exit_status = 2


class BadRecord(Exception):
    """One record of a data file is wrong. Whoever knows its file and line reports it."""


class ParityError(RunError):
    """The fast path left the reference, and the config asks to stop when it does."""

    exit_status = 3


class Stop(NamedTuple):
    """Why a run should save and end before its last step."""

    reason: str
    exit_status: int


class Stopped(RunError):
    """A run has done so."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Interrupted(KeyboardInterrupt):
    """A signal came while there was nothing to save. Its argument is the exit status."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in one of ours."""
    lines = redact(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

"""Failures that the command line reports as a short message and an exit status."""


class RunError(Exception):
    """The run failed for a reason that is not in its input: memory, divergence, disk."""

    exit_status = 1


class InputError(RunError):
    """A config, file or name is wrong. The message says where, and how to mend it."""

    exit_status = 2


class BadRecord(Exception):
    """One record of a data file is wrong. Whoever knows its file and line reports it."""


class ParityError(RunError):
    """The fast path left the reference, and the config asks to stop when it does."""

    exit_status = 3


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__

"""One line of `finetune doctor`."""

from collections.abc import Callable
from typing import NamedTuple

from finetune.utils.errors import first_line


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str
    cure: str = ""
    needed: bool = False  # by a run with the default settings


def attempt(name: str, work: Callable[[], str], cure: str, needed: bool = False) -> Finding:
    """`work` says what it found. Whatever it raises is the fault."""
    try:
        return Finding(name, True, work(), needed=needed)
    except Exception as error:
        return Finding(name, False, first_line(error), cure, needed)

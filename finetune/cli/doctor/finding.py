"""The result of one check, which is one line of `finetune doctor`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from finetune.utils.errors import first_line


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str
    fix: str = ""
    needed: bool = False  # a run with the default settings needs this to work

    def as_dict(self) -> dict[str, Any]:
        """Return the finding under its --json keys, where the fix is called `fix`."""
        return dict(zip(("name", "works", "detail", "cure", "needed"), self, strict=True))


def attempt(name: str, check: Callable[[], str], fix: str, needed: bool = False) -> Finding:
    """Run `check`, which returns the finding's detail. Any exception makes the finding fail."""
    try:
        return Finding(name, True, check(), needed=needed)
    except Exception as error:
        return Finding(name, False, first_line(error), fix, needed)

"""The contract of a user's scoring function, from a file or from Python. This imports no torch."""

import inspect
import reprlib
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

from finetune.utils.errors import first_line

MAX_SCORE = 1e100  # The squares of larger scores could overflow.

Scorer = Callable[[str, Any, str], float]  # takes the answer, the record and the reference


class ScoringError(Exception):
    """The user's function failed on one answer. The message says how."""


def as_scorer(function: Callable[..., Any]) -> Scorer | None:
    """Wrap `function(answer, record)`, or return None if it cannot be called so.

    It also gets the reference if it has a later parameter of that name. A result that is no finite
    number raises `ScoringError`.
    """
    try:
        signature = inspect.signature(function)
        takes_reference = "reference" in list(signature.parameters)[2:]
        signature.bind("", {}, **({"reference": ""} if takes_reference else {}))
    except (TypeError, ValueError):
        return None

    def score(answer: str, record: Any, reference: str) -> float:
        value = function(answer, record, **({"reference": reference} if takes_reference else {}))
        if hasattr(value, "shape") and all(size == 1 for size in value.shape):
            value = value.item()
        if not (isinstance(value, Real | Decimal) and abs(float(value)) < MAX_SCORE):
            raise ScoringError(f"it returned {reprlib.repr(value)}, which is not a finite number")
        return float(value)

    return score


def describe_failure(error: BaseException, place: str) -> str:
    """Name the error, and the `place` in the user's code at which it was raised, if it is known."""
    kind, message = type(error).__name__, first_line(error)
    return (kind if message == kind else f"{kind}: {message}") + (f" ({place})" if place else "")

"""Let `finetune eval` score answers with a function that lives in the calling process.

The command gets a metric file that sends each answer back over a pipe. So the function need not be
picklable, runs on the caller's own thread, and gets exactly what a `FILE.py:function` would.
"""

import inspect
import reprlib
import traceback
from collections.abc import Callable
from decimal import Decimal
from multiprocessing import Pipe
from numbers import Real
from pathlib import Path
from typing import Any

from finetune.utils.errors import InputError, first_line

_METRIC_FILE = """\
import os
from multiprocessing.connection import Connection

from finetune.evaluate.user_metric import ScoringError

caller = Connection(os.dup({descriptor}))


def score(answer, record, reference):
    caller.send((answer, record, reference))
    if isinstance(result := caller.recv(), str):
        raise ScoringError(result)
    return result
"""


class MetricServer:
    """Calls `function(answer, record)` for the command, with `reference=` if it takes that."""

    def __init__(self, function: Callable[..., Any], folder: Path) -> None:
        self.name = str(getattr(function, "__name__", type(function).__name__))
        try:
            signature = inspect.signature(function)
            self._takes_reference = "reference" in list(signature.parameters)[2:]
            signature.bind("", {}, **({"reference": ""} if self._takes_reference else {}))
        except (TypeError, ValueError):
            raise InputError(
                f"metric: {self.name} must take the answer and the record, as in "
                "lambda answer, record: answer == record['answer']."
            ) from None
        self._function = function
        self.connection, self.command_end = Pipe()
        file = folder / "metric.py"
        file.write_text(_METRIC_FILE.format(descriptor=self.command_end.fileno()))
        self.option = f"{file}:score"  # the value of `--metric`

    def score_next(self) -> None:
        """Receive one answer, and send its score, or else a text that says why there is none."""
        answer, record, reference = self.connection.recv()
        extra = {"reference": reference} if self._takes_reference else {}
        try:
            result = _as_score(self._function(answer, record, **extra))
        except (Exception, SystemExit) as error:
            result = _describe(error)
        self.connection.send(result)

    def close(self) -> None:
        self.connection.close()
        self.command_end.close()


def _as_score(value: Any) -> float | str:
    if hasattr(value, "shape") and all(size == 1 for size in value.shape):
        value = value.item()
    if isinstance(value, Real | Decimal):
        return float(value)
    return f"it returned {reprlib.repr(value)}, which is not a finite number"


def _describe(error: BaseException) -> str:
    """Name the error, and the line of the user's function at which it was raised."""
    kind, message = type(error).__name__, first_line(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    place = f" ({frames[0].name}, line {frames[0].lineno})" if frames else ""
    return (kind if message == kind else f"{kind}: {message}") + place

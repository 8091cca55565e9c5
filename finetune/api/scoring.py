"""Let `finetune eval` score answers with a function that lives in the calling process.

The command gets a metric file that sends each answer back over a pipe. So the function need not be
picklable, runs on the caller's own thread, and gets exactly what a `FILE.py:function` would.
"""

import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from finetune.evaluate.user_function import ScoringError, as_scorer, describe_failure
from finetune.utils.errors import InputError

_METRIC_FILE = """\
import os
from multiprocessing.connection import Connection

from finetune.evaluate.user_function import ScoringError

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
        if not (scorer := as_scorer(function)):
            raise InputError(
                f"metric: {self.name} must take the answer and the record, as in "
                "lambda answer, record: answer == record['answer']."
            )
        self._scorer = scorer
        self.connection, self.command_end = Pipe()
        file = folder / "metric.py"
        file.write_text(_METRIC_FILE.format(descriptor=self.command_end.fileno()))
        self.option = f"{file}:score"  # the value of `--metric`

    def score_next(self) -> None:
        """Receive one answer, and send its score, or else a text that says why there is none."""
        arguments = self.connection.recv()
        result: float | str
        try:
            result = self._scorer(*arguments)
        except ScoringError as error:
            result = str(error)
        except (Exception, SystemExit) as error:
            result = _describe(error)
        self.connection.send(result)

    def close(self) -> None:
        self.connection.close()
        self.command_end.close()


def _describe(error: BaseException) -> str:
    """Name the error, and the line of the user's function at which it was raised."""
    frames = traceback.extract_tb(error.__traceback__)[2:]  # Skip `score_next` and the scorer.
    return describe_failure(error, f"{frames[0].name}, line {frames[0].lineno}" if frames else "")

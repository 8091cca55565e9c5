"""Import the user's scoring function, and call it so that nothing it does costs a run."""

import copy
import inspect
import math
import numbers
import random
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from finetune.evaluate.questions import Question
from finetune.utils.errors import InputError, first_line
from finetune.utils.files import expand_path, read_text

MAX_SCORE = 1e100  # The squares of larger scores could overflow.


class ScoringError(Exception):
    """The user's function failed on one answer. The message says how."""


def load_function(file: str, name: str, key: str) -> Callable[[str, Question], float]:
    """Return a scorer that calls `name(answer, record)` from `file`. Errors name `key`.

    A function with a parameter named `reference` gets that too. Each call has its own copy of the
    record.
    """
    path = expand_path(file, key).absolute()
    function = getattr(_import(path, key), name, None)
    if not callable(function):
        raise InputError(f"{key}: {file} has no function {name}. Add def {name}(answer, record).")
    try:
        signature = inspect.signature(function)
        takes_reference = "reference" in list(signature.parameters)[2:]
        signature.bind("", {}, **({"reference": ""} if takes_reference else {}))
    except (TypeError, ValueError):
        raise InputError(
            f"{key}: {name} in {file} must take the answer and the record, as in "
            f"def {name}(answer, record)."
        ) from None

    def score(answer: str, question: Question) -> float:
        extra = {"reference": question.reference} if takes_reference else {}
        with _running_user_code(path):
            value = function(answer, copy.deepcopy(question.record), **extra)
            return _as_score(value)

    return score


def _import(path: Path, key: str) -> ModuleType:
    try:
        source = read_text(path)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    # Dataclasses and pickle look a module up by its name, which must hide no other module.
    module = ModuleType(f"finetune_metric_{path.stem.replace('.', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        with _running_user_code(path):
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except ScoringError as error:
        raise InputError(f"{key}: cannot import {path}: {error}. Mend it.") from None
    return module


@contextmanager
def _running_user_code(path: Path) -> Iterator[None]:
    """Turn any failure into a `ScoringError`, and keep the code from disturbing a run.

    It can import the files beside `path`. What it prints goes to standard error, as standard output
    may be JSON. The random generators on the CPU, from which training draws, are put back.
    """
    folder, state = str(path.parent), random.getstate()
    sys.path.append(folder)
    try:
        with redirect_stdout(sys.stderr), torch.random.fork_rng(devices=[]):
            yield
    except (KeyboardInterrupt, ScoringError):
        raise
    except BaseException as error:  # SystemExit too
        raise ScoringError(_describe(error, path)) from None
    finally:
        random.setstate(state)
        if folder in sys.path:
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(folder))


def _describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    kind, message = type(error).__name__, first_line(error)
    place = f" ({path.name}:{lines[-1]})" if lines else ""
    return (kind if message == kind else f"{kind}: {message}") + place


def _as_score(value: Any) -> float:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    if not (isinstance(value, numbers.Real | Decimal) and abs(float(value)) < MAX_SCORE):
        raise ScoringError(f"it returned {reprlib.repr(value)}, which is not a finite number")
    return float(value)

"""Import the user's scoring function, and call it so that nothing it does costs a run."""

import copy
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

import torch

from finetune.evaluate.questions import Question
from finetune.evaluate.user_function import ScoringError, as_scorer, describe_failure
from finetune.utils.errors import InputError
from finetune.utils.files import expand_path, read_text


def load_function(file: str, name: str, key: str) -> Callable[[str, Question], float]:
    """Return a scorer that calls `name(answer, record)` from `file`. Errors name `key`.

    Each call has its own copy of the record.
    """
    path = expand_path(file, key).absolute()
    function = getattr(_import(path, key), name, None)
    if not callable(function):
        raise InputError(f"{key}: {file} has no function {name}. Add def {name}(answer, record).")
    if not (scorer := as_scorer(function)):
        raise InputError(
            f"{key}: {name} in {file} must take the answer and the record, as in "
            f"def {name}(answer, record)."
        )

    def score(answer: str, question: Question) -> float:
        with _running_user_code(path):
            return scorer(answer, copy.deepcopy(question.record), question.reference)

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
    return describe_failure(error, f"{path.name}:{lines[-1]}" if lines else "")

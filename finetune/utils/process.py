"""Start work in a process of its own, and import quickly there."""

import atexit
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from finetune.utils.console import console_log
from finetune.utils.errors import RunError
from finetune.utils.signals import Signals

Result = TypeVar("Result")


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make a million objects that last. The collector need not scan them,
    now or in any later collection.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_thaw_if_watched)


def _thaw_if_watched() -> None:
    """From 3.9, Triton reports each of its objects that outlives Python. Freeing takes a second."""
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    if [int(part) for part in version.split(".")[:2]] >= [3, 9]:
        gc.unfreeze()


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    """Rivals get a process each, so that none inherits another's memory or compiled code."""
    with Signals(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_with_log, work, *arguments).result()
        except BrokenProcessPool:
            raise RunError(
                "a worker process was killed, most likely for lack of host memory."
            ) from None
        except KeyboardInterrupt:
            for child in multiprocessing.active_children():
                child.terminate()  # it saves first, and the pool waits for that
            raise


def _with_log(work: Callable[..., Result], *arguments: Any) -> Result:
    try:
        with console_log():
            return work(*arguments)
    finally:
        if (parent := multiprocessing.parent_process()) and not parent.is_alive():
            os._exit(1)  # or it would wait for more work for ever


VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def request_expandable_segments() -> bool:
    """Ask for one growing segment, in which freed blocks merge. The user's own setting wins."""
    if any(os.environ.get(variable) for variable in VARIABLES):
        return False
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return True

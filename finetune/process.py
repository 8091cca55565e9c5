"""Start work in a process whose allocator is still unset. This module does not import torch."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from finetune.config import Config
from finetune.console import console_log
from finetune.errors import RunError
from finetune.memory.settings import request_expandable_segments
from finetune.signals import Signals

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


def train(config: Config) -> dict[str, Any]:
    """Set the allocator up, run the job, and return its summary."""
    requested = config.memory.preallocate and request_expandable_segments()
    with Signals() as signals:
        with importing():
            from finetune.job import run_job

        return run_job(config, signals, requested)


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

"""Set a process up before it imports torch, and run work in a new process."""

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
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector from ever scanning the million objects that imports create."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Spend a second on freeing objects at exit only for Triton 3.9+, which reports leaks."""
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    if [int(part) for part in version.split(".")[:2]] >= [3, 9]:
        gc.unfreeze()


def in_new_process(work: Callable[..., Result], *arguments: Any) -> Result:
    """Run `work` in a spawned process, which inherits no GPU memory or compiled code."""
    with Signals(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_with_log, work, *arguments).result()
        except BrokenProcessPool:
            raise RunError(
                "a worker process was killed, most likely for lack of host memory."
            ) from None
        except KeyboardInterrupt:
            for child in multiprocessing.active_children():
                child.terminate()  # the child saves first, and the pool waits for it
            raise


def _with_log(work: Callable[..., Result], *arguments: Any) -> Result:
    try:
        with console_log():
            return work(*arguments)
    finally:
        if (parent := multiprocessing.parent_process()) and not parent.is_alive():
            os._exit(1)  # an orphaned worker would wait for more work for ever


def request_expandable_segments() -> bool:
    """Ask the CUDA allocator for expandable segments, or return False if the user set it up."""
    if any(os.environ.get(variable) for variable in ALLOCATOR_VARIABLES):
        return False
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return True

"""Map a function over a stream on all cores, in order and in bounded memory."""

import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from finetune.utils.errors import RunError
from finetune.utils.signals import stop_signals

Input = TypeVar("Input")
Output = TypeVar("Output")

MIN_INPUTS_FOR_WORKERS = 8  # with fewer, starting processes costs more than it saves
MAX_WORKERS = 64  # the one reading process cannot feed more

_work: Callable[[Any], Any]  # set in a worker


def usable_cores() -> int:
    """Count the cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def map_in_order(
    work: Callable[[Input], Output], inputs: Iterable[Input]
) -> Generator[Output, None, None]:
    """Yield `work(item)` for each input, in order.

    Workers are forked, as a new interpreter takes longer to start than most data takes to tokenize.
    Where forking is unsafe, this process does the work, and the tokenizer uses its own threads.
    """
    stream, count = iter(inputs), min(usable_cores(), MAX_WORKERS)
    first = list(islice(stream, MIN_INPUTS_FOR_WORKERS))
    if len(first) < MIN_INPUTS_FOR_WORKERS or count == 1 or sys.platform != "linux":
        yield from map(work, chain(first, stream))
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _init_worker, (work,))
    try:
        with warnings.catch_warnings():  # the workers use no lock of this process's threads
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            pending: deque[Future[Output]] = deque(pool.submit(_call, item) for item in first)
        for item in stream:
            pending.append(pool.submit(_call, item))
            if len(pending) > 3 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise RunError("a tokenizing process was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # or each full collection would copy the heap that is shared with the parent
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.set_wakeup_fd(-1)
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)

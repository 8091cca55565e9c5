"""End a rank that has been told to stop but is stuck, as in a collective that never completes.

Python runs no signal handler while the main thread is blocked in NCCL or Gloo, so a thread watches
it. A rank is stuck while its main thread stays at one instruction and nothing is being saved.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import NoReturn

from finetune.utils.errors import InputError
from finetune.utils.signals import POLL_S, Launcher, Signals, report_to_entrypoint

TIMEOUT_VARIABLE = "FINETUNE_STUCK_SECONDS"
DEFAULT_TIMEOUT_S = 45
ALARM_MARGIN_S = 15

_lock = threading.Lock()
_saving_threads = 0  # how many threads are inside `saving`
_alarm_is_set = False


def start() -> None:
    """Watch this process for the rest of its life, its exit handlers included."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT_S)
    if not (text.isdecimal() and len(text) < 8 and int(text)):
        raise InputError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a whole number of seconds from 1.")
    threading.Thread(target=_watch, args=(Launcher(), int(text)), daemon=True).start()


@contextmanager
def saving() -> Iterator[None]:
    """Mark work that may block for long but cannot deadlock, such as writing a checkpoint.

    The watchdog pauses for it only once training has begun: before that, a stop loses nothing.
    """
    global _saving_threads
    with _lock:
        _saving_threads += 1
        if _is_saving():
            _set_alarm(0)  # the work may hold the GIL, and so keep the watchdog from doing this
    try:
        yield
    finally:
        with _lock:
            _saving_threads -= 1


def _set_alarm(seconds: int) -> None:
    """Schedule SIGALRM, or cancel it with 0. It ends the process even if no thread can run."""
    global _alarm_is_set
    if seconds or _alarm_is_set:
        signal.alarm(seconds)
    _alarm_is_set = bool(seconds)


def _is_saving() -> bool:
    return bool(_saving_threads and Signals.latest and Signals.latest.is_deferred)


def _stop_signal(launcher: Launcher) -> int | None:
    received = Signals.latest.first_signal if Signals.latest else None
    return received or (signal.SIGTERM if launcher.has_gone() else None)


def _main_thread_position() -> tuple[CodeType | None, int]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (frame.f_code, frame.f_lasti) if frame else (None, 0)


def _watch(launcher: Launcher, timeout_s: int) -> None:
    position, deadline = None, math.inf
    while True:
        time.sleep(POLL_S)
        number = _stop_signal(launcher)
        if number and not Signals.latest:  # a command with nothing to save has lost its launcher
            os.kill(os.getpid(), signal.SIGTERM)
        with _lock:
            if not number or _is_saving():
                position, deadline = None, math.inf
                _set_alarm(0)
            elif (current := _main_thread_position()) != position:
                position, deadline = current, time.monotonic() + timeout_s
                _set_alarm(timeout_s + ALARM_MARGIN_S)
            elif time.monotonic() > deadline:
                _exit_without_saving(number, timeout_s)


def _exit_without_saving(number: int, timeout_s: int) -> NoReturn:
    report_to_entrypoint(128 + number)
    with suppress(OSError):  # not through the log, whose lock the main thread may hold
        os.write(
            2,
            f"\nprocess {os.environ.get('RANK', 0)} was told to stop, and has been stuck for "
            f"{timeout_s} s, so it exits without saving. The last whole checkpoint stays. If it "
            f"was only slow, raise {TIMEOUT_VARIABLE}.\n".encode(),
        )
    os._exit(128 + number)

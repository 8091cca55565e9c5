"""Handle SIGTERM, Ctrl-C, a closed terminal and the death of the launcher."""

import functools
import multiprocessing
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar, Self

import psutil

from finetune.utils.console import is_main_process
from finetune.utils.errors import Interrupted, Stop

ENTRYPOINT_VARIABLE = "FINETUNE_ENTRYPOINT"  # a folder with a file for each trainer's pid
ENTRYPOINT_PID_VARIABLE = "FINETUNE_ENTRYPOINT_PID"
CALLER_VARIABLE = "FINETUNE_CALLED"
# Set by the Python API, by `accelerate launch` and by torchrun.
_LAUNCHER_VARIABLES = (CALLER_VARIABLE, "ACCELERATE_DYNAMO_USE_FULLGRAPH", "TORCHELASTIC_RUN_ID")
POLL_S = 0.1
# One Ctrl-C can arrive twice: from the terminal, and passed on by a launcher.
DUPLICATE_WINDOW_S = 0.5


@functools.cache
def _first_parent(_pid: int) -> int:
    """Return the parent's pid as first seen. `_pid` gives a forked child its own cache entry."""
    return os.getppid()


def report_to_entrypoint(exit_status: int | None = None) -> None:
    """Register this process with the entry point, or at its end report its exit status there."""
    _first_parent(os.getpid())  # the launcher may die during the slow imports
    if folder := os.environ.get(ENTRYPOINT_VARIABLE):
        with suppress(OSError):
            text = "" if exit_status is None else str(exit_status)
            Path(folder, str(os.getpid())).write_text(text)


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Launcher:
    """The processes that this one must not outlive: its launcher, and the entry point."""

    def __init__(self) -> None:
        launched = multiprocessing.parent_process() or os.environ.keys() & _LAUNCHER_VARIABLES
        self._parent = _first_parent(os.getpid()) if launched else None
        self._entrypoint = None
        if pid := os.environ.get(ENTRYPOINT_PID_VARIABLE):
            with suppress(psutil.Error):
                ancestors = psutil.Process().parents()
                self._entrypoint = next((one for one in ancestors if str(one.pid) == pid), None)

    def has_gone(self) -> bool:
        if self._parent and os.getppid() != self._parent:
            return True
        try:
            return bool(self._entrypoint and self._entrypoint.status() == psutil.STATUS_ZOMBIE)
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)


class Signals(ExitStack):
    """A context in which a stop signal raises `Interrupted`, or after `defer` only sets `stop`.

    Python runs a handler only between two of the main thread's instructions, which a GPU or
    another rank can block for ever. So a separate thread listens for a second Ctrl-C.
    """

    latest: ClassVar["Signals | None"] = None  # the last to be entered, for the watchdog

    def __init__(self) -> None:
        super().__init__()
        self.first_signal: int | None = None  # set even while no handler can run
        self.stop: Stop | None = None
        self.started = time.monotonic()
        self._announce: Callable[[], None] | None = None
        self._launcher = Launcher()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self  # only the main thread can install handlers
        Signals.latest = self
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        listener = threading.Thread(target=self._listen, args=(reader,), daemon=True)
        listener.start()
        self.callback(os.close, reader)
        self.callback(listener.join)
        self.callback(os.close, writer)
        self.callback(os.write, writer, b"\0")
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in stop_signals():
            self.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def defer(self, announce: Callable[[], None]) -> None:
        """Have later signals only set `stop`, so that the run can save, and call `announce`."""
        self._announce = announce

    @property
    def is_deferred(self) -> bool:
        return self._announce is not None

    def _handle(self, number: int, _: object) -> None:
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        self.stop = self.stop or Stop(f"Stopped by {name}.", 128 + number)
        if not self._announce:
            raise Interrupted(self.stop.exit_status)

    def _listen(self, reader: int) -> None:
        received_at: dict[int, float] = {}
        while True:
            if not select.select([reader], [], [], POLL_S)[0]:
                self._stop_if_orphaned()
                continue
            if not (number := os.read(reader, 1)[0]):
                return
            now = time.monotonic()
            # torchrun passes a second Ctrl-C on as SIGTERM.
            is_ctrl_c = number == signal.SIGINT or (
                number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ
            )
            if is_ctrl_c and now - received_at.get(signal.SIGINT, now) > DUPLICATE_WINDOW_S:
                _notify("exiting at once; the last whole checkpoint stays")
                os._exit(128 + signal.SIGINT)
            if number not in stop_signals():
                continue
            self.first_signal = self.first_signal or number
            if self._announce and not received_at:
                self._announce()
                again = f"; Ctrl-C again, or kill -INT {os.getpid()}, exits at once"
                _notify("stopping after this step" + (again if number == signal.SIGINT else ""))
            received_at.setdefault(number, now)

    def _stop_if_orphaned(self) -> None:
        """Stop if the launcher died: with one process, Accelerate does not forward signals."""
        if not self.stop and self._launcher.has_gone():
            self.stop = Stop("Stopped, as the launcher has gone.", 128 + signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)


def _notify(text: str) -> None:
    """Write straight to standard error, as the main thread may hold the log's lock."""
    if is_main_process():
        with suppress(OSError):
            os.write(2, f"\n{text}\n".encode())

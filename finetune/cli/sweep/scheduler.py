"""Keep a run on each device until a sweep's runs have ended or a signal stops them."""

import logging
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from finetune.artifacts.report.overlay import describe_run
from finetune.cli.sweep.devices import Device
from finetune.cli.sweep.folder import SweepFolder
from finetune.cli.sweep.worker import Worker
from finetune.data.tokenize.workers import usable_cores
from finetune.utils.signals import POLL_S, Launcher, stop_signals

log = logging.getLogger(__name__)

PROGRESS_INTERVAL_S = 30


class Scheduler:
    """Starts each waiting run on the next idle device, and records how it ends.

    `flags` go to every `finetune train`. `publish` is called after a run ends, if others remain.
    """

    def __init__(
        self,
        folder: SweepFolder,
        devices: Sequence[Device],
        flags: Sequence[str],
        publish: Callable[[], None],
    ) -> None:
        self.signals: list[int] = []  # those received, in order
        self.exit_statuses: dict[str, int] = {}  # by the run's name
        self._folder, self._flags, self._publish = folder, flags, publish
        self._waiting = deque(t for t in folder.trials if t.result.status == "waiting")
        self._idle = deque(_share_cores(devices[: len(self._waiting)]))
        self._workers: list[Worker] = []
        self._launcher = Launcher()

    def run(self) -> None:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-")))
            for number in stop_signals():
                earlier = signal.signal(number, lambda number, _: self.signals.append(number))
                stack.callback(signal.signal, number, earlier)
            stack.callback(self._stop_workers)
            self._loop(scratch)

    def _loop(self, scratch: Path) -> None:
        forwarded, has_news, shown_at = 0, False, time.monotonic()
        while self._workers or (self._waiting and not self.signals):
            while self._waiting and self._idle and not self.signals:
                self._start(scratch)
            if has_news and not self.signals:
                self._publish()
            time.sleep(POLL_S)
            if not self.signals and self._launcher.has_gone():
                self.signals.append(signal.SIGTERM)
            for number in self.signals[forwarded:]:
                self._forward(number)
                forwarded += 1
            ended = [worker for worker in self._workers if worker.exit_status() is not None]
            for worker in ended:
                self._finish(worker)
            has_news = bool(ended)
            if time.monotonic() - shown_at > PROGRESS_INTERVAL_S:
                shown_at = time.monotonic()
                for worker in self._workers:
                    self._say(worker, worker.latest_line())

    def _start(self, scratch: Path) -> None:
        worker = Worker(self._waiting.popleft(), self._idle.popleft(), scratch, self._flags)
        self._workers.append(worker)
        self._say(worker, f"started on {worker.device.name}")

    def _finish(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self._idle.append(worker.device)
        self.exit_statuses[worker.trial.name] = worker.exit_status() or 0
        worker.trial.result = result = worker.result()
        self._folder.record(worker.trial)
        cells = describe_run(result.figures())
        figures = [f"{name} {cells[name]}" for name in ("score", "held-out loss") if cells[name]]
        details = result.error or (", ".join(figures) if result.status == "finished" else "")
        self._say(worker, f"{cells['status']}: {details}".removesuffix(": "))

    def _forward(self, number: int) -> None:
        again = "; Ctrl-C again exits at once" * (self.signals == [signal.SIGINT])
        log.info("sweep: stopping, once the runs have saved%s", again)
        for worker in self._workers:
            if worker.exit_status() is None:
                worker.process.send_signal(number)

    def _stop_workers(self) -> None:
        """Have any run that is left save and exit. There is one only if the sweep itself failed."""
        running = [worker.process for worker in self._workers if worker.exit_status() is None]
        for process in running:
            process.terminate()
        for process in running:
            process.wait()

    def _say(self, worker: Worker, text: str) -> None:
        names = [trial.name for trial in self._folder.trials]
        place = names.index(worker.trial.name) + 1
        log.info("[%d/%d] %s: %s", place, len(names), worker.trial.name, text)


def _share_cores(devices: Sequence[Device]) -> Sequence[Device]:
    """Divide the CPU's cores among simultaneous runs, each of which would otherwise take all."""
    if len(devices) < 2 or "OMP_NUM_THREADS" in os.environ:
        return devices
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // len(devices), 1))}
    return [device._replace(environment=device.environment | threads) for device in devices]

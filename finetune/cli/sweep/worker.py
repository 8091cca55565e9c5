"""Train one of a sweep's runs in a process of its own, and find out how it ended."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from finetune.artifacts.report.results import Result, read_result
from finetune.cli.sweep.devices import Device
from finetune.cli.sweep.folder import Trial
from finetune.config import to_yaml
from finetune.utils.errors import InputError
from finetune.utils.signals import CALLER_VARIABLE, ENTRYPOINT_VARIABLE

LOG_TAIL_BYTES = 8000  # enough to hold the error message
_STOP_STATUSES = [128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str], log: BinaryIO
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
    )


class Worker:
    """A running `finetune train`, whose output is appended to the run's log."""

    def __init__(self, trial: Trial, device: Device, scratch: Path, flags: Sequence[str]) -> None:
        self.trial, self.device = trial, device
        self._earlier_record = self._record_stamp()
        # The run gets the config as it was validated, whatever has become of the user's file. Keys
        # that the user left out stay out, as they may be taken from a starting adapter.
        config = scratch / f"{trial.name}.yaml"
        config.write_text(
            to_yaml(trial.config.model_dump(mode="json", exclude_unset=True)), "utf-8"
        )
        # CALLER_VARIABLE makes the run save and exit if the sweep is killed.
        environment = os.environ | device.environment | {CALLER_VARIABLE: "1"}
        environment.pop(ENTRYPOINT_VARIABLE, None)  # Signals reach the run through the sweep.
        arguments = ["-m", "finetune", "train", "--config", str(config), *flags]
        with trial.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = start_python(arguments, environment, log)

    def exit_status(self) -> int | None:
        """Return the status as a shell would give it, or None while the process runs."""
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code

    def latest_line(self) -> str:
        """Return the end of the log, which during training is the progress bar."""
        lines = self._log_tail().strip().splitlines()
        return lines[-1].strip() if lines else "starting"

    def result(self) -> Result:
        """Return the run's result, once its process has ended."""
        status, waiting = self.exit_status(), self.trial.result
        try:
            stored = read_result(waiting.folder, waiting.name)
        except (InputError, OSError) as error:
            return waiting._replace(status="failed", error=self._error() if status else str(error))
        if not status and stored:
            return stored
        # A run that was refused, or that ended before step 1, leaves any older result in place.
        result = stored if stored and self._record_stamp() != self._earlier_record else waiting
        if status in _STOP_STATUSES:
            return result._replace(status="stopped")
        kind = result.status if result.status in ("diverged", "parity_failed") else "failed"
        return result._replace(status=kind, error=self._error())

    def _record_stamp(self) -> tuple[int, int] | None:
        """Return a value that changes whenever run.json is replaced."""
        try:
            stat = (self.trial.result.folder / "run.json").stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _error(self) -> str:
        if self.exit_status() == 128 + signal.SIGKILL:
            return "it was killed, most likely for lack of host memory."
        *before, message = re.split(r"(?:^|[\r\n])error: ", self._log_tail())
        if before:
            return " ".join(message.split("\n")).strip()
        return f"it ended with status {self.exit_status()}: {self.latest_line()}"

    def _log_tail(self) -> str:
        try:
            with self.trial.log.open("rb") as log:
                log.seek(max(log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, self._log_start))
                return log.read().decode(errors="replace")
        except OSError:
            return ""

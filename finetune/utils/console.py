"""Show the log and progress bars on standard error."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from finetune.utils.text import printable, redact

# transformers imports torchao if it is installed, which warns of parts that we never use.
NOISY_LOGGERS = ("torchao", "torch.utils._pytree")
LOG_FILE_INTERVAL_S = 10  # between updates of a progress bar that is not on a terminal


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


class _SafeStream:
    """A stream that redacts secrets and survives a closed pipe: Ctrl-C ends `tee` before a save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._ignoring_errors(self._stream.write, redact(text))
        return len(text)

    def flush(self) -> None:
        self._ignoring_errors(self._stream.flush)

    def _ignoring_errors(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:  # Python's flush at exit would fail too, and change the exit status
            with suppress(io.UnsupportedOperation), open(os.devnull, "w") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())
        except OSError:
            pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def console_log() -> Iterator[None]:
    """Send rank 0's log and all prints to standard error, keeping standard output for reports."""
    stream = cast(TextIO, _SafeStream(sys.stderr))
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("finetune")
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    for name in NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with redirect_stderr(stream), redirect_stdout(stream):
            yield
    finally:
        logger.removeHandler(handler)


def _refresh_s() -> float:
    return 0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_S


def byte_bar(label: str, total: int) -> "tqdm[Any]":
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=_refresh_s())


class Progress(ExitStack):
    """The training progress bar: loss, tokens per second and time left."""

    def __init__(self, steps: int, done: int, shown: bool) -> None:
        super().__init__()
        self._bar = self.enter_context(
            tqdm(
                total=steps,
                initial=done,
                disable=not shown,
                bar_format="{n}/{total} |{bar:20}| {desc}{remaining} left",
                mininterval=_refresh_s(),
            )
        )
        if (logger := logging.getLogger("finetune")).handlers:
            self.enter_context(logging_redirect_tqdm([logger]))

    def advance(self, loss: float, tokens_per_s: float) -> None:
        self._bar.set_description_str(f"loss {loss:.4f}, {tokens_per_s:,.0f} tokens/s, ", False)
        self._bar.update()

"""Show the package's log on standard error."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, Self, TextIO, cast

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from finetune.utils.text import printable, redact

# transformers imports torchao if it is installed, which warns of parts that we never use.
NOISY = ("torchao", "torch.utils._pytree")


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


class _Stream:
    """It hides keys, and outlives its reader: Ctrl-C ends `tee` while the run has yet to save."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, redact(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:  # or Python's own last flush would fail, and change the exit status
            with suppress(io.UnsupportedOperation), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
        except OSError:
            pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def console_log() -> Iterator[None]:
    """Standard output goes there too, as it is kept for the report. Only the main process logs."""
    stream = cast(TextIO, _Stream(sys.stderr))
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("finetune")
    logger.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    logger.addHandler(handler)
    for name in NOISY:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with redirect_stderr(stream), redirect_stdout(stream):
            yield
    finally:
        logger.removeHandler(handler)


LOG_FILE_INTERVAL_S = 10


def _interval_s() -> float:
    return 0.2 if sys.stderr.isatty() else LOG_FILE_INTERVAL_S


def byte_bar(label: str, total: int) -> "tqdm[Any]":
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, mininterval=_interval_s())


class Progress(ExitStack):
    """Of training: loss, tokens a second and time left."""

    def __init__(self, steps: int, done: int, shown: bool) -> None:
        super().__init__()
        self._steps, self._done, self._shown = steps, done, shown

    def __enter__(self) -> Self:
        self._bar = self.enter_context(
            tqdm(
                total=self._steps,
                initial=self._done,
                disable=not self._shown,
                bar_format="{n}/{total} |{bar:20}| {desc}{remaining} left",
                mininterval=_interval_s(),
            )
        )
        if (logger := logging.getLogger("finetune")).handlers:
            self.enter_context(logging_redirect_tqdm([logger]))
        return self

    def advance(self, loss: float, tokens_per_s: float) -> None:
        self._bar.set_description_str(f"loss {loss:.4f}, {tokens_per_s:,.0f} tokens/s, ", False)
        self._bar.update()

"""Run a command in a new process, and relay its log and the caller's interrupts."""

import codecs
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from finetune.api.arguments import StrPath
from finetune.api.scoring import MetricServer
from finetune.utils.signals import CALLER_VARIABLE

LOG_TAIL_CHARACTERS = 8000  # enough to hold the error message

Names = Mapping[Path, str]  # what the caller calls each file that was written for the command


class Ended(NamedTuple):
    exit_status: int
    report: bytes
    log_tail: str


def in_callers_terms(text: str, names: Names) -> str:
    """Replace each file's path with its name, and `FILE:LINE` with an index, as in `data[3]`."""
    for path, name in names.items():
        # `join_names` cuts the middle out of a long path.
        folder = rf"{re.escape(str(path.parent))}/|{re.escape(str(path)[:25])}\.\.\.\S*?"
        pieces = re.split(
            rf"(?:{re.escape(name)}: )?(?:{folder}){re.escape(path.name)}(?::(\d+))?", text
        )
        pieces[1::2] = [f"{name}[{int(line) - 1}]" if line else name for line in pieces[1::2]]
        text = "".join(pieces)
    return text


def run_process(
    arguments: Sequence[StrPath], stdin: str, names: Names, metric: MetricServer | None
) -> Ended:
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as report:
        source.write(f"{stdin}\n".encode(errors="surrogatepass"))
        source.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-m", "finetune", *arguments, "--json"],
            stdin=source,
            stdout=report,
            stderr=subprocess.PIPE,
            pass_fds=[metric.command_end.fileno()] if metric else [],
            env=os.environ | {CALLER_VARIABLE: "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
        )
        with process, ExitStack() as stack:
            if metric:  # Close it before waiting for a command that may be waiting for a score.
                stack.callback(metric.close)
            log_tail = _relay(process, names, metric)
        report.seek(0)
        return Ended(process.returncode, report.read(), log_tail)


def _relay(process: "subprocess.Popen[bytes]", names: Names, metric: MetricServer | None) -> str:
    """Print the log, score answers and forward interrupts until the end. Return the log's tail."""
    assert process.stderr
    log = process.stderr.fileno()
    watched: list[Any] = [log, metric.connection] if metric else [log]
    decoder, log_tail, interrupted = codecs.getincrementaldecoder("utf-8")("replace"), "", False
    while True:
        try:
            if log not in wait([log] if interrupted else watched):
                assert metric
                metric.score_next()
            elif chunk := os.read(log, 2**16):
                text = in_callers_terms(decoder.decode(chunk), names)
                print(text, end="", file=sys.stderr, flush=True)
                log_tail = (log_tail + text)[-LOG_TAIL_CHARACTERS:]
            else:
                break
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return log_tail

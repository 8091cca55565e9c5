"""Train from Python, as in a notebook.

Each call runs its command in a process of its own. So the allocator is set up before CUDA starts,
whatever the caller has imported, and the GPU's memory is free again afterwards.
"""

import codecs
import json
import os
import re
import reprlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from finetune.artifacts.history import read_metrics
from finetune.artifacts.run_record import read_values
from finetune.config import apply_overrides, load_config, to_yaml
from finetune.utils.errors import InputError, ParityError, RunError
from finetune.utils.files import expand_path
from finetune.utils.signals import CALLER_VARIABLE

StrPath = str | os.PathLike[str]

KEPT_CHARACTERS = 8000  # of the log's end, which holds the error
_ERRORS = {kind.exit_status: kind for kind in (InputError, ParityError)}


@dataclass(frozen=True)
class Run:
    """A run's folder. `Run("runs/mine")` opens an earlier one."""

    folder: StrPath

    def __post_init__(self) -> None:
        _path(self.folder, "folder")

    @property
    def _folder(self) -> Path:
        return _path(self.folder, "folder")

    @property
    def summary(self) -> dict[str, Any]:
        """What `finetune train --json` prints: `status`, `eval_loss`, `parity` and more."""
        try:
            record = read_values(self._folder)
        except OSError:
            record = None
        if not record:
            raise InputError(f"{self.folder} has no whole run.json. Give a run's folder.")
        return record["summary"] or {"status": record["status"]}

    @property
    def model(self) -> Path:
        """The result: a transformers folder, or a PEFT adapter."""
        return self._folder / "model"

    @property
    def report(self) -> Path:
        return self._folder / "report.html"

    def metrics(self) -> list[dict[str, float | None]]:
        """One record a step."""
        return read_metrics(self._folder)

    def generate(
        self,
        prompt: str,
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        base_model: StrPath | None = None,
    ) -> str:
        """As `finetune generate`. Each call loads the model anew."""
        _require(prompt, str, "prompt", "a string")
        values = {
            "prompt": "-",
            "system": _require(system, str | None, "system", "a string or None"),
            "max-new-tokens": _require(max_new_tokens, Integral, "max_new_tokens", "an integer"),
            "temperature": _require(temperature, Real, "temperature", "a number"),
            "seed": _require(seed, Integral, "seed", "an integer"),
            "base-model": _base_model(base_model),
        }
        return _call("generate", self._folder.absolute(), *_options(values), typed=prompt)["answer"]

    def export(
        self,
        to: StrPath,
        *,
        merge: bool = False,
        best: bool = False,
        dtype: Literal["fp32", "bf16", "fp16"] | None = None,
        base_model: StrPath | None = None,
    ) -> Path:
        """As `finetune export`."""
        values = {
            "to": _path(to, "to"),
            "merge": _require(merge, bool, "merge", "True or False"),
            "best": _require(best, bool, "best", "True or False"),
            "dtype": _require(dtype, str | None, "dtype", '"fp32", "bf16", "fp16" or None'),
            "base-model": _base_model(base_model),
        }
        return Path(_call("export", self._folder.absolute(), *_options(values))["path"])


def train(config: StrPath | None = None, overrides: Mapping[str, Any] | None = None) -> Run:
    """As `finetune train --config CONFIG`, with values under dotted keys on top.

    An interrupt saves a checkpoint, and the same call then resumes. A failure raises `RunError`,
    or one of its kinds `InputError` and `ParityError`.
    """
    _require(overrides, Mapping | None, "overrides", "a dict such as {'train.lr': 2e-5}")
    values = {
        _require(key, str, "a key of overrides", "a string"): _plain(value)
        for key, value in (overrides or {}).items()
    }
    if config is None or config == "":
        settings = apply_overrides(values)
    else:
        settings = load_config(str(_path(config, "config")), values=values)
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        path = Path(scratch, "config.yaml")
        path.write_text(to_yaml(settings.model_dump(mode="json")), encoding="utf-8")
        _call("train", "--config", path)
    return Run(Path(settings.output).expanduser().absolute())


def _require(value: Any, kind: Any, name: str, wanted: str) -> Any:
    """Return `value` if it is a `kind`. True and False do not count as numbers."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise InputError(f"{name} cannot be {reprlib.repr(value)}. Give {wanted}.")
    return value


def _path(value: Any, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return expand_path(_require(text, str, name, "a string or a Path"), name)


def _base_model(value: StrPath | None) -> Path | None:
    return None if value is None else _path(value, "base_model")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _options(values: Mapping[str, Any]) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in values.items()
        if value is not None and value is not False
    ]


def _call(*arguments: StrPath, typed: str = "") -> dict[str, Any]:
    """`typed` is the command's standard input."""
    if any("\0" in str(argument) for argument in arguments):
        raise InputError("an argument holds a NUL character. Remove it.")
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as report:
        given.write(f"{typed}\n".encode(errors="surrogatepass"))
        given.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "finetune", *arguments, "--json"],
            stdin=given,
            stdout=report,
            stderr=subprocess.PIPE,
            env=os.environ | {CALLER_VARIABLE: "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
        ) as process:
            log_end = _relay(process)
        if process.returncode:
            *before, message = re.split(r"(?:^|[\r\n])(?:finetune \w+: )?error: ", log_end)
            ending = f"{arguments[0]} ended with status {process.returncode}. See its log."
            raise _ERRORS.get(process.returncode, RunError)(message.strip() if before else ending)
        report.seek(0)
        return json.load(report)


def _relay(process: "subprocess.Popen[bytes]") -> str:
    """Show its log, and pass interrupts on. Returns the log's end."""
    assert process.stderr
    decoder, log_end, interrupted = codecs.getincrementaldecoder("utf-8")("replace"), "", False
    while True:
        try:
            if not (chunk := os.read(process.stderr.fileno(), 2**16)):
                break
            print(text := decoder.decode(chunk), end="", file=sys.stderr, flush=True)
            log_end = (log_end + text)[-KEPT_CHARACTERS:]
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return log_end

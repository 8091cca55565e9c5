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
from contextlib import suppress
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

LOG_TAIL_CHARACTERS = 8000  # enough to hold the error message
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
        """Return what `finetune train --json` prints: `status`, `eval_loss`, `parity` and more."""
        with suppress(OSError):
            if record := read_values(self._folder):
                return record["summary"] or {"status": record["status"]}
        raise InputError(f"{self.folder} has no whole run.json. Give a run's folder.")

    @property
    def model(self) -> Path:
        """Return the path of the trained model: a transformers folder, or a PEFT adapter."""
        return self._folder / "model"

    @property
    def report(self) -> Path:
        return self._folder / "report.html"

    def metrics(self) -> list[dict[str, float | None]]:
        """Return the metrics of each step."""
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
        """Return the model's answer, as `finetune generate` does. Each call loads the model."""
        _require(prompt, str, "prompt", "a string")
        values = {
            "prompt": "-",
            "system": _require(system, str | None, "system", "a string or None"),
            "max-new-tokens": _require(max_new_tokens, Integral, "max_new_tokens", "an integer"),
            "temperature": _require(temperature, Real, "temperature", "a number"),
            "seed": _require(seed, Integral, "seed", "an integer"),
        }
        return self._command("generate", values, base_model, stdin=prompt)["answer"]

    def export(
        self,
        to: StrPath,
        *,
        merge: bool = False,
        best: bool = False,
        dtype: Literal["fp32", "bf16", "fp16"] | None = None,
        base_model: StrPath | None = None,
    ) -> Path:
        """Export the model, as `finetune export` does, and return its path."""
        values = {
            "to": _path(to, "to"),
            "merge": _require(merge, bool, "merge", "True or False"),
            "best": _require(best, bool, "best", "True or False"),
            "dtype": _require(dtype, str | None, "dtype", '"fp32", "bf16", "fp16" or None'),
        }
        return Path(self._command("export", values, base_model)["path"])

    def _command(
        self, command: str, values: dict[str, Any], base_model: StrPath | None, stdin: str = ""
    ) -> dict[str, Any]:
        if base_model is not None:
            values["base-model"] = _path(base_model, "base_model")
        flags = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in values.items()
            if value is not None and value is not False
        ]
        return _run_command(command, self._folder.absolute(), *flags, stdin=stdin)


def train(
    config: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    base_model: StrPath | None = None,
) -> Run:
    """Run `finetune train --config CONFIG`, with `overrides` set under their dotted keys.

    An interrupt saves a checkpoint, and the same call then resumes. A failure raises `RunError`,
    or its subclasses `InputError` and `ParityError`. `base_model` is where the base of a starting
    adapter is now.
    """
    _require(overrides, Mapping | None, "overrides", "a dict such as {'train.lr': 2e-5}")
    values = {
        _require(key, str, "a key of overrides", "a string"): _paths_to_text(value)
        for key, value in (overrides or {}).items()
    }
    if config is None or config == "":
        settings = apply_overrides(values)
    else:
        settings = load_config(str(_path(config, "config")), values=values)
    flags = [] if base_model is None else [f"--base-model={_path(base_model, 'base_model')}"]
    # The keys of these sections that the caller has not set may be taken from a starting adapter.
    given = settings.model_dump(mode="json", include={"model", "lora"}, exclude_unset=True)
    document = settings.model_dump(mode="json", exclude={"model", "lora"}) | given
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        path = Path(scratch, "config.yaml")
        path.write_text(to_yaml(document), encoding="utf-8")
        _run_command("train", "--config", path, *flags)
    return Run(Path(settings.output).expanduser().absolute())


def _require(value: Any, kind: Any, name: str, expected: str) -> Any:
    """Return `value` if it is a `kind`. True and False do not count as numbers."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise InputError(f"{name} cannot be {reprlib.repr(value)}. Give {expected}.")
    return value


def _path(value: Any, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return expand_path(_require(text, str, name, "a string or a Path"), name)


def _paths_to_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_paths_to_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run_command(*arguments: StrPath, stdin: str = "") -> dict[str, Any]:
    """Run a command in a new process, and return its JSON report or raise its error."""
    if any("\0" in str(argument) for argument in arguments):
        raise InputError("an argument holds a NUL character. Remove it.")
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as report:
        source.write(f"{stdin}\n".encode(errors="surrogatepass"))
        source.seek(0)
        with subprocess.Popen(
            [sys.executable, "-m", "finetune", *arguments, "--json"],
            stdin=source,
            stdout=report,
            stderr=subprocess.PIPE,
            env=os.environ | {CALLER_VARIABLE: "1", "PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
        ) as process:
            log_tail = _relay_log(process)
        if process.returncode:
            *before, message = re.split(r"(?:^|[\r\n])(?:finetune \w+: )?error: ", log_tail)
            ending = f"{arguments[0]} ended with status {process.returncode}. See its log."
            raise _ERRORS.get(process.returncode, RunError)(message.strip() if before else ending)
        report.seek(0)
        return json.load(report)


def _relay_log(process: "subprocess.Popen[bytes]") -> str:
    """Print the process's log and forward interrupts until it ends. Return the log's tail."""
    assert process.stderr
    decoder, log_tail, interrupted = codecs.getincrementaldecoder("utf-8")("replace"), "", False
    while True:
        try:
            if not (chunk := os.read(process.stderr.fileno(), 2**16)):
                break
            print(text := decoder.decode(chunk), end="", file=sys.stderr, flush=True)
            log_tail = (log_tail + text)[-LOG_TAIL_CHARACTERS:]
        except KeyboardInterrupt:
            interrupted = True
            process.send_signal(signal.SIGINT)
    if interrupted:
        raise KeyboardInterrupt
    return log_tail

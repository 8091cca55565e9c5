"""Train from Python, as in a notebook.

Each call runs its command in a process of its own. So the allocator is set up before CUDA starts,
whatever the caller has imported, and the GPU's memory is free again afterwards.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, overload

from finetune.api.arguments import (
    StrPath,
    as_flags,
    as_overrides,
    as_path,
    as_settings,
    require,
)
from finetune.api.process import Names, in_callers_terms, run_process
from finetune.api.records import is_table
from finetune.api.scoring import MetricServer
from finetune.api.sources import FOLDER, SOURCE_KEYS, saved_in, separate, separate_all, with_files
from finetune.artifacts.history import read_metrics
from finetune.artifacts.ownership import RUN_FILES, require_separate_output
from finetune.artifacts.run_record import read_values
from finetune.config import apply_overrides, load_config, to_yaml
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError, ParityError, RunError
from finetune.utils.text import to_jsonl

Precision = Literal["auto", "fp32", "bf16", "fp16"]

_ERRORS = {kind.exit_status: kind for kind in (InputError, ParityError)}


@dataclass(frozen=True)
class Run:
    """A run's folder. `Run("runs/mine")` opens an earlier one. It also serves as a path."""

    folder: StrPath

    def __post_init__(self) -> None:
        as_path(self.folder, "folder")

    def __fspath__(self) -> str:
        return str(self._folder)

    @property
    def _folder(self) -> Path:
        return as_path(self.folder, "folder")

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

    @overload
    def generate(  # type: ignore[overload-overlap]  # A string is an iterable of strings too.
        self,
        prompt: str,
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        precision: Precision = "auto",
        base_model: StrPath | None = None,
    ) -> str: ...

    @overload
    def generate(
        self,
        prompt: Iterable[str],
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        precision: Precision = "auto",
        base_model: StrPath | None = None,
    ) -> list[str]: ...

    def generate(
        self,
        prompt: str | Iterable[str],
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        precision: Precision = "auto",
        base_model: StrPath | None = None,
    ) -> str | list[str]:
        """Return the answer to a prompt, or the answers to many, as `finetune generate` does.

        Each call loads the model once, so pass many prompts together.
        """
        options = {
            "system": require(system, str | None, "system", "a string or None"),
            "max-new-tokens": require(max_new_tokens, Integral, "max_new_tokens", "an integer"),
            "temperature": require(temperature, Real, "temperature", "a number"),
            "seed": require(seed, Integral, "seed", "an integer"),
            "precision": _precision(precision),
        }
        command = self._command_line("generate", options, base_model)
        if isinstance(prompt, str):
            return _run_command(*command, "--prompt=-", stdin=prompt)["answer"]
        if not (prompts := _prompts(prompt)):
            return []
        with _scratch_folder() as scratch:
            path = scratch / "prompts.jsonl"
            path.write_text("".join(f"{json.dumps(text)}\n" for text in prompts))
            report = _run_command(*command, f"--prompts={path}", names={path: "prompt"})
        return [entry["answer"] for entry in report["answers"]]

    def evaluate(
        self,
        data: Any = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        metric: str | Callable[..., Any] | None = None,
        base: bool = False,
        answers: StrPath | None = None,
        max_examples: int | None = None,
        max_new_tokens: int | None = None,
        precision: Precision = "auto",
        base_model: StrPath | None = None,
    ) -> dict[str, Any]:
        """Score the model's answers, and return the report of `finetune eval` with its `answers`.

        `data` is a path, a Hub name or data in memory, and by default the run's held-out examples.
        A `metric` that is a function of the answer and the record is called in this process.
        """
        integer = "an integer or None"
        options = {
            "metric": require(metric, str | Callable | None, "metric", "a name or a function"),
            "base": require(base, bool, "base", "True or False"),
            "max-examples": require(max_examples, Integral | None, "max_examples", integer),
            "max-new-tokens": require(max_new_tokens, Integral | None, "max_new_tokens", integer),
            "precision": _precision(precision),
        }
        values, in_memory = separate_all(as_settings(overrides))
        given, found = separate(data, "data")
        require(given, str | None, "data", "one path or Hub name, or records")
        with _scratch_folder() as scratch, ExitStack() as stack:
            files = stack.enter_context(saved_in(scratch, [*in_memory, *found]))
            names = {file: source.name for source, file in files}
            options["data"] = with_files({"data": given}, files)["data"]
            server = None
            if callable(metric):
                server = stack.enter_context(closing(MetricServer(metric, scratch)))
                options["metric"], names[Path(server.option)] = server.option, server.name
            path = scratch / "answers.jsonl" if answers is None else as_path(answers, "answers")
            command = self._command_line("eval", options | {"answers": path}, base_model)
            keys = as_overrides(with_files(values, files))
            report = _run_command(*command, *keys, names=names, metric=server)
            lines = list(map(json.loads, path.read_bytes().splitlines()))
        report = _renamed(report | {"answers": lines}, names)
        if answers is not None and files:  # The file names records by a path that is gone.
            replace_text(path.resolve(), to_jsonl(report["answers"]))
        return report

    def export(
        self,
        to: StrPath,
        *,
        merge: bool = False,
        best: bool = False,
        ollama: bool = False,
        dtype: Literal["fp32", "bf16", "fp16"] | None = None,
        base_model: StrPath | None = None,
    ) -> Path:
        """Export the model, as `finetune export` does, and return its path."""
        options = {
            "to": as_path(to, "to"),
            "merge": require(merge, bool, "merge", "True or False"),
            "best": require(best, bool, "best", "True or False"),
            "ollama": require(ollama, bool, "ollama", "True or False"),
            "dtype": require(dtype, str | None, "dtype", '"fp32", "bf16", "fp16" or None'),
        }
        return Path(_run_command(*self._command_line("export", options, base_model))["path"])

    def _command_line(
        self, command: str, options: dict[str, Any], base_model: StrPath | None
    ) -> list[str]:
        return [command, str(self._folder.absolute()), *as_flags(options), *_base_flag(base_model)]


def train(
    config: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    base_model: StrPath | None = None,
) -> Run:
    """Run `finetune train --config CONFIG`, with `overrides` set under their dotted keys.

    `data.train` and `data.eval` may be a list of records, a `datasets.Dataset` or a DataFrame,
    which are saved in the run's folder. An interrupt saves a checkpoint, and the same call then
    resumes. A failure raises `RunError`, or its subclasses `InputError` and `ParityError`.
    `base_model` is where the base of a starting adapter is now.
    """
    values, in_memory = separate_all(as_settings(overrides))
    if config is None or (isinstance(config, str) and not config):
        settings = apply_overrides(values)
    else:
        settings = load_config(str(as_path(config, "config")), values=values)
    flags, output = _base_flag(base_model), Path(settings.output).expanduser().absolute()
    if in_memory:  # The command checks this too, but only after the records have been written.
        written = [f"{FOLDER}/{source.file_name()}" for source in in_memory]
        require_separate_output(settings, (*RUN_FILES, *written))
    # The keys of these sections that the caller has not set may be taken from a starting adapter.
    given = settings.model_dump(mode="json", include={"model", "lora"}, exclude_unset=True)
    document = settings.model_dump(mode="json", exclude={"model", "lora"}) | given
    with _scratch_folder() as scratch, saved_in(output, in_memory) as files:
        sources = {key: document["data"][key.removeprefix("data.")] for key in SOURCE_KEYS}
        for key, listed in with_files(sources, files).items():
            document["data"][key.removeprefix("data.")] = listed
        (path := scratch / "config.yaml").write_text(to_yaml(document), encoding="utf-8")
        names = {file: source.name for source, file in files}
        _run_command("train", "--config", path, *flags, names=names)
    return Run(output)


def _prompts(prompts: Any) -> list[str]:
    is_ordered = isinstance(prompts, Iterable) and not isinstance(prompts, Mapping | Set | bytes)
    if not is_ordered or is_table(prompts):
        require(prompts, str, "prompt", "a string, or a list or a column of strings")
    return [require(text, str, f"prompt[{i}]", "a string") for i, text in enumerate(prompts)]


def _renamed(value: Any, names: Names) -> Any:
    """Return a report in which the caller's own names stand for the temporary files."""
    if isinstance(value, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return in_callers_terms(value, names) if isinstance(value, str) else value


def _precision(precision: Any) -> str:
    return require(precision, str, "precision", '"auto", "fp32", "bf16" or "fp16"')


def _base_flag(base_model: StrPath | None) -> list[str]:
    return [] if base_model is None else [f"--base-model={as_path(base_model, 'base_model')}"]


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="finetune-") as folder:
        yield Path(folder)


def _run_command(
    *arguments: StrPath,
    stdin: str = "",
    names: Names | None = None,
    metric: MetricServer | None = None,
) -> dict[str, Any]:
    """Run a command in a new process, and return its JSON report or raise its error."""
    if any("\0" in str(argument) for argument in arguments):
        raise InputError("an argument holds a NUL character. Remove it.")
    status, report, log_tail = run_process(arguments, stdin, names or {}, metric)
    if status:
        *before, message = re.split(r"(?:^|[\r\n])(?:finetune \w+: )?error: ", log_tail)
        ending = f"{arguments[0]} ended with status {status}. See its log."
        raise _ERRORS.get(status, RunError)(message.strip() if before else ending)
    return json.loads(report)

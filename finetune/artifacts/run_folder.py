"""Lock a run's output folder and write its files, never overwriting an earlier run's result."""

import logging
import os
import re
import secrets
import shutil
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from finetune.artifacts.checkpoint.store import Checkpoint, CheckpointStore
from finetune.artifacts.export import provenance
from finetune.artifacts.export.integrity import find_damage
from finetune.artifacts.history import History, MetricsFile
from finetune.artifacts.ownership import is_foreign
from finetune.artifacts.run_record import RunRecord, read_record, stored_config, write_record
from finetune.config import Config, to_yaml
from finetune.config.schema import METRICS
from finetune.data.chat.selection import is_template_path
from finetune.data.io.sources import is_hub_name
from finetune.distributed import Group
from finetune.utils import durable
from finetune.utils.errors import InputError
from finetune.utils.text import to_jsonl

log = logging.getLogger(__name__)

STOPPING_WAIT_S = 1800
_OUTPUT_FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl", "report.html")
# A run with format-1 checkpoints could leave only these files in a half-written model folder.
_FORMAT_1_MODEL_FILE = re.compile(
    r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?)|\.tmp\w{6}"
    r"|(generation_config|tokenizer|tokenizer_config|finetune)\.json|README\.md"
    r"|chat_template\.jinja|additional_chat_templates"
)


class RunFolder(ExitStack):
    """A run's output folder, locked while entered. Only the main process enters and writes."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.path = Path(config.output).expanduser().absolute()
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self.checkpoints = CheckpointStore(self.path / "checkpoints")
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self.settings = resolved_settings(config)
        self.config = stored_config(self.settings, self.path)
        self._stopping = self.path / ".stopping"

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if is_foreign(self._stopping):
                raise self.refusal(f"already holds {self._stopping.name}")
            if must_wait := self._stopping.exists():
                log.info("output: waiting for the run in %s to save and exit", self.path)
            self.enter_context(FileLock(self.path / ".lock", STOPPING_WAIT_S if must_wait else 0))
            self._stopping.unlink(missing_ok=True)
        except Timeout:
            raise self.refusal("is in use by another run", "Stop that run, or pass") from None
        except OSError as error:
            raise self.refusal(f"cannot be written ({error.strerror})") from None
        self.callback(self._stopping.unlink, missing_ok=True)
        return self

    def announce_stop(self) -> None:
        """Make the next run wait for the lock, as a launcher may exit while its trainer saves."""
        with suppress(OSError):
            self._stopping.touch()

    def require_shared(self, group: Group) -> None:
        """Raise an InputError unless every rank sees a file that the main process writes here."""
        if group.world_size == 1:
            return
        probe = self.path / f".probe-{group.all_gather(secrets.token_hex(8))[0]}"
        group.on_main(probe.touch)
        seen = group.all_gather(probe.exists())
        group.on_main(probe.unlink)
        if not all(seen):
            raise InputError(
                f"output: process {seen.index(False)} does not see the main process's {self.path}. "
                "Choose a folder on a file system that all machines share."
            ).shared()

    def require_no_user_files(
        self, record: RunRecord | None, checkpoint: Checkpoint | None, steps: int
    ) -> None:
        """Refuse the folder if a run that ends at `steps` would overwrite any of a user's files."""
        if record or checkpoint:
            names = ["metrics.jsonl", "report.html"]
            names += ["samples.jsonl"] * bool(self.config.eval.prompts)
            taken = [name for name in names if is_foreign(self.path / name)]
            if os.path.lexists(self.model) and not (self.model / provenance.FILE).is_file():
                taken.append("model")
        else:
            names = [*_OUTPUT_FILES, "model", "checkpoints"]
            taken = [name for name in names if os.path.lexists(self.path / name)]
        done = checkpoint.state.history.step if checkpoint else 0
        ahead = [step for step in self.checkpoints.foreign_steps() if done < step <= steps]
        if taken := [*taken, *(f"checkpoints/step-{step}" for step in ahead)]:
            raise self.refusal(f"already holds {taken[0]}", "Move that away, or pass")

    def holds_model_of(self, history: History) -> bool:
        """Return True if `model/` is intact, and is what the run saved at the end of `history`."""
        try:
            saved = provenance.read_provenance(self.model)
        except InputError:
            return False
        if not saved or saved.dtype or saved.kind == "merged model" or saved.step != history.step:
            return False
        return saved.agrees_with(history.eval_losses()) and not find_damage(self.model, saved)

    def set_model_aside(self) -> None:
        """Rename `model/` to `model-step-N` if finetune wrote it. A user's folder is left alone."""
        if not (self.model / provenance.FILE).is_file():
            return
        name = "model-damaged"
        with suppress(InputError):
            if saved := provenance.read_provenance(self.model):
                name = f"model-step-{saved.step}"
        kept = self.model.rename(durable.unused_path(self.path / name))
        log.info("output: the earlier model is now %s", kept)

    def locate(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Add the model's and report's paths to `summary`. They are not stored, as folders move."""
        paths = {"model": self.model, "report": self.report}
        return summary | {name: str(path) for name, path in paths.items() if path.exists()}

    def begin(self, identity: dict[str, Any], checkpoint: Checkpoint | None, steps: int) -> None:
        """Reset the folder to its state at `checkpoint`, for a run that ends at `steps`."""
        self._identity = identity
        history = checkpoint.state.history if checkpoint else History()
        with durable.writing(self.path):
            leftovers = [
                durable.partial_path(self.path / name) for name in (*_OUTPUT_FILES, "model")
            ]
            if checkpoint and checkpoint.version == 1:
                leftovers += self._format_1_leftovers()
            if not checkpoint:
                self._archive_earlier_attempt()
            elif history.step < steps or not self.holds_model_of(history):
                self.set_model_aside()
            self.checkpoints.clear_after(history.step)
            for path in leftovers:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        self.write_record("started")
        settings = to_yaml(self.settings | {"output": str(self.path)})
        self._write_unless_foreign("config.yaml", settings, "run.json has the settings")
        self.metrics.start(history.records)
        self.write_samples(history)

    def write_samples(self, history: History) -> None:
        if history.samples:
            self._write_unless_foreign("samples.jsonl", to_jsonl(history.samples), "see the report")

    def write_record(self, status: str, summary: dict[str, Any] | None = None) -> None:
        write_record(self.path, status, summary, self.settings, self._identity)

    def refusal(self, reason: str, fix: str = "Pass") -> InputError:
        return InputError(f"output: {self.path} {reason}. {fix} output=ANOTHER_FOLDER.")

    def _write_unless_foreign(self, name: str, text: str, hint: str) -> None:
        if is_foreign(path := self.path / name):
            log.warning("output: %s is yours and stays as it is; %s", path, hint)
        else:
            durable.replace_text(path, text)

    def _format_1_leftovers(self) -> list[Path]:
        """Return the `.partial` files that a killed run with format-1 checkpoints was writing.

        A user's files can have such names too. So they count only if the run never ended, and a
        model folder only if it holds nothing but model files.
        """
        record = read_record(self.path)
        if not record or record.status != "started":
            return []
        files = [
            self.path / f"{name}{durable.OLD_PARTIAL_SUFFIX}"
            for name in (*_OUTPUT_FILES, "run.json")
        ]
        leftovers = [path for path in files if path.is_file() and not is_foreign(path, path.stem)]
        model = self.path / f"model{durable.OLD_PARTIAL_SUFFIX}"
        is_folder = model.is_dir() and not model.is_symlink() and not self.model.exists()
        if is_folder and all(_FORMAT_1_MODEL_FILE.fullmatch(path.name) for path in model.iterdir()):
            leftovers.append(model)
        return leftovers

    def _archive_earlier_attempt(self) -> None:
        files = [self.path / name for name in _OUTPUT_FILES]
        earlier = [path for path in files if path.exists() and not is_foreign(path)]
        if earlier := [*earlier, *[self.model] * self.model.exists(), *self._format_1_leftovers()]:
            candidates = (self.path / f"attempt-{number}" for number in count(1))
            aside = next(path for path in candidates if not os.path.lexists(path))
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            log.warning("output: no checkpoint, so starting anew; earlier records are in %s", aside)


def resolved_settings(config: Config) -> dict[str, Any]:
    """Return every setting but `output` as JSON values, with local paths made absolute."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    values = config.model_dump(mode="json", exclude={"output"})
    for key, sources in (("train", config.data.train), ("eval", config.data.eval or [])):
        for index, source in enumerate(sources):
            if not is_hub_name(source.path):
                moved = source.model_copy(update={"path": absolute(source.path)})
                values["data"][key][index] = moved.model_dump(mode="json")
    if is_template_path(config.data.chat_template):
        values["data"]["chat_template"] = absolute(config.data.chat_template)
    if (metric := config.eval.metric) and metric not in METRICS:
        values["eval"]["metric"] = absolute(metric)  # FILE.py:function
    for section, key in (("model", "name"), ("model", "adapter"), ("distill", "teacher")):
        if (name := values[section][key]) and Path(name).expanduser().is_dir():
            values[section][key] = absolute(name)
    return values

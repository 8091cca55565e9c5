"""A sweep's output folder, whose sweep.json says which subfolder holds which combination."""

import glob
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError
from xxhash import xxh3_64_hexdigest

from finetune.artifacts.ownership import is_foreign, require_separate_output
from finetune.artifacts.report.overlay import require_overlay_or_nothing
from finetune.artifacts.report.results import Result, format_setting, read_result
from finetune.cli.sweep.grid import Combination, metric_file
from finetune.config import Config
from finetune.config.schema import dotted_values
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError
from finetune.utils.text import to_json

FORMAT_VERSION = 1
STATE, REPORT, LOGS = "sweep.json", "report.html", "logs"
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 40, 160  # in a run's name
_NO_EFFECT = ("output", "train.max_minutes", "wandb.")  # on a run that has ended


class Entry(BaseModel):
    settings: dict[str, Any]
    config_digest: str
    ended_with: str | None = None  # the `Trial.fingerprint` with which it finished or diverged
    error: str | None = None


class State(BaseModel):
    version: int = FORMAT_VERSION
    wandb_group: str
    runs: dict[str, Entry] = {}  # by name, also those of earlier grids


@dataclass
class Trial:
    """A combination with its place in the folder, and what is known of its run."""

    settings: dict[str, Any]
    fingerprint: str  # of the config, and of the sizes and times of its local files
    log: Path
    result: Result
    config: Config

    @property
    def name(self) -> str:
        return self.result.name


class SweepFolder(ExitStack):
    """The folder, locked while entered. Nothing is written before every combination is checked."""

    def __init__(self, combinations: Sequence[Combination]) -> None:
        super().__init__()
        self._combinations = combinations
        self.path = Path(combinations[0].config.output).expanduser().absolute()
        self.report = self.path / REPORT
        self.trials: list[Trial] = []

    def __enter__(self) -> Self:
        try:
            self._plan()
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.path / ".lock", 0))
            self._plan()  # again, as another sweep may have ended before the lock was taken
            self._save()
            (self.path / LOGS).mkdir(exist_ok=True)
        except Timeout:
            raise self._refusal("is in use by another sweep") from None
        except OSError as error:
            raise self._refusal(f"cannot be written ({error.strerror})") from None
        return self

    def record(self, trial: Trial) -> None:
        """Store how a run ended, so that one that finished or diverged is not started again."""
        entry, result = self._state.runs[trial.name], trial.result
        entry.ended_with = trial.fingerprint if result.status in ("finished", "diverged") else None
        entry.error = result.error
        self._save()

    def _plan(self) -> None:
        self._state = self._read_state()
        named = self._combinations[0].config.wandb.group or os.environ.get("WANDB_RUN_GROUP")
        self.group = named or self._state.wandb_group
        names = self._assign_names()
        self.trials = list(map(self._make_trial, self._combinations, names))

    def _read_state(self) -> State:
        if (self.path / "run.json").exists():
            raise self._refusal("holds a run, and a sweep needs a folder of its own")
        require_overlay_or_nothing(self.report, "output", "Pass output=ANOTHER_FOLDER.")
        if is_foreign(path := self.path / STATE):
            raise self._refusal(f"already holds a {STATE} that is not a sweep's")
        if not path.exists():
            if taken := [name for name in (LOGS, REPORT) if os.path.lexists(self.path / name)]:
                raise self._refusal(f"already holds {taken[0]}")
            return State(wandb_group=f"{self.path.name[:64]}-{secrets.token_hex(4)}")
        try:
            state = State.model_validate_json(path.read_bytes())
        except ValidationError:
            raise self._refusal(f"has a damaged {STATE}") from None
        if state.version > FORMAT_VERSION:
            raise self._refusal("was written by a newer version of finetune")
        if not all(re.fullmatch(r"[\w.=,+-]*=[\w.=,+-]*", name) for name in state.runs):
            raise self._refusal(f"has a damaged {STATE}")
        return state

    def _assign_names(self) -> list[str]:
        """Give each combination the folder of its config, or else of its grid values, or a new one.

        So a run is kept when the grid gains a key, at the value that the run had for that key.
        """
        earlier = dict(self._state.runs)
        names: dict[int, str] = {}
        for field in ("config_digest", "settings"):
            for index, (settings, config) in enumerate(self._combinations):
                wanted = settings if field == "settings" else _digest(config)
                matches = (name for name, e in earlier.items() if getattr(e, field) == wanted)
                if index not in names and (name := next(matches, None)):
                    names[index] = name
                    del earlier[name]
        for index, (settings, _) in enumerate(self._combinations):
            if index not in names:
                # Some file systems do not tell upper case from lower.
                taken = {name.lower() for name in (*self._state.runs, *names.values())}
                stem = folder_name(settings)
                candidates = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
                names[index] = next(name for name in candidates if name.lower() not in taken)
        return [names[index] for index in range(len(names))]

    def _make_trial(self, combination: Combination, name: str) -> Trial:
        settings, config = combination
        require_separate_output(config, [STATE, REPORT, f"{LOGS}/{name}.log"])
        folder, wandb = self.path / name, config.wandb.model_copy(update={"group": self.group})
        config = config.model_copy(update={"output": str(folder), "wandb": wandb})
        require_separate_output(config)
        digest = _digest(config)
        fingerprint = xxh3_64_hexdigest(to_json([digest, *_file_stamps(config)]).encode())
        entry = self._state.runs.setdefault(name, Entry(settings=settings, config_digest=digest))
        entry.settings, entry.config_digest = settings, digest
        result = Result(name, folder, "waiting", config, {}, {}, [])
        with suppress(InputError):  # The run itself will say what is wrong with its folder.
            if entry.ended_with == fingerprint and (ended := read_result(folder, name)):
                has_model = ended.status == "finished" and (folder / "model").exists()
                if has_model or ended.status == "diverged":
                    result = ended._replace(error=entry.error)
        return Trial(settings, fingerprint, self.path / LOGS / f"{name}.log", result, config)

    def _save(self) -> None:
        replace_text(self.path / STATE, to_json(self._state.model_dump(), indent=2) + "\n")

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"output: {self.path} {reason}. Pass output=ANOTHER_FOLDER.")


def folder_name(settings: dict[str, Any]) -> str:
    """Name a run as in `lr=0.0001,rank=8`, with only characters that a shell takes as they are."""
    endings = [key.rpartition(".")[2] for key in settings]
    parts = []
    for (key, value), ending in zip(settings.items(), endings, strict=True):
        # A path is known by its last part.
        text = re.sub(r"[^\[,]*/(?=[^,\]])", "", format_setting(value))
        is_clear = endings.count(ending) == 1 and ending not in ("name", "train", "eval", "every")
        parts.append(f"{_plain(ending if is_clear else key)}={_plain(text)[:MAX_VALUE_LENGTH]}")
    return ",".join(parts)[:MAX_NAME_LENGTH]


def _plain(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text.replace(",", "+"), flags=re.ASCII).strip("_")


def _digest(config: Config) -> str:
    values = {k: v for k, v in dotted_values(config).items() if not k.startswith(_NO_EFFECT)}
    return xxh3_64_hexdigest(to_json(values).encode())


def _file_stamps(config: Config) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and modification time of the local files that a run reads."""
    names = [source.path for source in (*config.data.train, *(config.data.eval or ()))]
    others = config.model.name, config.model.adapter, config.distill.teacher, metric_file(config)
    for name in filter(None, [*names, config.data.chat_template, *others]):
        path = os.path.expanduser(name)  # noqa: PTH111
        pattern = glob.escape(path) if os.path.exists(path) else path  # noqa: PTH110
        pattern += "/**" * os.path.isdir(path)  # noqa: PTH112
        for file in sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207
            if file.is_file():
                yield file.name, file.stat().st_size, file.stat().st_mtime_ns

"""A run's folder. Nothing that an earlier run left in it is ever overwritten."""

import json
import logging
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from finetune.config import Config
from finetune.data.sources import is_hub_name
from finetune.data.tokenizer import NAMED_TEMPLATES
from finetune.decode import read_text
from finetune.errors import InputError
from finetune.metrics import to_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORDS = ("config.yaml", "metrics.jsonl", "report.html")


class RunFolder(ExitStack):
    """Holds the folder's lock while entered."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.path = Path(config.output).expanduser().absolute()
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self._state = self.path / "run.json"
        self._config = resolved(config)

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            raise self._refusal("is in use by another run") from None
        except OSError as error:
            raise self._refusal(f"cannot be written ({error.strerror})") from None
        return self

    def earlier_result(self) -> dict[str, Any] | None:
        """The summary, if this very run has finished here. Refuses a folder with other results."""
        if not self._state.exists():
            if taken := [name for name in (*_RECORDS, "model") if (self.path / name).exists()]:
                raise self._refusal(f"already holds {taken[0]}")
            return None
        try:
            state = json.loads(self._state.read_text())
            if state["version"] > FORMAT_VERSION:
                raise self._refusal("was written by a newer version of finetune")
            if (
                state["status"] == "finished"
                and self.model.exists()
                # Keys that were added since then have their defaults.
                and resolved(Config.model_validate(state["config"])) == self._config
            ):
                return self.locate(state["summary"])
        except (ValueError, KeyError, TypeError):
            raise self._refusal("has a damaged run.json") from None
        if self.model.exists():
            raise self._refusal("holds the model of an earlier run")
        return None

    def locate(self, summary: dict[str, Any]) -> dict[str, Any]:
        """`summary` with the paths of the results, which are not stored: folders get moved."""
        return summary | {"model": str(self.model), "report": str(self.report)}

    def begin(self) -> None:
        if earlier := [self.path / name for name in _RECORDS if (self.path / name).exists()]:
            aside = next(p for n in count(1) if not (p := self.path / f"attempt-{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            log.warning("output: starting anew; an unfinished run's records are now in %s", aside)
        self.write_state("started")
        text = yaml.safe_dump(
            self._config | {"output": str(self.path)}, sort_keys=False, allow_unicode=True
        )
        (self.path / "config.yaml").write_text(text, encoding="utf-8")

    def append_metrics(self, metrics: dict[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(to_json(metrics) + "\n")

    def write_state(self, status: str, summary: dict[str, Any] | None = None) -> None:
        state = {
            "version": FORMAT_VERSION,
            "status": status,
            "summary": summary,
            "config": self._config,
        }
        aside = self._state.with_suffix(".partial")
        aside.write_text(to_json(state, indent=2) + "\n")
        aside.replace(self._state)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"output: {self.path} {reason}. Pass output=ANOTHER_FOLDER.")


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    records = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            record = json.loads(line)
            if not all(
                v is None or isinstance(v, int | float) for v in (record["step"], *record.values())
            ):
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path}:{number}: not a step's metrics. Mend it, or pass output=ANOTHER_FOLDER."
            ) from None
        records.append(record)
    return records


def resolved(config: Config) -> dict[str, Any]:
    """Every key but `output`, with paths that hold from any working directory."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    values = config.model_dump(mode="json", exclude={"output"})
    for key, sources in (("train", config.data.train), ("eval", config.data.eval or [])):
        for index, source in enumerate(sources):
            if not is_hub_name(source.path):
                moved = source.model_copy(update={"path": absolute(source.path)})
                values["data"][key][index] = moved.model_dump(mode="json")
    if config.data.chat_template not in NAMED_TEMPLATES:
        values["data"]["chat_template"] = absolute(config.data.chat_template)
    if Path(config.model.name).expanduser().is_dir():
        values["model"]["name"] = absolute(config.model.name)
    return values

"""Read and write run.json: a run's status, summary, config and identity. It imports no torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from finetune.config import Config
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError
from finetune.utils.text import to_json

FORMAT_VERSION = 2  # format 1 lacks the identity's `pins`

Json = dict[str, Any]


class RunRecord(NamedTuple):
    status: str
    summary: Json
    config: Config
    identity: Json


def write_record(
    run: Path, status: str, summary: Json | None, config: Json, identity: Json
) -> None:
    values = {"version": FORMAT_VERSION, "status": status, "summary": summary}
    values |= {"config": config, "identity": identity}
    replace_text(run / "run.json", to_json(values, indent=2) + "\n")


def read_record(run: Path) -> RunRecord | None:
    if not (values := read_values(run)):
        return None
    config = stored_config(values["config"], run)
    return RunRecord(values["status"], values["summary"] or {}, config, values["identity"])


def read_values(run: Path) -> Json | None:
    """Return run.json with its version and shape checked but not its config, or None if missing."""
    try:
        values = json.loads((run / "run.json").read_bytes())
        if values["version"] > FORMAT_VERSION:
            raise _unreadable(run, "was written by a newer version of finetune", "Upgrade")
        summary = dict(values["summary"] or {})
        if values["status"] == "finished":
            int(summary["steps"])
        if not isinstance(values["config"], dict) or "weights" not in values["identity"]:
            raise ValueError
        return values
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise _unreadable(run, "has a damaged run.json", "Remove that file") from None


def stored_config(settings: Json, run: Path) -> Config:
    """Validate the settings that a run stored. Keys that its version lacked get their defaults."""
    try:
        return Config.model_validate(settings | {"output": str(run)})
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        reason = f"holds a run with a setting that this version lacks ({key})"
        raise _unreadable(run, reason, "Upgrade finetune") from None


def _unreadable(run: Path, reason: str, fix: str) -> InputError:
    return InputError(f"{run} {reason}. {fix}, or use another folder.")

"""Read a run's run.json, without importing torch."""

import json
from pathlib import Path
from typing import Any

from finetune.utils.errors import InputError

FORMAT_VERSION = 2  # format 1 lacks the identity's `pins`


def read_values(run: Path) -> dict[str, Any] | None:
    """Return the file's values after checking its version and shape, or None if it is missing."""
    try:
        values = json.loads((run / "run.json").read_bytes())
        if values["version"] > FORMAT_VERSION:
            raise unreadable(run, "was written by a newer version of finetune", "Upgrade")
        summary = dict(values["summary"] or {})
        if values["status"] == "finished":
            int(summary["steps"])
        if not isinstance(values["config"], dict) or "weights" not in values["identity"]:
            raise ValueError
        return values
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise unreadable(run, "has a damaged run.json", "Remove that file") from None


def unreadable(run: Path, reason: str, cure: str) -> InputError:
    return InputError(f"{run} {reason}. {cure}, or use another folder.")

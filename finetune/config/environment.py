"""Settings that come from W&B's environment variables: the project, and a sweep's folders."""

import json
import os
from contextlib import suppress
from pathlib import Path

from finetune.utils.errors import InputError


def sweep_run_id() -> str | None:
    """Return the run's id if `wandb agent` started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def output_folder(output: str) -> str:
    """Return the run's folder. An agent's runs share one `output`, so each gets a subfolder."""
    run_id = sweep_run_id()
    if not run_id or Path(output).name == run_id:  # the Python API loads a config twice
        return output
    if "/" in run_id or run_id in (".", ".."):
        raise InputError(f"WANDB_RUN_ID is {run_id!r}, which cannot name a folder. Unset it.")
    return str(Path(output, run_id))


def default_project(output: str) -> str | None:
    """Return the W&B project for a config that names none.

    A run that resumes in `output` stays in its project, as W&B knows its id only there.
    """
    # A damaged run.json is reported when the run opens its folder.
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        folder = Path(output).expanduser()
        earlier = json.loads((folder / "run.json").read_bytes())["config"]["wandb"]
        if any(folder.glob("checkpoints/step-*")) and earlier["mode"] != "disabled":
            return str(earlier["project"])
    return os.environ.get("WANDB_PROJECT") or None

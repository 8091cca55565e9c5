"""Send metrics to Weights & Biases. It never prompts, and its failure never ends a run."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import wandb

from finetune.config import Config
from finetune.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "disabled"]
INIT_TIMEOUT_S = 30


def resolve_mode(wanted: Literal["auto"] | Mode) -> Mode:
    """`auto` obeys WANDB_MODE, and is otherwise online only with a key."""
    if wanted == "auto":
        for mode in ("offline", "disabled"):
            if os.environ.get("WANDB_MODE") == mode:
                return mode
    elif wanted != "online":
        return wanted
    try:
        if wandb.login(prompt=False, verify=False):
            return "online"
        reason = "no key was found"
    except (wandb.Error, ValueError) as error:
        reason = first_line(error)
        log.warning("W&B: %s", reason)
    if wanted == "online":
        raise InputError(f"wandb.mode: online, but {reason}. Set WANDB_API_KEY, or use offline.")
    return "offline"


class Tracker:
    def __init__(self, config: Config, mode: Mode, folder: Path, choices: dict[str, Any]) -> None:
        self._run: wandb.Run | None = None
        if mode == "disabled":
            return
        settings = config.model_dump(mode="json") | {"choices": choices}
        try:
            self._run = _start(config, mode, folder, settings)
        except wandb.Error as error:
            if mode == "offline" or config.wandb.mode == "online":
                raise RunError(
                    f"wandb.mode: cannot start an {mode} run ({first_line(error)}). "
                    f"Set wandb.mode={'offline' if mode == 'online' else 'disabled'}."
                ) from None
            log.warning("W&B: cannot go online (%s)", first_line(error))
            self._run = _start(config, "offline", folder, settings)
        if self._run.offline:
            log.info("W&B: offline; upload it with: wandb sync %s", Path(self._run.dir).parent)
        else:
            log.info("W&B: %s", self._run.url)

    def log(self, metrics: dict[str, float]) -> None:
        try:
            if self._run:
                self._run.log(dict(metrics), step=int(metrics["step"]), commit=True)
        except Exception as error:  # metrics.jsonl has it all, so training goes on
            log.warning("W&B: logging has stopped (%s)", first_line(error))
            self._run = None

    def finish(self, exit_status: int) -> None:
        try:
            if self._run:
                self._run.finish(exit_status)
        except Exception as error:
            log.warning("W&B: the run was not closed (%s)", first_line(error))


def _start(config: Config, mode: Mode, folder: Path, settings: dict[str, Any]) -> wandb.Run:
    run = wandb.init(
        project=config.wandb.project,
        # The runs of a group need names that differ.
        name=(not config.wandb.group and os.environ.get("WANDB_NAME")) or folder.name,
        group=config.wandb.group,
        dir=folder,
        mode=mode,
        config=settings,
        reinit="create_new",
        settings=wandb.Settings(console="off", silent=True, init_timeout=INIT_TIMEOUT_S),
    )
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run

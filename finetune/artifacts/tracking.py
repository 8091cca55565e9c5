"""Send metrics to Weights & Biases, without ever prompting or letting an outage end a run."""

import glob
import logging
import os
import re
import shlex
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import wandb

from finetune.artifacts.history import Metrics, Sample
from finetune.config import Config
from finetune.config.load import sweep_run_id
from finetune.config.schema import WandbConfig
from finetune.utils.durable import unused_path
from finetune.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "disabled"]
INIT_TIMEOUT_S = 30
FINISH_TIMEOUT_S = 60  # W&B's default is to wait out an outage, with the GPU still rented


def resolve_mode(requested: Literal["auto"] | Mode) -> Mode:
    """Return the mode to run in. `auto` obeys WANDB_MODE, and otherwise goes online given a key."""
    if requested == "auto":
        for mode in ("offline", "disabled"):
            if os.environ.get("WANDB_MODE") == mode:
                return mode
    elif requested != "online":
        return requested
    try:
        if wandb.login(prompt=False, verify=False):
            return "online"
        reason = "no key was found"
    except (wandb.Error, ValueError) as error:
        reason = first_line(error)
        log.warning("W&B: %s", reason)
    if requested == "online":
        raise InputError(f"wandb.mode: online, but {reason}. Set WANDB_API_KEY, or use offline.")
    return "offline"


class Tracker:
    """A W&B run. Its methods do nothing before `start`, which only the main process calls."""

    def __init__(self, run_id: str | None = None, samples: Sequence[Sample] = ()) -> None:
        """Continue the W&B run `run_id`, if given. `samples` is the history's live list."""
        self._samples = samples
        self.run_id = run_id
        self._run: wandb.Run | None = None
        self._next_step = 0

    def start(
        self, config: Config, mode: Mode, folder: Path, choices: dict[str, Any], past: list[Metrics]
    ) -> None:
        """Open the run, offline if online fails, and send the `past` records that W&B lacks."""
        if mode != "online" and sweep_run_id():
            log.warning("W&B: this run is %s, so its sweep will not see its metrics", mode)
        if mode == "disabled":
            return
        settings = config.model_dump(mode="json") | {"choices": choices}
        logs = folder / "wandb"
        attempts: list[Mode] = ["online", "offline"] if mode == "online" else ["offline"]
        for attempt in attempts:
            try:
                if attempt == "offline" and not _supersede_offline_runs(logs, self.run_id):
                    past = []
                self._run = run = _init_run(config.wandb, attempt, folder, settings, self.run_id)
                self._next_step = run.summary.get("step", -1) + 1 if run.resumed else 0
                break
            except Exception as error:  # the W&B service's errors share no base class
                if config.wandb.mode == attempt and _is_rejection(error):
                    raise InputError(
                        f"wandb.mode: W&B refuses an {attempt} run ({first_line(error)}). "
                        "Mend the key or the wandb settings, or set wandb.mode=disabled."
                    ) from None
                log.warning("W&B: cannot go %s (%s)", attempt, first_line(error))
                with suppress(Exception):
                    wandb.teardown()  # or the failed attempt would keep the run's id in use
        else:
            return
        self.run_id = run.id
        if sweep_run_id() and run.project != config.wandb.project:
            log.warning("wandb.project: a sweep's runs go to its own project, %s", run.project)
        upload = f"offline; upload it with: wandb sync {shlex.quote(str(logs))}"
        log.info("W&B: %s", upload if run.offline else run.url)
        for metrics in past:
            self.log(metrics)

    def log(self, metrics: Metrics) -> None:
        """Log a step unless W&B has it already, as it may after a crash and a resume."""
        try:
            if self._run and metrics["step"] >= self._next_step:
                step = int(metrics["step"])
                self._run.log(metrics | self._samples_table(step), step=step, commit=True)
        except Exception as error:  # metrics.jsonl has it all, so training goes on
            log.warning("W&B: logging has stopped (%s)", first_line(error))
            self._run = None

    def _samples_table(self, step: int) -> dict[str, Any]:
        """Tabulate all samples so far if `step` has any, as W&B shows only the latest table."""
        end = bisect_right(self._samples, step, key=itemgetter("step"))
        if not end or self._samples[end - 1]["step"] != step:
            return {}
        rows = [[s["step"], s["prompt"], s["answer"]] for s in self._samples[:end]]
        return {"eval/samples": wandb.Table(["step", "prompt", "answer"], rows)}

    def finish(self, exit_status: int) -> None:
        try:
            if self._run:
                self._run.finish(exit_status)
        except Exception as error:
            log.warning("W&B: the run was not closed (%s)", first_line(error))


def _is_rejection(error: Exception) -> bool:
    """Return True if W&B rejected the key or settings, and False if it was only unreachable."""
    is_auth_or_usage = isinstance(error, wandb.errors.AuthenticationError | wandb.errors.UsageError)
    return is_auth_or_usage or bool(re.search(r"status 40[13]\b", str(error)))


def _supersede_offline_runs(folder: Path, run_id: str | None) -> bool:
    """Move a run's earlier offline files aside and return True, unless part of it was uploaded.

    After a crash, such a file may lack steps or be ahead of the checkpoint. So a new file gets
    every step again.
    """
    earlier = list(folder.glob(f"*run-*-{glob.escape(run_id)}")) if run_id else []
    if any(path.name.startswith("run-") or any(path.glob("*.synced")) for path in earlier):
        return False
    for path in earlier:
        (folder / "superseded").mkdir(exist_ok=True)
        path.rename(unused_path(folder / "superseded" / path.name))
    return True


def _init_run(
    config: WandbConfig, mode: Mode, folder: Path, settings: dict[str, Any], run_id: str | None
) -> wandb.Run:
    run = wandb.init(
        project=config.project,
        # WANDB_NAME would give every run of a group the same name.
        name=(not config.group and os.environ.get("WANDB_NAME")) or folder.name,
        group=config.group,
        id=run_id,
        resume="allow" if run_id else None,
        dir=folder,
        mode=mode,
        config=settings,
        allow_val_change=True,
        reinit="create_new",
        settings=wandb.Settings(
            console="off",
            silent=True,
            init_timeout=INIT_TIMEOUT_S,
            finish_timeout=FINISH_TIMEOUT_S,
            finish_timeout_raises=True,
        ),
    )
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run

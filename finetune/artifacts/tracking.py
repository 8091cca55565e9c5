"""Send metrics to Weights & Biases. It never prompts, and its failure never ends a run."""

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
from finetune.utils.durable import unused
from finetune.utils.errors import InputError, first_line

log = logging.getLogger(__name__)

Mode = Literal["online", "offline", "disabled"]
INIT_TIMEOUT_S = 30
FINISH_TIMEOUT_S = 60  # by default, an outage would keep the GPU rented until it ends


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
    """It does nothing until it is started, which only the main process does."""

    def __init__(self, run_id: str | None = None, samples: Sequence[Sample] = ()) -> None:
        """`run_id`: of the run to continue. `samples`: the run's own list, which grows."""
        self._samples = samples
        self.run_id = run_id
        self._run: wandb.Run | None = None
        self._next_step = 0

    def start(
        self, config: Config, mode: Mode, folder: Path, choices: dict[str, Any], past: list[Metrics]
    ) -> None:
        """`past`: the records up to the checkpoint. Those that W&B lacks are sent now."""
        if mode != "online" and sweep_run_id():
            log.warning("W&B: this run is %s, so its sweep will not see its metrics", mode)
        if mode == "disabled":
            return
        settings = config.model_dump(mode="json") | {"choices": choices}
        attempts: list[Mode] = ["online", "offline"] if mode == "online" else ["offline"]
        for attempt in attempts:
            try:
                if attempt == "offline" and not _supersede(folder / "wandb", self.run_id):
                    past = []
                self._run = run = _start(config, attempt, folder, settings, self.run_id)
                self._next_step = run.summary.get("step", -1) + 1 if run.resumed else 0
                break
            except Exception as error:  # its service's failures share no base class
                if config.wandb.mode == attempt and _is_refusal(error):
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
        upload = f"offline; upload it with: wandb sync {shlex.quote(str(folder / 'wandb'))}"
        log.info("W&B: %s", upload if run.offline else run.url)
        for metrics in past:
            self.log(metrics)

    def log(self, metrics: Metrics) -> None:
        """After a crash W&B may be ahead of the checkpoint. It gets no step twice."""
        try:
            if self._run and metrics["step"] >= self._next_step:
                step = int(metrics["step"])
                self._run.log(metrics | self._answers(step), step=step, commit=True)
        except Exception as error:  # metrics.jsonl has it all, so training goes on
            log.warning("W&B: logging has stopped (%s)", first_line(error))
            self._run = None

    def _answers(self, step: int) -> dict[str, Any]:
        """At a step that has any, a table of all so far: W&B shows only the latest table."""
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


def _is_refusal(error: Exception) -> bool:
    """As opposed to an outage."""
    ours = isinstance(error, wandb.errors.AuthenticationError | wandb.errors.UsageError)
    return ours or bool(re.search(r"status 40[13]\b", str(error)))


def _supersede(folder: Path, run_id: str | None) -> bool:
    """Set a run's earlier offline files aside, unless some of the run has been uploaded.

    A crash can cost such a file its last steps, or leave it ahead of the checkpoint. So the new
    one gets the whole curve.
    """
    earlier = list(folder.glob(f"*run-*-{glob.escape(run_id)}")) if run_id else []
    if any(path.name.startswith("run-") or any(path.glob("*.synced")) for path in earlier):
        return False
    for path in earlier:
        (folder / "superseded").mkdir(exist_ok=True)
        path.rename(unused(folder / "superseded" / path.name))
    return True


def _start(
    config: Config, mode: Mode, folder: Path, settings: dict[str, Any], run_id: str | None
) -> wandb.Run:
    run = wandb.init(
        project=config.wandb.project,
        # The runs of a group need names that differ.
        name=(not config.wandb.group and os.environ.get("WANDB_NAME")) or folder.name,
        group=config.wandb.group,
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

"""`finetune sweep`: train every combination of a grid, and name the best. This imports no torch.

Each run is a `finetune train` of its own, with the sweep's environment. So the runs share the token
cache and the compile cache, and one that crashes takes no other with it.
"""

import logging
import os
from collections.abc import Sequence
from typing import Any

from finetune.artifacts.report.overlay import (
    compare_runs,
    render_runs,
    require_overlay_or_nothing,
    write_overlay,
)
from finetune.cli.sweep.devices import find_devices
from finetune.cli.sweep.folder import SweepFolder
from finetune.cli.sweep.grid import expand_grid
from finetune.cli.sweep.scheduler import Scheduler
from finetune.utils.errors import InputError, RunError, first_line

log = logging.getLogger(__name__)


def sweep(
    config: str, grid: Sequence[str], overrides: Sequence[str], base_model: str | None = None
) -> dict[str, Any]:
    """Train the combinations that have not finished or diverged yet, and report on all."""
    if "WANDB_RUN_ID" in os.environ:
        raise InputError("WANDB_RUN_ID is set, but a sweep makes several runs. Unset it.")
    with SweepFolder(expand_grid(config, grid, overrides)) as folder:
        trials, devices = folder.trials, find_devices()
        left = sum(trial.result.status == "waiting" for trial in trials)
        where = f", on {', '.join(device.name for device in devices[:left])}" * bool(left)
        log.info("sweep: %d of %d runs to train in %s%s", left, len(trials), folder.path, where)
        flags = [f"--base-model={base_model}"] if base_model else []
        scheduler = Scheduler(folder, devices, flags, lambda: _write_page(folder))
        scheduler.run()
        _write_page(folder)
    report = compare_runs([t.result for t in trials], [t.settings for t in trials])
    for run, trial in zip(report["runs"], trials, strict=True):
        run["log"] = str(trial.log) if trial.log.exists() else None
        if run["status"] in ("failed", "parity_failed"):
            run["exit_status"] = scheduler.exit_statuses[trial.name]
    is_unfinished = any(run["status"] in ("waiting", "stopped") for run in report["runs"])
    return report | {
        "status": "stopped" if is_unfinished else "finished",
        "signal": int(scheduler.signals[0]) if scheduler.signals else None,
        "group": folder.group,
        "report": str(folder.report) if folder.report.exists() else None,
    }


def _write_page(folder: SweepFolder) -> None:
    try:
        require_overlay_or_nothing(folder.report, "output", "Move it away.")
        # A run that never began has no stored config, whose paths are absolute. So the settings
        # that differ come from the configs as the user gave them.
        results = [trial.result._replace(config=trial.config) for trial in folder.trials]
        write_overlay(folder.report, f"Sweep {folder.path.name}", results)
    except Exception as error:  # A missing page should not end the runs.
        log.warning("the report was not written: %s", first_line(error))


def exit_status_of(report: dict[str, Any]) -> int:
    """Return 0 unless a signal came, a run failed, or every run diverged."""
    if report["signal"]:
        return 128 + report["signal"]
    if failures := {run["exit_status"] for run in report["runs"] if "exit_status" in run}:
        status = failures.pop()
        return status if not failures and 0 < status < 128 else RunError.exit_status
    return RunError.exit_status * all(run["status"] == "diverged" for run in report["runs"])


def render(report: dict[str, Any]) -> str:
    failed = [("failed run's log", run["log"]) for run in report["runs"] if "exit_status" in run]
    locations = [*failed, ("W&B group", report["group"]), ("report", report["report"])]
    text = render_runs(report, [(label, place) for label, place in locations if place])
    resume = "\nThe sweep has not finished. Run the same command to resume it."
    return text + resume * (report["status"] == "stopped")

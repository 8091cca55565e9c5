"""Find the weights that had a run's lowest held-out loss."""

import logging
import math
from pathlib import Path

from finetune.artifacts.checkpoint.store import Checkpoint, Store, require_checkpoint
from finetune.artifacts.export.provenance import read_origin
from finetune.artifacts.history import best_step
from finetune.artifacts.metrics import read_metrics
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)


def find_best(run: Path) -> Path | Checkpoint:
    """Return the kept weights with the lowest held-out loss in the run's present history.

    A step's number does not identify weights, as a run can be rolled back and trained again. So a
    model or a checkpoint counts only if its own record has the losses that metrics.jsonl has.
    """
    if not (run / "metrics.jsonl").is_file():
        raise InputError(f"--best: {run} has no metrics.jsonl. Give a run's output folder.")
    records = read_metrics(run)
    losses = {r["step"]: r["eval/loss"] for r in records if r.get("eval/loss") is not None}
    models = {}
    for folder in (*sorted(run.glob("model-step-*")), run / "model"):
        if (origin := read_origin(folder)) and origin.eval_loss.get(origin.step) is not None:
            if origin.agrees_with(losses):
                models[origin.step] = folder
            else:
                _pass_over(folder)
    store = Store(run / "checkpoints")
    kept = {*models, *store.steps()}
    while (step := best_step(losses, kept)) is not None:
        if found := models.get(step) or _own_checkpoint(store.path(step), step, records):
            _announce_best(step, losses)
            return found
        kept.remove(step)
    raise InputError(
        f"--best: no step that {run} has kept has a held-out loss. Leave --best out, or train "
        "with held-out data and checkpoint.keep_best=true."
    )


def _own_checkpoint(path: Path, step: int, records: list[dict[str, float]]) -> Checkpoint | None:
    """Open a checkpoint if it is of the history in `records`, and give it that step's record.

    Its own lacks the held-out loss if a stop cut the evaluation short.
    """
    checkpoint = require_checkpoint(path, step)
    history, by_step = checkpoint.state.history, {record["step"]: record for record in records}
    for own in history.records:
        for key in own.keys() & {"train/loss", "eval/loss"}:
            if math.isfinite(own[key]) and own[key] != by_step.get(own["step"], {}).get(key):
                _pass_over(path)
                return None
    history.records[-1]["eval/loss"] = by_step[step]["eval/loss"]
    return checkpoint


def _pass_over(path: Path) -> None:
    log.info("--best: passing over %s, which is from a history that was rolled back", path.name)


def _announce_best(step: int, losses: dict[int, float]) -> None:
    log.info("--best: step %d, with a held-out loss of %.4f", step, losses[step])
    if (overall := best_step(losses, losses)) is not None and losses[overall] < losses[step]:
        why = "which was not kept, as checkpoint.keep_best was off" if overall else "the base model"
        log.warning(
            "--best: the loss was lower, %.4f, at step %d, %s", losses[overall], overall, why
        )

"""Decide from the output folder whether to start, resume or refuse a run. Nothing is written."""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from finetune.artifacts.checkpoint.store import STATE, Checkpoint, CheckpointStore
from finetune.artifacts.history import History, best_step, standings
from finetune.artifacts.run_folder import RunFolder
from finetune.artifacts.run_record import read_record, stored_config
from finetune.config import Config, with_values
from finetune.config.schema import dotted_keys
from finetune.data.pins import Pins
from finetune.models.lora.token_rows import TrainedToken
from finetune.training.as_begun import StoredRun, unavoidable_changes
from finetune.training.format_1 import Correction, find_correction, is_format_1
from finetune.training.identity import Identity, config_changes, identity_changes, pins_of
from finetune.training.inputs import Inputs
from finetune.training.task import set_aside_other_scores
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

# A resume cannot change these keys, which decide the batches or what the saved tensors mean.
FIXED = (
    *("train.objective", "distill.quantization"),
    *("train.batch_size", "train.seed", "train.shuffle", "data.special_tokens"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.also_train"),
    *("model.quantization", "train.weight_dtype", "train.optimizer_state"),
)
# These keys change the result, so changing them needs `checkpoint.allow_changes`.
HYPERPARAMETERS = (
    *(f"train.{name}" for name in ("lr", "warmup_steps", "schedule", "weight_decay", "betas")),
    *(f"train.{name}" for name in ("eps", "max_grad_norm", "precision", "block_precision")),
    *("train.warmup_ratio", "train.fast_path", "lora.dropout", "distill.temperature"),
    *(key for key in dotted_keys() if key.startswith("preference.")),
)
_LENGTH = ("train.steps", "train.epochs")
# These keys change only speed, rounding and what is recorded. The data is compared by content.
FREE = tuple(
    key for key in dotted_keys() if key not in (*FIXED, *HYPERPARAMETERS, *_LENGTH, "output")
)
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, InputError)

T = TypeVar("T")


class Start(NamedTuple):
    identity: Identity
    checkpoint: Checkpoint | None = None  # None for a new run
    summary: dict[str, Any] | None = None  # set if the same run has finished already
    pinned_step: int | None = None  # a best checkpoint that is kept although keep_best is off

    @property
    def history(self) -> History:
        return self.checkpoint.state.history if self.checkpoint else History()


def find_start(folder: RunFolder, inputs: Inputs, identity: Identity, steps: int) -> Start:
    """Return where a run of `steps` steps starts, or raise if the folder holds another run."""
    config, record = folder.config, read_record(folder.path)
    finished = record and record.status == "finished" and folder.model.exists()
    if record and finished:
        changes, correction = _compare(folder, inputs, record.config, record.identity, identity)
        wanted = correction.earlier_steps if correction else steps
        ended_early = record.summary.get("ran_out_of_patience")
        if ended_early and not _is_more_patient(config, record.config):
            wanted = min(wanted, record.summary["steps"])
        if (done := record.summary["steps"]) >= wanted:
            if changes or done > wanted:
                change = "; ".join(changes) or f"it took {done} steps, and this one has {wanted}"
                raise folder.refusal(f"holds a finished run that differs: {change}")
            if correction:
                log.warning(
                    "output: %s. To train on those, use another folder", correction.explanation
                )
            if ignored := config_changes(record.config, config, FREE):
                log.warning("output: %s, which has no effect now", "; ".join(ignored))
            log.info(
                "output: this run has already finished in %s; nothing was changed", folder.path
            )
            return Start(identity, summary=folder.locate(record.summary))

    checkpoint = folder.checkpoints.newest_intact()
    if not checkpoint:
        if finished:
            raise folder.refusal("holds a finished run, and no whole checkpoint to extend it from")
        folder.require_no_user_files(record, None, steps)
        return Start(identity)
    state, history = checkpoint.state, checkpoint.state.history
    old_config = stored_config(state.config, folder.path)
    changes, correction = _compare(folder, inputs, old_config, state.identity, identity)
    changes += [correction.explanation] if correction else []
    changes += unavoidable_changes(inputs, state.identity)
    if history.step > steps:
        raise folder.refusal(f"has reached step {history.step}, and this run ends at {steps}")
    if config.train.fast_path and not old_config.train.fast_path:
        raise folder.refusal("holds a run with train.fast_path=false, which is not centred")
    _require_allowed(folder, changes, history.step)
    folder.require_no_user_files(record, checkpoint, steps)
    changes += config_changes(old_config, config, (*_LENGTH, *FREE))
    history.resumes.append("; ".join([f"after step {history.step}", *changes]))
    log.info("resume: from %s, %s", checkpoint.path, history.resumes[-1])
    pinned_step = _pinned_step(folder, checkpoint, old_config)
    set_aside_other_scores(history, old_config, config)
    return Start(identity, checkpoint, pinned_step=pinned_step)


def _is_more_patient(config: Config, before: Config) -> bool:
    return (config.eval.patience or math.inf) > (before.eval.patience or math.inf)


def _pinned_step(folder: RunFolder, checkpoint: Checkpoint, old_config: Config) -> int | None:
    """Return the step that `checkpoint.keep_best` kept, if the run goes on without that key."""
    if folder.config.keeps_best:
        return None
    history, step = checkpoint.state.history, checkpoint.state.pinned_step
    kept = [saved for saved in folder.checkpoints.steps() if saved <= history.step]
    if old_config.keeps_best:
        step = best_step(standings(history.records), kept)
    if step not in kept:
        return None
    log.info("checkpoint: step %d stays, as checkpoint.keep_best had kept it", step)
    return step


def _compare(
    folder: RunFolder, inputs: Inputs, old_config: Config, old: Identity, new: Identity
) -> tuple[list[str], Correction | None]:
    """Refuse another model or other batches. Return changed hyperparameters and any correction."""
    config, correction = folder.config, None
    if not (changes := config_changes(old_config, config, FIXED)):
        if correction := find_correction(inputs, old):
            old = old | {"rows": new["rows"]}
        changes = identity_changes(old, new, old_config, config)
    if changes:
        raise folder.refusal(f"holds another run: {'; '.join(changes)}")
    return config_changes(old_config, config, HYPERPARAMETERS), correction


def _require_allowed(folder: RunFolder, changes: list[str], step: int) -> None:
    if changes and not folder.config.checkpoint.allow_changes:
        raise folder.refusal(
            f"holds a run that differs: {'; '.join(changes)}",
            f"Set checkpoint.allow_changes=true to go on from step {step}, or pass",
        )


def check_token_rows(folder: RunFolder, start: Start, tokens: list[TrainedToken]) -> Start:
    """Treat trained embedding rows as a change to a format-1 LoRA run, which froze them all."""
    if not (tokens and start.checkpoint and is_format_1(start.checkpoint.state.identity)):
        return start
    change = (
        f"this version also trains the rows of {join_names(token['token'] for token in tokens)}, "
        "which the base model never learned and the run left frozen"
    )
    _require_allowed(folder, [change], start.history.step)
    start.history.resumes[-1] += f"; {change}"
    log.info("resume: %s", change)
    return start


def prefer_previous_backend(
    config: Config, checkpoint: Checkpoint | None, device_name: str
) -> Config:
    """Make `auto` keep its attention backend on the same GPU model, as each rounds differently."""
    if not checkpoint or config.attention.backend != "auto":
        return config
    settings, plan = checkpoint.state.config, checkpoint.state.choices
    if settings["attention"]["backend"] != "auto" or plan.device != device_name:
        return config
    # The other backends follow, fastest first, in case the previous one cannot run here.
    timed = [trial for trial in plan.attention_trials if not trial["failure"]]
    others = [trial["backend"] for trial in sorted(timed, key=lambda t: t["milliseconds"] or 0)]
    names = dict.fromkeys([plan.attention, *others, "sdpa", "eager"])
    log.info("attention: trying %s first, as before the checkpoint", plan.attention)
    return with_values(config, {"attention.backend": list(names)})


def stored_pins(config: Config) -> Pins | None:
    """Return the pins of the run in `config.output`, or None if a run there would start anew."""
    return _read_stored(config, lambda values, run: pins_of(values["identity"], run))


def stored_run(config: Config) -> StoredRun | None:
    """Return the run in `config.output`, or None if a run there would start anew."""

    def parse(values: dict[str, Any], run: Path) -> StoredRun | None:
        identity = values["identity"]
        is_whole = "model_type" in identity["architecture"] and "rows" in identity
        return StoredRun(stored_config(values["config"], run), identity) if is_whole else None

    return _read_stored(config, parse)


def _read_stored(config: Config, parse: Callable[[dict[str, Any], Path], T]) -> T | None:
    """Parse the newest checkpoint's state.json, or else the run.json of a finished run.

    A file that cannot be read is skipped here. Resuming verifies it, and says what is wrong.
    """
    run = Path(config.output).expanduser()
    store = CheckpointStore(run / "checkpoints")
    try:
        states = [store.path(step) / STATE for step in reversed(store.steps())]
    except (OSError, ValueError):
        return None
    for path in (*states, run / "run.json"):
        try:
            values = json.loads(path.read_bytes())
            if values.get("status", "finished") == "finished":
                return parse(values, run)
        except _UNREADABLE:
            continue
    return None

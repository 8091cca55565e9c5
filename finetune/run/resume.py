"""What a command should do with what its folder already holds. Deciding changes nothing."""

import logging
from dataclasses import dataclass
from typing import Any

from finetune.checkpoint.store import Checkpoint
from finetune.config import Config, with_values
from finetune.config.schema import dotted_keys
from finetune.history import History, best_step
from finetune.run.folder import RunFolder
from finetune.run.identity import Identity, changes, differences

log = logging.getLogger(__name__)

# These decide what each step sees, or what the saved tensors mean. The data is compared by content.
FIXED = (
    *("train.batch_size", "train.seed", "train.shuffle", "data.special_tokens"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.also_train"),
    *("model.quantization", "train.weight_dtype", "train.optimizer_state"),
)
# These change the result, and need `checkpoint.allow_changes`.
RECIPE = (
    *(f"train.{name}" for name in ("lr", "warmup_steps", "schedule", "weight_decay", "betas")),
    *(f"train.{name}" for name in ("eps", "max_grad_norm", "precision", "block_precision")),
    *("train.fast_path", "lora.dropout"),
)
_LENGTH = ("train.steps", "train.epochs")
# These change only speed, rounding, and what is recorded.
FREE = tuple(key for key in dotted_keys() if key not in (*FIXED, *RECIPE, *_LENGTH, "output"))


@dataclass(frozen=True)
class Start:
    identity: Identity
    checkpoint: Checkpoint | None = None
    summary: dict[str, Any] | None = None  # if this very run has finished
    pinned_step: int | None = None  # a best checkpoint to keep, now that keep_best is off

    @property
    def history(self) -> History:
        return self.checkpoint.state.history if self.checkpoint else History()


def find_start(folder: RunFolder, identity: Identity, steps: int) -> Start:
    """`steps` is the length that the config asks for."""
    config, record = folder.config, folder.read_record()
    finished = record and record.status == "finished" and folder.model.exists()
    if record and finished:
        recipe = _compare(folder, record.config, record.identity, identity)
        if (done := record.summary["steps"]) >= steps:
            if recipe or done > steps:
                change = "; ".join(recipe) or f"it took {done} steps, and this one has {steps}"
                raise folder.refusal(f"holds a finished run that differs: {change}")
            if idle := changes(record.config, config, FREE):
                log.warning("output: %s, which has no effect now", "; ".join(idle))
            return Start(identity, summary=folder.locate(record.summary))

    checkpoint = folder.checkpoints.newest_whole()
    if not checkpoint:
        if finished:
            raise folder.refusal("holds a finished run, and no whole checkpoint to extend it from")
        folder.require_own(record, None, steps)
        return Start(identity)
    history, earlier = checkpoint.state.history, folder.stored_config(checkpoint.state.config)
    recipe = _compare(folder, earlier, checkpoint.state.identity, identity)
    if history.step > steps:
        raise folder.refusal(f"has reached step {history.step}, and this run ends at {steps}")
    if config.train.fast_path and not earlier.train.fast_path:
        raise folder.refusal("holds a run with train.fast_path=false, which is not centred")
    if recipe and not config.checkpoint.allow_changes:
        raise folder.refusal(
            f"holds a run that differs: {'; '.join(recipe)}",
            f"Set checkpoint.allow_changes=true to go on from step {history.step}, or pass",
        )
    folder.require_own(record, checkpoint, steps)
    changed = [*recipe, *changes(earlier, config, (*_LENGTH, *FREE))]
    history.resumes.append("; ".join([f"after step {history.step}", *changed]))
    log.info("resume: from %s, %s", checkpoint.path, history.resumes[-1])
    return Start(identity, checkpoint, pinned_step=_pinned_step(folder, checkpoint, earlier))


def _pinned_step(folder: RunFolder, checkpoint: Checkpoint, earlier: Config) -> int | None:
    """Return the step that `checkpoint.keep_best` kept, if the run goes on without that key."""
    if folder.config.checkpoint.keep_best:
        return None
    history, step = checkpoint.state.history, checkpoint.state.pinned_step
    kept = [found for found in folder.checkpoints.steps() if found <= history.step]
    if earlier.checkpoint.keep_best:
        step = best_step(history.eval_losses(), kept)
    if step not in kept:
        return None
    log.info("checkpoint: step %d stays, as checkpoint.keep_best had kept it", step)
    return step


def _compare(folder: RunFolder, earlier: Config, then: Identity, now: Identity) -> list[str]:
    """Refuses another model or other batches. Returns the changes to the recipe."""
    config = folder.config
    if found := changes(earlier, config, FIXED) or differences(then, now, earlier, config):
        raise folder.refusal(f"holds another run: {'; '.join(found)}")
    return changes(earlier, config, RECIPE)


def as_before(config: Config, checkpoint: Checkpoint | None, device_name: str) -> Config:
    """On the same kind of GPU, `auto` keeps its backend, as each rounds in its own way."""
    if not checkpoint or config.attention.backend != "auto":
        return config
    earlier, choices = checkpoint.state.config, checkpoint.state.choices
    if earlier["attention"]["backend"] != "auto" or choices["device"] != device_name:
        return config
    # The others follow in case it no longer runs here, the faster ones first.
    timed = [trial for trial in choices["attention_trials"] if not trial["failure"]]
    others = [trial["backend"] for trial in sorted(timed, key=lambda t: t["milliseconds"] or 0)]
    names = dict.fromkeys([choices["attention"], *others, "sdpa", "eager"])
    log.info("attention: trying %s first, as before the checkpoint", choices["attention"])
    return with_values(config, {"attention.backend": list(names)})

"""What a command should do with what its folder already holds. Deciding changes nothing."""

import datetime
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.artifacts.checkpoint.store import STATE, Checkpoint, CheckpointStore
from finetune.artifacts.history import History, best_step
from finetune.artifacts.run_folder import RunFolder
from finetune.config import Config, with_values
from finetune.config.schema import dotted_keys
from finetune.data.pins import Pins
from finetune.models.lora.token_rows import TrainedToken
from finetune.training.format_1 import Correction, find_correction, is_format_1
from finetune.training.identity import Identity, changes, differences
from finetune.training.inputs import Inputs
from finetune.utils.text import join_names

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


def find_start(folder: RunFolder, inputs: Inputs, identity: Identity, steps: int) -> Start:
    """`steps` is the length that the config asks for."""
    config, record = folder.config, folder.read_record()
    finished = record and record.status == "finished" and folder.model.exists()
    if record and finished:
        recipe, correction = _compare(folder, inputs, record.config, record.identity, identity)
        asked = correction.earlier_steps if correction else steps
        if (done := record.summary["steps"]) >= asked:
            if recipe or done > asked:
                change = "; ".join(recipe) or f"it took {done} steps, and this one has {asked}"
                raise folder.refusal(f"holds a finished run that differs: {change}")
            if correction:
                log.warning(
                    "output: %s. To train on those, use another folder", correction.explanation
                )
            if idle := changes(record.config, config, FREE):
                log.warning("output: %s, which has no effect now", "; ".join(idle))
            return Start(identity, summary=folder.locate(record.summary))

    checkpoint = folder.checkpoints.newest_whole()
    if not checkpoint:
        if finished:
            raise folder.refusal("holds a finished run, and no whole checkpoint to extend it from")
        folder.require_no_user_files(record, None, steps)
        return Start(identity)
    history, earlier = checkpoint.state.history, folder.stored_config(checkpoint.state.config)
    recipe, correction = _compare(folder, inputs, earlier, checkpoint.state.identity, identity)
    recipe += [correction.explanation] if correction else []
    if history.step > steps:
        raise folder.refusal(f"has reached step {history.step}, and this run ends at {steps}")
    if config.train.fast_path and not earlier.train.fast_path:
        raise folder.refusal("holds a run with train.fast_path=false, which is not centred")
    _require_allowed(folder, recipe, history.step)
    folder.require_no_user_files(record, checkpoint, steps)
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


def _compare(
    folder: RunFolder, inputs: Inputs, earlier: Config, then: Identity, now: Identity
) -> tuple[list[str], Correction | None]:
    """Refuse another model or other batches. Return the changes to the recipe, and the correction
    if that is why the tokens differ.
    """
    config, correction = folder.config, None
    if not (found := changes(earlier, config, FIXED)):
        if correction := find_correction(inputs, then):
            then = then | {"rows": now["rows"]}
        found = differences(then, now, earlier, config)
    if found:
        raise folder.refusal(f"holds another run: {'; '.join(found)}")
    return changes(earlier, config, RECIPE), correction


def _require_allowed(folder: RunFolder, changed: list[str], step: int) -> None:
    if changed and not folder.config.checkpoint.allow_changes:
        raise folder.refusal(
            f"holds a run that differs: {'; '.join(changed)}",
            f"Set checkpoint.allow_changes=true to go on from step {step}, or pass",
        )


def with_token_rows(folder: RunFolder, start: Start, tokens: list[TrainedToken]) -> Start:
    """A LoRA run of format 1 left every token's rows frozen. Training some now is a change."""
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
    """On the same kind of GPU, `auto` keeps its backend, as each rounds in its own way."""
    if not checkpoint or config.attention.backend != "auto":
        return config
    earlier, plan = checkpoint.state.config, checkpoint.state.choices
    if earlier["attention"]["backend"] != "auto" or plan.device != device_name:
        return config
    # The others follow in case it no longer runs here, the faster ones first.
    timed = [trial for trial in plan.attention_trials if not trial["failure"]]
    others = [trial["backend"] for trial in sorted(timed, key=lambda t: t["milliseconds"] or 0)]
    names = dict.fromkeys([plan.attention, *others, "sdpa", "eager"])
    log.info("attention: trying %s first, as before the checkpoint", plan.attention)
    return with_values(config, {"attention.backend": list(names)})


def stored_pins(config: Config) -> Pins | None:
    """Return the pins of the run in `config.output`, or None if a run there would start anew.

    A file that cannot be read is passed over here. Resuming verifies it, and says what is wrong.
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
                return pins_of(values["identity"], run)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return None


def pins_of(identity: dict[str, Any], run: Path) -> Pins:
    """A run of format 1 stored none. Its template saw the day on which it wrote its config."""
    if "pins" in identity:
        return Pins.model_validate(identity["pins"])
    if not (config := run / "config.yaml").is_file():
        return Pins()
    return Pins(template_date=datetime.date.fromtimestamp(config.stat().st_mtime))

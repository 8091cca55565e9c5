"""Find and open what a run has trained: its result, or one of its checkpoints."""

import logging
import math
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel

from finetune.artifacts.checkpoint.store import (
    COMPANIONS,
    MANIFEST,
    Checkpoint,
    CheckpointStore,
    require_checkpoint,
    step_of,
)
from finetune.artifacts.checkpoint.tensors import read_weights
from finetune.artifacts.export.companions import Files, collect_companions, read_files
from finetune.artifacts.export.load import (
    holds_model,
    load_base,
    load_trained_model,
    rewording_base_errors,
)
from finetune.artifacts.export.provenance import FILE, Provenance, read_provenance
from finetune.artifacts.export.save import TrainedModel
from finetune.artifacts.history import best_step, read_metrics
from finetune.artifacts.run_record import stored_config
from finetune.config import Config, with_values
from finetune.models.load import load_architecture, load_tokenizer
from finetune.models.lora import rebuild_adapters
from finetune.models.vocabulary import add_tokens
from finetune.training.format_1 import may_differ_by_date
from finetune.training.identity import architecture_changes, architecture_of, provenance_of
from finetune.training.inputs import Inputs, load_inputs
from finetune.training.resume import pins_of
from finetune.utils.errors import InputError
from finetune.utils.files import read_text
from finetune.utils.text import join_names

log = logging.getLogger(__name__)


Stored = Path | Checkpoint  # a path is a folder with a model or an adapter


def path_of(stored: Stored) -> Path:
    return stored if isinstance(stored, Path) else stored.path


def find_stored(source: Path, best: bool = False) -> Stored:
    """Of a run's folder: the result, else the newest whole checkpoint, or else the `best`."""
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Give a run's output folder.")
    if best:
        return find_best(source)
    # A run's own folder is no model, though it may hold a config.json of the user's.
    is_run = any((source / name).exists() for name in ("run.json", f"model/{FILE}"))
    for folder in (source, source / "model"):
        if (folder / FILE).exists() or (holds_model(folder) and not (is_run and folder == source)):
            return folder
    if step := step_of(source):
        return require_checkpoint(source, step)
    if checkpoint := CheckpointStore(source / "checkpoints").newest_whole():
        log.info("this run has no result yet, so this is its checkpoint %s", checkpoint.path.name)
        return checkpoint
    raise InputError(
        f"{source} holds no run with a result or a whole checkpoint. Give a run's output folder, "
        "or one of its checkpoints/step-N."
    )


def open_stored(stored: Stored, base_model: str | None = None) -> TrainedModel:
    """Load a result or a checkpoint on the CPU. `base_model` is where its base is now."""
    if isinstance(stored, Path):
        return load_trained_model(stored, base_model)
    config, state = stored_config(stored.state.config, stored.path), stored.state
    rebuild = _rebuild_format_1 if stored.version == 1 else _rebuild
    model, tokenizer, provenance = rebuild(stored, config, base_model)
    assert provenance
    trained = read_weights(stored.path, stored.parts)
    if config.lora.rank:
        rebuild_adapters(model, config.lora, state.choices.to_json())
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    if odd := sorted(weights.keys() ^ trained.keys()):
        raise InputError(
            f"{stored.path} and its model differ in {odd[0]}. Use the version of transformers "
            "that wrote it."
        )
    for name, weight in weights.items():
        weight.data = trained[name].view(weight.shape)
    return TrainedModel(model, tokenizer, provenance.at(state.history))


def companions_of(stored: Stored, result: TrainedModel, base_model: str | None) -> Files:
    """Return the files that go beside the weights of `result`, which is `stored` opened."""
    model, tokenizer, provenance = result
    assert provenance
    if isinstance(stored, Checkpoint) and stored.version > 1:
        return read_files(stored.path / COMPANIONS)
    has_all = isinstance(stored, Path) and provenance.version > 1 and provenance.kind != "adapter"
    source = str(stored) if has_all else base_model or provenance.base.name
    return collect_companions(model, tokenizer, source, provenance.prompt_format == "chat")


def _rebuild(checkpoint: Checkpoint, config: Config, base_model: str | None) -> TrainedModel:
    """Return the model as it was before step 1, with the checkpoint's tokenizer and end tokens."""
    provenance, folder = (
        Provenance.model_validate(checkpoint.state.origin),
        checkpoint.path / COMPANIONS,
    )
    model = _load_base(checkpoint, provenance, base_model)
    if not config.lora.rank:  # an adapter's are added by `rebuild_adapters`
        add_tokens(model, checkpoint.state.new_tokens, config.train.seed)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return TrainedModel(model, load_tokenizer(str(folder)), provenance)


def _load_base(
    checkpoint: Checkpoint, provenance: Provenance, base_model: str | None
) -> PreTrainedModel:
    model = load_base(provenance.base, base_model)
    then = checkpoint.state.identity["architecture"]
    if changed := architecture_changes(then, architecture_of(model)):
        raise InputError(
            f"the config.json of {base_model or provenance.base.name} has changed since the run: "
            f"{join_names(changed, 3)}. Put it back, or pass --base-model PATH."
        )
    return model


def _rebuild_format_1(
    checkpoint: Checkpoint, config: Config, base_model: str | None
) -> TrainedModel:
    """As `_rebuild`, for a checkpoint without a tokenizer. Its data and template are read again."""
    name, state = base_model or config.model.name, checkpoint.state
    with rewording_base_errors(config.model.name, base_model):
        load_architecture(name)
    try:
        settings = with_values(config, {"train.precision": "fp32", "model.name": name})
        pins = pins_of(state.identity, checkpoint.path.parent.parent)
        inputs = load_inputs(settings, pins, legacy=True)
    except InputError as error:
        raise InputError(
            f"{checkpoint.path} is of format 1, which needs the run's data and chat template where "
            f"they were.\n{error}"
        ) from None
    _require_same_tokens(checkpoint, inputs)
    _require_same_template(checkpoint, config)
    provenance = provenance_of(config, inputs, state.identity, state.choices)
    model = inputs.load_model(_load_base(checkpoint, provenance, base_model))
    return TrainedModel(model, inputs.tokenizer, provenance)


def _require_same_tokens(checkpoint: Checkpoint, inputs: Inputs) -> None:
    """Refuse a checkpoint of format 1 whose data, template or tokenizer now gives other tokens."""
    if inputs.corpus.digest == (identity := checkpoint.state.identity)["rows"]:
        return
    if not may_differ_by_date(inputs.data, identity):
        raise _changed(checkpoint, "the data, the chat template or the tokenizer")
    log.warning(
        "%s: its chat template saw a date that the run did not store, so a change to the template "
        "or the data cannot be ruled out",
        checkpoint.path,
    )


def _require_same_template(checkpoint: Checkpoint, config: Config) -> None:
    """Look for an edit to the template file that changes no training token, but may change a
    prompt. Only a result of the same run has the earlier text to compare it with.
    """
    path = Path(config.data.chat_template)
    if not (path.is_absolute() and path.is_file()):
        return
    run = checkpoint.path.parent.parent
    results = (run / "model", *run.glob("model-step-*"))
    saved = [
        read_text(folder / "chat_template.jinja")
        for folder in results
        if (folder / "chat_template.jinja").is_file() and _is_format_1(folder)
    ]
    if saved and read_text(path) not in saved:
        raise _changed(checkpoint, f"the chat template in {path}")
    if not saved and path.stat().st_mtime > (checkpoint.path / MANIFEST).stat().st_mtime:
        log.warning(
            "%s is newer than the checkpoint. It gives the same training tokens, but a checkpoint "
            "of format 1 cannot tell whether the rest of it has changed",
            path,
        )


def _is_format_1(folder: Path) -> bool:
    provenance = read_provenance(folder)
    return bool(provenance and provenance.version == 1)


def _changed(checkpoint: Checkpoint, what: str) -> InputError:
    return InputError(
        f"{checkpoint.path}: {what} has changed since the run. A checkpoint of format 1 takes its "
        "template and end tokens from there, so put back what the run was trained on."
    )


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
        if (provenance := read_provenance(folder)) and provenance.eval_loss.get(
            provenance.step
        ) is not None:
            if provenance.agrees_with(losses):
                models[provenance.step] = folder
            else:
                _pass_over(folder)
    store = CheckpointStore(run / "checkpoints")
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

"""Find and open what a run has trained: its saved model, or one of its checkpoints."""

import logging
import math
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from finetune.artifacts.checkpoint.store import (
    COMPANIONS,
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
    named_base,
    named_revision,
    rewording_base_errors,
)
from finetune.artifacts.export.provenance import FILE, Provenance, read_provenance
from finetune.artifacts.export.save import TrainedModel
from finetune.artifacts.history import best_step, read_metrics, standings
from finetune.artifacts.run_record import stored_config
from finetune.models.load import load_hf_config, load_tokenizer
from finetune.models.lora import rebuild_adapters
from finetune.models.multimodal import freeze_non_text
from finetune.models.vocabulary import add_tokens
from finetune.training.as_begun import tower_tensors, without_towers
from finetune.training.format_1 import reload_inputs
from finetune.training.identity import architecture_of, describe_changes, initial_provenance
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

Stored = Path | Checkpoint  # A path is a folder with a model or an adapter.


def path_of(stored: Stored) -> Path:
    return stored if isinstance(stored, Path) else stored.path


def require_base(stored: Stored, moved_to: str | None) -> tuple[str, str | None]:
    """Return the name and revision of the model that `stored` was trained from.

    If it does not say, return `moved_to`, which is from `--base-model`, or else refuse `--base`.
    """
    if isinstance(stored, Checkpoint):
        if origin := stored.state.origin:
            return origin["base"]["name"], origin["base"].get("revision")
        return stored_config(stored.state.config, stored.path).model.name, None
    if provenance := read_provenance(stored):
        return provenance.base.name, provenance.base.revision
    if name := named_base(stored) or moved_to:
        return name, named_revision(stored)
    raise InputError(f"--base: {stored} does not say what it was trained from. Leave it out.")


def load_base_config(stored: Stored, moved_to: str | None) -> PreTrainedConfig:
    """Load the base model's config, and no weights, or say why the base model cannot be loaded."""
    name, revision = require_base(stored, moved_to)
    with rewording_base_errors(name, moved_to):
        return load_hf_config(moved_to) if moved_to else load_hf_config(name, revision)


def find_stored(source: Path, best: bool = False) -> Stored:
    """Return the model or checkpoint at `source`. For a run, prefer its model to a checkpoint."""
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Give a run's output folder.")
    if best:
        return _find_best(source)
    # A run's own folder is no model, though it may hold a config.json of the user's.
    is_run = any((source / name).exists() for name in ("run.json", f"model/{FILE}"))
    for folder in (source, source / "model"):
        if (folder / FILE).exists() or (holds_model(folder) and not (is_run and folder == source)):
            return folder
    if step := step_of(source):
        return require_checkpoint(source, step)
    if checkpoint := CheckpointStore(source / "checkpoints").newest_intact():
        log.info("this run has no result yet, so this is its checkpoint %s", checkpoint.path.name)
        return checkpoint
    raise InputError(
        f"{source} holds no run with a result or a whole checkpoint. Give a run's output folder, "
        "or one of its checkpoints/step-N."
    )


def open_stored(
    stored: Stored, base_model: str | None = None, dtype: torch.dtype | None = torch.float32
) -> TrainedModel:
    """Load a model or a checkpoint on the CPU. `base_model` is where its base is now.

    `dtype` is as for `load_trained_model`. A checkpoint has the dtypes of its run.
    """
    if isinstance(stored, Path):
        return load_trained_model(stored, base_model, dtype)
    config, state = stored_config(stored.state.config, stored.path), stored.state
    if stored.version == 1:
        inputs = reload_inputs(stored, config, base_model)
        provenance = initial_provenance(config, inputs, state.identity, state.choices)
        model = inputs.load_model(_load_unchanged_base(stored, provenance, base_model))
        tokenizer = inputs.tokenizer
    else:
        provenance = Provenance.model_validate(state.origin)
        model = _load_unchanged_base(stored, provenance, base_model)
        if not config.lora.rank:  # With LoRA, `rebuild_adapters` adds the tokens.
            add_tokens(model, state.new_tokens, config.train.seed)
        model.generation_config = GenerationConfig.from_pretrained(stored.path / COMPANIONS)
        tokenizer = load_tokenizer(str(stored.path / COMPANIONS))
    trained = read_weights(stored.path, stored.num_shards)
    if config.lora.rank:
        rebuild_adapters(model, without_towers(config, model, config).lora, state.choices)
    freeze_non_text(model)
    # Earlier versions saved the towers too, or adapters on them, whose lora_B has stayed zero.
    parameters = dict(model.named_parameters())
    for name in tower_tensors(stored, model):
        saved = trained.pop(name)
        if not config.lora.rank:
            parameters[name].data = saved.view(parameters[name].shape)
    weights = {name: w for name, w in parameters.items() if w.requires_grad}
    if unmatched := sorted(weights.keys() ^ trained.keys()):
        raise InputError(
            f"{stored.path} and its model differ in {unmatched[0]}. Use the version of "
            "transformers that wrote it."
        )
    for name, weight in weights.items():
        weight.data = trained[name].view(weight.shape)
    return TrainedModel(model, tokenizer, provenance.at(state.history))


def companions_of(stored: Stored, result: TrainedModel, base_model: str | None) -> Files:
    """Return the files that go beside the weights. `result` is what `open_stored` returned."""
    model, tokenizer, provenance = result
    assert provenance
    if isinstance(stored, Checkpoint) and stored.version > 1:
        return read_files(stored.path / COMPANIONS)
    has_files = isinstance(stored, Path) and provenance.version > 1 and provenance.kind != "adapter"
    source = str(stored) if has_files else base_model or provenance.base.name
    return collect_companions(model, tokenizer, source, provenance.prompt_format == "chat")


def _load_unchanged_base(
    checkpoint: Checkpoint, provenance: Provenance, base_model: str | None
) -> PreTrainedModel:
    model = load_base(provenance.base, base_model)
    old = checkpoint.state.identity["architecture"]
    if changed := describe_changes(old, architecture_of(model)):
        raise InputError(
            f"the config.json of {base_model or provenance.base.name} has changed since the run: "
            f"{join_names(changed, 3)}. Put it back, or pass --base-model PATH."
        )
    return model


def _find_best(run: Path) -> Stored:
    """Return the kept weights with the best score, or held-out loss, in the present history.

    A step's number does not identify weights, as a run can be rolled back and trained again. So a
    model or a checkpoint counts only if its own record has the losses that metrics.jsonl has.
    """
    if not (run / "metrics.jsonl").is_file():
        raise InputError(f"--best: {run} has no metrics.jsonl. Give a run's output folder.")
    records = read_metrics(run)
    losses = {r["step"]: r["eval/loss"] for r in records if r.get("eval/loss") is not None}
    models = {}
    for folder in (*sorted(run.glob("model-step-*")), run / "model"):
        provenance = read_provenance(folder)
        if provenance and provenance.eval_loss.get(provenance.step) is not None:
            if provenance.agrees_with(losses):
                models[provenance.step] = folder
            else:
                _log_rolled_back(folder)
    store = CheckpointStore(run / "checkpoints")
    kept = {*models, *store.steps()}
    while (step := best_step(standings(records), kept)) is not None:
        if best := models.get(step) or _open_if_current(store.path(step), step, records):
            _log_best(step, records)
            return best
        kept.remove(step)
    raise InputError(
        f"--best: no step that {run} has kept has a held-out loss. Leave --best out, or train "
        "with held-out data and checkpoint.keep_best=true."
    )


def _open_if_current(path: Path, step: int, records: list[dict[str, float]]) -> Checkpoint | None:
    """Open a checkpoint, unless its losses differ from `records`, and fill in its held-out loss.

    The checkpoint lacks that loss if a stop interrupted the evaluation.
    """
    checkpoint = require_checkpoint(path, step)
    history, by_step = checkpoint.state.history, {record["step"]: record for record in records}
    for saved in history.records:
        for key in saved.keys() & {"train/loss", "eval/loss"}:
            if math.isfinite(saved[key]) and saved[key] != by_step.get(saved["step"], {}).get(key):
                _log_rolled_back(path)
                return None
    history.records[-1]["eval/loss"] = by_step[step]["eval/loss"]
    return checkpoint


def _log_rolled_back(path: Path) -> None:
    log.info("--best: passing over %s, which is from a history that was rolled back", path.name)


def _log_best(step: int, records: list[dict[str, float]]) -> None:
    by_step, ranked = {record["step"]: record for record in records}, standings(records)
    loss, score = by_step[step]["eval/loss"], by_step[step].get("eval/score")
    scored = "" if score is None else f"a score of {score:.4g} and "
    log.info("--best: step %d, with %sa held-out loss of %.4f", step, scored, loss)
    if (overall := best_step(ranked, ranked)) is not None and ranked[overall] < ranked[step]:
        better = f"the loss was lower, {by_step[overall]['eval/loss']:.4f}"
        if score is not None and by_step[overall]["eval/score"] > score:
            better = f"the score was higher, {by_step[overall]['eval/score']:.4g}"
        why = "which was not kept, as checkpoint.keep_best was off" if overall else "the base model"
        log.warning("--best: %s, at step %d, %s", better, overall, why)

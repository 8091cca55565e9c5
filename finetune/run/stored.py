"""Find and open what a run has trained: its result, or one of its checkpoints."""

import logging
from pathlib import Path

from finetune.checkpoint.store import Checkpoint, Damaged, Store, open_checkpoint, step_of
from finetune.checkpoint.tensors import read_weights
from finetune.config import with_values
from finetune.errors import InputError
from finetune.history import best_step
from finetune.inputs import load_inputs
from finetune.model.lora import rebuild_adapters
from finetune.result.load import holds_result, load_base, load_result
from finetune.result.origin import describe_origin, read_origin
from finetune.result.save import Result
from finetune.run.folder import stored_config
from finetune.run.identity import base_of
from finetune.run.metrics import read_metrics

log = logging.getLogger(__name__)

Stored = Path | Checkpoint  # a path is a folder with a model or an adapter


def path_of(stored: Stored) -> Path:
    return stored if isinstance(stored, Path) else stored.path


def find_stored(source: Path, best: bool = False) -> Stored:
    """Of a run's folder: the result, else the newest whole checkpoint, or else the `best`."""
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Give a run's output folder.")
    if best:
        source = _find_best(source)
    for folder in (source, source / "model"):
        if holds_result(folder):
            return folder
    if step := step_of(source):
        try:
            return open_checkpoint(source, step)
        except Damaged as damage:
            raise InputError(f"{source} is damaged: {damage}. Give another.") from None
    if checkpoint := Store(source / "checkpoints").newest_whole():
        log.info("this run has no result yet, so this is its checkpoint %s", checkpoint.path.name)
        return checkpoint
    raise InputError(
        f"{source} holds no run with a result or a whole checkpoint. Give a run's output folder, "
        "or one of its checkpoints/step-N."
    )


def _find_best(run: Path) -> Path:
    if not (run / "metrics.jsonl").is_file():
        raise InputError(f"--best: {run} has no metrics.jsonl. Give a run's output folder.")
    losses = {
        r["step"]: r["eval/loss"] for r in read_metrics(run) if r.get("eval/loss") is not None
    }
    store = Store(run / "checkpoints")
    kept = {step: store.path(step) for step in store.steps()}
    for folder in (*run.glob("model-step-*"), run / "model"):
        if origin := read_origin(folder):
            kept[origin.step] = folder
    if (step := best_step(losses, kept)) is None:
        raise InputError(
            f"--best: no step that {run} has kept has a held-out loss. Leave --best out, or train "
            "with held-out data and checkpoint.keep_best=true."
        )
    log.info("--best: step %d, with a held-out loss of %.4f", step, losses[step])
    if (overall := best_step(losses, losses)) is not None and losses[overall] < losses[step]:
        why = "which was not kept, as checkpoint.keep_best was off" if overall else "the base model"
        log.warning(
            "--best: the loss was lower, %.4f, at step %d, %s", losses[overall], overall, why
        )
    return kept[step]


def open_stored(stored: Stored) -> Result:
    """On the CPU. A checkpoint's data is read again: it decides the template and the end tokens."""
    if isinstance(stored, Path):
        return load_result(stored)
    state = stored.state
    config = stored_config(state.config, stored.path)
    inputs = load_inputs(with_values(config, {"train.precision": "fp32"}))
    base = base_of(config, inputs, state.identity)
    model = inputs.load_model(load_base(base))
    trained = read_weights(stored.path, stored.parts)
    if config.lora.rank:
        rebuild_adapters(model, config.lora, state.choices)
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    if odd := sorted(weights.keys() ^ trained.keys()):
        raise InputError(
            f"{stored.path} and its model differ in {odd[0]}. Use the version of transformers "
            "that wrote it."
        )
    for name, weight in weights.items():
        weight.data = trained[name].view(weight.shape)
    origin = describe_origin(config, base, inputs.data, state.choices, state.history)
    return Result(model, inputs.tokenizer, origin)

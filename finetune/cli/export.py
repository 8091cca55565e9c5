"""`finetune export`: write a run's model or one of its checkpoints as a standalone folder."""

import logging
import shlex
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from finetune.artifacts.export.companions import read_files
from finetune.artifacts.export.hub import push, require_pushable
from finetune.artifacts.export.integrity import require_intact
from finetune.artifacts.export.ollama import FILE as MODELFILE
from finetune.artifacts.export.ollama import INPUTS, ollama_files, require_importable
from finetune.artifacts.export.provenance import FILE, Provenance, read_provenance
from finetune.artifacts.export.save import TrainedModel, copy_trained_model, save_trained_model
from finetune.models.load import load_hf_config, load_tokenizer
from finetune.models.lora import merge_adapters, saved_weights
from finetune.models.storage import dequantize, frozen_block_matrices
from finetune.ops.kernels.dither import dithered
from finetune.training.stored import (
    Stored,
    companions_of,
    find_stored,
    load_base_config,
    open_stored,
    path_of,
)
from finetune.utils import durable
from finetune.utils.device import DTYPES, all_finite
from finetune.utils.errors import InputError
from finetune.utils.text import printable

log = logging.getLogger(__name__)


def export(
    source: Path,
    target: Path | None,
    *,
    merge: bool = False,
    best: bool = False,
    dtype: str | None = None,
    hub_name: str | None = None,
    public: bool = False,
    base_model: str | None = None,
    ollama: bool = False,
) -> dict[str, Any]:
    """Copy or convert `source` into `target`, and push it if asked. `source` is never changed.

    Without a `target`, a saved model is pushed from where it is. `ollama` merges any adapter,
    and adds a Modelfile.
    """
    if hub_name is not None:
        require_pushable(hub_name)
    elif public:
        raise InputError("--public is for an upload. Add --push OWNER/NAME, or leave it out.")
    stored = find_stored(source, best)
    folder = path_of(stored)
    provenance = read_provenance(stored) if isinstance(stored, Path) else None
    if isinstance(stored, Path) and not provenance:
        raise InputError(
            f"{folder} holds no run, and no {FILE} of one. Give a run's output folder."
        )
    # An adapter's config names its base model, so it cannot be copied if that model has moved.
    is_copy = provenance and not (merge or dtype or (base_model and provenance.kind == "adapter"))
    if ollama and provenance and (provenance.kind == "adapter" or provenance.version == 1):
        is_copy = False  # Format 1 does not say in its tokenizer's config whether it adds a BOS.
    if not target and (ollama or not (hub_name and is_copy)):
        raise InputError("export needs a folder to write. Add --to DIR.")
    if ollama:
        require_importable(architecture := _architecture(stored, provenance, base_model))
    if target:
        _prepare_target(target := target.resolve(), folder)
    if provenance and is_copy:
        require_intact(folder, provenance)
        if base_model:
            log.info("--base-model: this is a whole model, so its base is not loaded")
        if target:
            extras = {}
            if ollama:
                tokenizer, files = load_tokenizer(str(folder)), read_files(folder, INPUTS)
                extras = ollama_files(architecture, tokenizer, files, provenance)
            copy_trained_model(folder, _with_moved_base(provenance, base_model), target, extras)
    else:
        assert target
        provenance = _convert_and_save(stored, target, merge, dtype, base_model, ollama)
    target = target or folder
    return {
        "source": str(folder),
        "path": str(target),
        "kind": provenance.kind,
        "dtype": provenance.dtype,
        "step": provenance.step,
        "eval_loss": provenance.eval_loss.get(provenance.step),
        "url": push(target, hub_name, public) if hub_name else None,
        "modelfile": str(target / MODELFILE) if ollama else None,
    }


def _architecture(
    stored: Stored, provenance: Provenance | None, base_model: str | None
) -> PreTrainedConfig:
    """Load the config of the model that an export would hold, and no weights."""
    if not provenance or provenance.kind == "adapter":  # Only a checkpoint has no provenance here.
        return load_base_config(stored, base_model)
    try:
        return load_hf_config(str(stored))
    except InputError:
        require_intact(path_of(stored), provenance)  # Its error names a checkpoint to use instead.
        raise


def _convert_and_save(
    stored: Stored,
    target: Path,
    merge: bool,
    dtype: str | None,
    base_model: str | None,
    ollama: bool,
) -> Provenance:
    model, tokenizer, provenance = trained = open_stored(stored, base_model)
    assert provenance
    files = companions_of(stored, trained, base_model)
    provenance = _with_moved_base(provenance, base_model)
    extras = ollama_files(model.config, tokenizer, files, provenance) if ollama else {}
    if (merge or ollama) and provenance.kind == "adapter":
        dequantize(model)
        merge_adapters(model)
        provenance.kind, provenance.dtype = "merged model", None
    elif merge:
        log.info("--merge: this is a whole model, so there is nothing to merge")
    if dtype := dtype or provenance.dtype:
        _cast_weights(model, dtype, provenance.kind == "adapter")
        provenance.dtype = dtype
    result = TrainedModel(model, tokenizer, provenance)
    return save_trained_model(result, target, files=files, extras=extras)


def _with_moved_base(provenance: Provenance, base_model: str | None) -> Provenance:
    """Record the base model's new path. A Hub name is valid on any machine, so it is kept."""
    if not base_model or not Path(provenance.base.name).is_absolute():
        return provenance
    base = provenance.base.model_copy(update={"name": base_model})
    return provenance.model_copy(update={"base": base})


def _cast_weights(model: PreTrainedModel, name: str, is_adapter: bool) -> None:
    """Cast in place. The blocks' matrices are dithered as in training, to keep small updates."""
    dtype = DTYPES[name]
    for module, matrix in () if is_adapter else frozen_block_matrices(model).values():
        weight = getattr(module, matrix)
        weight.data = dithered(weight.data.flatten(0, -2), dtype).view(weight.shape)
    weights = list(saved_weights(model).values() if is_adapter else model.parameters())
    for weight in weights:
        weight.data = weight.data.to(dtype)
    if name == "fp16" and not all_finite(weights):
        raise InputError("--dtype: some weights are too large for fp16. Use bf16 or fp32.")


def _prepare_target(target: Path, source: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--to: {target} already holds something. Give a new folder.")
    if source.resolve() in target.parents:
        raise InputError(f"--to: {target} is inside what it would copy. Give another folder.")
    with durable.writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)


def render(report: dict[str, Any]) -> str:
    lines = ["The {kind} of {source} is in {path}".format(**report)]
    lines += [f"and at {report['url']}"] * bool(report["url"])
    if modelfile := report["modelfile"]:
        lines.append(f"Import it with: ollama create NAME -f {shlex.quote(modelfile)}")
    return printable("\n".join(lines))

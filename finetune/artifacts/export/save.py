"""Save a trained model as a stock transformers folder, or as a PEFT adapter."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from finetune.artifacts.export import card, companions
from finetune.artifacts.export.companions import BASE_CONFIG, Files, collect_companions
from finetune.artifacts.export.integrity import list_files
from finetune.artifacts.export.provenance import FILE, FORMAT_VERSION, Provenance
from finetune.artifacts.export.unloaded import unloaded_tensors
from finetune.models.lora import save_adapter, saved_weights
from finetune.models.lora.peft_format import ADAPTER_CONFIG
from finetune.utils import durable
from finetune.utils.device import DTYPES, all_finite
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.text import to_json

log = logging.getLogger(__name__)


class TrainedModel(NamedTuple):
    model: PreTrainedModel  # with its adapters, if it has any
    tokenizer: PreTrainedTokenizerBase
    provenance: Provenance | None  # None if finetune did not train it


def save_trained_model(
    result: TrainedModel,
    folder: Path,
    state: Mapping[str, Tensor] | None = None,
    files: Files | None = None,
    rescue: Path | None = None,
    extras: Files | None = None,
) -> Provenance:
    """Write `folder` atomically, and return the provenance that was saved in it.

    A sharded model needs its gathered `saved_weights` as `state`. `files` is the output of
    `collect_companions`. If a failure follows the weights' write, they are kept in `rescue`.
    `extras` are further files, without which the model still counts as whole.
    """
    model, tokenizer, provenance = result
    assert provenance
    state = {name: weight.detach() for name, weight in (state or saved_weights(model)).items()}
    if not all_finite(state[name] for name, _ in model.named_parameters() if name in state):
        raise RunError("the weights are not finite, so no model was saved. Lower train.lr.")
    if provenance.kind != "adapter":
        state |= unloaded_tensors(model)
    files = files or collect_companions(model, tokenizer, None, provenance.prompt_format == "chat")
    with durable.writing(folder), durable.staging(folder) as staging:
        _write_weights(model, state, provenance, staging)
        try:
            provenance = _write_metadata(provenance, files, staging)
            durable.write_files(extras or {}, staging)
            durable.commit(folder)
        except Exception as error:
            if not rescue or not staging.exists():
                raise
            kept = staging.rename(durable.unused_path(rescue))
            raise RunError(
                f"cannot complete {folder} ({first_line(error)}). Its weights are in {kept}."
            ) from None
    return provenance


def dry_run_save(result: TrainedModel, state: Mapping[str, Tensor], files: Files) -> None:
    """Do all that `save_trained_model` does, with only the tensors in `state`, and keep nothing."""
    assert result.provenance
    try:
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch, durable.writing(scratch):
            _write_weights(result.model, state, result.provenance, Path(scratch))
            _write_metadata(result.provenance, files, Path(scratch))
    except RunError:
        raise
    except Exception as error:  # transformers, peft and safetensors share no base class
        raise InputError(
            f"model.name: the trained model could not be saved ({first_line(error)}), so the run "
            "has not started. Correct that in a copy of the model's config.json."
        ) from None


def write_provenance_and_card(provenance: Provenance, folder: Path) -> None:
    """Write finetune.json and the model card. A failure to write the card is only a warning."""
    text = to_json(provenance.model_dump(mode="json"), indent=2) + "\n"
    durable.replace_text(folder / FILE, text)
    try:
        path = folder / ADAPTER_CONFIG
        mapping = json.loads(path.read_bytes()).get("auto_mapping") if path.exists() else None
        text = card.render_card(provenance, mapping and mapping["base_model_class"])
        durable.replace_text(folder / card.FILE, text)
    except Exception as error:
        log.warning("the model card was not written (%s)", first_line(error))


def copy_trained_model(
    source: Path, provenance: Provenance, folder: Path, extras: Files | None = None
) -> None:
    """Copy a saved model, and add `extras`. One of format 1 gains the base model's files too."""
    with durable.writing(folder), durable.staging(folder) as staging:
        unfinished = shutil.ignore_patterns(f"*{durable.PARTIAL_SUFFIX}")
        shutil.copytree(source, staging, ignore=unfinished, dirs_exist_ok=True)
        if provenance.version == 1:
            files = companions.base_model_files(
                provenance.base.name, provenance.prompt_format == "chat"
            )
            missing = {name: files[name] for name in files if not (staging / name).exists()}
            _write_companions(provenance, missing, staging)
        durable.write_files(extras or {}, staging)
        durable.commit(folder)


def _write_weights(
    model: PreTrainedModel, state: Mapping[str, Tensor], provenance: Provenance, folder: Path
) -> None:
    """Write the tensors and the config that goes with them, and leave `model` as it was."""
    if provenance.kind == "adapter":
        with _restoring_os_errors():
            save_adapter(model, state, provenance.base.name, folder, provenance.base.revision)
        return
    config = model.config
    original = model.generation_config, config.dtype, config.architectures
    model.generation_config = GenerationConfig()  # the real one is among the companion files
    try:
        with _restoring_os_errors(), companions.no_progress_bars():
            model.save_pretrained(folder, state_dict=dict(state))
    except OSError:
        raise
    except Exception as error:
        log.warning(
            "transformers cannot save this model (%s), so its tensors are saved under the names "
            "that they have in memory",
            first_line(error),
        )
        for unfinished in folder.glob("model*.safetensors*"):
            unfinished.unlink()
        with _restoring_os_errors():
            save_file(_without_tied_weights(state), folder / "model.safetensors", {"format": "pt"})
        config.to_json_file(folder / "config.json")
    finally:
        model.generation_config, config.dtype, config.architectures = original


def _without_tied_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Keep each tensor under the first of its names, as safetensors refuses shared memory."""
    names = {(w.data_ptr(), w.shape): name for name, w in reversed(list(state.items()))}
    return {name: state[name].contiguous() for name in names.values()}


def _write_metadata(provenance: Provenance, files: Files, folder: Path) -> Provenance:
    _write_companions(provenance, files, folder)
    update = {"version": FORMAT_VERSION, "files": list_files(folder)}
    provenance = provenance.model_copy(update=update)
    write_provenance_and_card(provenance, folder)
    return provenance


def _write_companions(provenance: Provenance, files: Files, folder: Path) -> None:
    durable.write_files({name: files[name] for name in files if name != BASE_CONFIG}, folder)
    if provenance.kind != "adapter":
        # Matrices that were trained in bf16 load as fp32, or the biases would be rounded too.
        dtype = str(DTYPES[provenance.dtype or "fp32"]).removeprefix("torch.")
        companions.make_portable(
            folder / "config.json", dtype, json.loads(files.get(BASE_CONFIG, b"{}"))
        )


@contextmanager
def _restoring_os_errors() -> Iterator[None]:
    """Turn the system's error, which safetensors gives only as text, back into an OSError."""
    try:
        yield
    except Exception as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise

"""Load a saved model or adapter, and the base model that it was trained from."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel

from finetune.artifacts.export.integrity import require_intact
from finetune.artifacts.export.provenance import Base, read_provenance
from finetune.artifacts.export.save import TrainedModel
from finetune.models.hf_compat import hub_commit
from finetune.models.load import digest_weights, load_hf_config, load_model, load_tokenizer
from finetune.models.lora import adapted_part, load_adapter
from finetune.models.lora.peft_format import ADAPTER_CONFIG
from finetune.models.multimodal import text_only
from finetune.models.published import published_format
from finetune.models.storage import leave_experts_unquantized
from finetune.utils.device import DTYPES
from finetune.utils.errors import InputError, first_line


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file()


def load_base(base: Base, moved_to: str | None = None) -> PreTrainedModel:
    """Load the base model and verify its weights' digest. `moved_to` is from `--base-model`.

    The matrices that the run held quantized are deferred, as `load_model` describes.
    """
    dtype = DTYPES[base.dtype]
    model = load_named_base(base.name, moved_to, base.revision, dtype, base.quantization)
    if part := matching_part(model, base):
        if not base.quantizes_experts and published_format(part.config) == "none":
            leave_experts_unquantized(part)
        return part
    if moved_to:
        raise InputError(
            f"--base-model: the weights of {moved_to} differ from those that the run started from "
            f"({base.name}). Give that model."
        )
    raise InputError(
        f"the weights of {base.name} have changed since the run. Put the model that it was "
        "trained on back there, or pass --base-model PATH."
    )


def matching_part(model: PreTrainedModel, base: Base) -> PreTrainedModel | None:
    """Return `model` or its text part, whichever has the weights of `base`, or else None."""
    return next((p for p in _whole_and_text_part(model) if digest_weights(p) == base.digest), None)


def _whole_and_text_part(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    yield model
    if text := text_only(model):  # Earlier versions trained some multimodal models as this.
        yield text


def load_named_base(
    name: str,
    moved_to: str | None,
    revision: str | None = None,
    dtype: torch.dtype | None = torch.float32,
    quantization: str = "none",
) -> PreTrainedModel:
    """Load `name` at `revision`, or else `moved_to`, to which the revision does not apply."""
    with rewording_base_errors(name, moved_to):
        source, revision = (moved_to, None) if moved_to else (name, revision)
        return load_model(source, dtype, quantization, revision=revision)


@contextmanager
def rewording_base_errors(name: str, moved_to: str | None) -> Iterator[None]:
    """Reword a failure to load the base model, to point at `--base-model` and not `model.name`."""
    try:
        yield
    except InputError as error:
        reason = str(error).removeprefix("model.name: ")
        if moved_to:
            raise InputError(f"--base-model: {reason}") from None
        if Path(name).is_absolute() and not holds_model(Path(name)):
            reason = f"the base model is no longer in {name}."
        fix = "Pass --base-model PATH to say where the base model is now."
        raise InputError(f"{reason.splitlines()[0]}\n{fix}") from None


def named_base(folder: Path) -> str | None:
    """Return the base model that an adapter's config names, or None if `folder` is no adapter."""
    if not (path := folder / ADAPTER_CONFIG).is_file():
        return None
    try:
        return json.loads(path.read_bytes())["base_model_name_or_path"].strip()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} names no base model. Set base_model_name_or_path.") from None


def named_revision(folder: Path) -> str | None:
    """Return the revision of the base model that an adapter's config names, if it names one."""
    if not named_base(folder):
        return None
    revision = json.loads((path := folder / ADAPTER_CONFIG).read_bytes()).get("revision")
    if not isinstance(revision, str | None):
        raise InputError(f"{path}: its revision is not text. Give a commit, or null.")
    return revision


def load_trained_model(
    folder: Path, base_model: str | None = None, dtype: torch.dtype | None = torch.float32
) -> TrainedModel:
    """Load a model or adapter on the CPU. An adapter is attached to its base model, not merged.

    Before a model with deferred matrices can run, it needs `storage.quantize` or `dequantize`.
    `dtype` is as for `load_model`. The base of a run's own adapter has the dtype of that run.
    """
    if provenance := read_provenance(folder):
        require_intact(folder, provenance)
    base = named_base(folder)
    if base is None:
        load_hf_config(str(folder))
        return TrainedModel(load_model(str(folder), dtype), load_tokenizer(str(folder)), provenance)
    if provenance:
        model = load_base(provenance.base, base_model)
    else:
        model = load_named_base(base, base_model, named_revision(folder), dtype)
        model = adapted_part(model, folder)
    try:
        load_adapter(model, folder)
        if (folder / "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(folder)
    except Exception as error:  # peft and safetensors share no base class
        raise InputError(
            f"cannot load the adapter in {folder} ({first_line(error)}). Give one of the run's "
            "checkpoints."
        ) from None
    if (folder / "tokenizer_config.json").exists():
        return TrainedModel(model, load_tokenizer(str(folder)), provenance)
    return TrainedModel(model, load_tokenizer(base_model or base, hub_commit(model)), provenance)

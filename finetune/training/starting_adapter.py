"""Open the adapter that a run trains further, with what its own run recorded and saved."""

import os
import shlex
from pathlib import PurePath
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedModel

from finetune.artifacts.checkpoint.store import checksum
from finetune.artifacts.export.companions import GENERATION_CONFIG, TOKENIZER_CONFIG
from finetune.artifacts.export.load import matching_part
from finetune.artifacts.export.locate import adapter_folder
from finetune.artifacts.export.provenance import BeganFrom, Provenance, public_name, read_provenance
from finetune.config import Config
from finetune.models.lora import ADAPTER_WEIGHTS
from finetune.models.lora.peft_options import SavedAdapter, read_adapter
from finetune.utils.errors import InputError, first_line


class StartingAdapter(NamedTuple):
    name: str  # a folder or a Hub name
    saved: SavedAdapter
    provenance: Provenance | None  # None if finetune did not train it
    digest: str  # the checksum of its weights

    @property
    def quantization(self) -> str | None:
        """Return the `model.quantization` that it was trained with, if that is known."""
        if not self.provenance:
            return None
        return self.provenance.settings.get("model.quantization", "none")

    @property
    def quantizes_experts(self) -> bool:
        """Return False for a QLoRA adapter of a version that left the experts unquantized."""
        if not self.provenance or self.quantization == "none":
            return True
        return self.provenance.base.quantizes_experts

    def revision_of(self, base: str) -> str | None:
        """Return the revision that it was trained on, if `base` is the Hub model that it names."""
        name, revision = self.saved.options.base_model_name_or_path, self.saved.options.revision
        if self.provenance:
            name, revision = self.provenance.base.name, self.provenance.base.revision
        is_named = base == (name or "").strip() and not os.path.isdir(base)  # noqa: PTH112
        return (revision or None) if is_named else None

    def tokenizer_source(self, base: str) -> str:
        """Return the adapter's folder if a tokenizer was saved there, and else `base`."""
        return str(self.saved.folder) if (self.saved.folder / TOKENIZER_CONFIG).exists() else base

    def require_own_base(self, model: PreTrainedModel, name: str) -> None:
        """Compare the weights of `model` with those that the adapter records, if it does."""
        if self.provenance and not matching_part(model, self.provenance.base):
            raise InputError(
                f"the weights of {name} differ from those that the adapter in {self.name} was "
                "trained on. Pass --base-model PATH to say where that model is now."
            )

    def restore_generation_config(self, model: PreTrainedModel) -> None:
        """Give `model` the generation config, and so the end tokens, that the adapter has."""
        if not (path := self.saved.folder / GENERATION_CONFIG).exists():
            return
        try:
            model.generation_config = GenerationConfig.from_pretrained(self.saved.folder)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot load {path} ({first_line(error)}). Correct it.") from None

    def describe(self) -> BeganFrom:
        """Describe the adapter without a local path. A run's `model/` gets the run's name."""
        path = self.saved.folder.absolute()
        name = public_name(self.name)
        if PurePath(name).name == name and (path.parent / "run.json").exists():
            name = f"{public_name(str(path.parent))}/{name}"
        if not (earlier := self.provenance):
            return BeganFrom(name=name, digest=self.digest)
        return BeganFrom(
            name=name,
            digest=self.digest,
            step=earlier.step,
            objective=earlier.objective,
            data=earlier.data,
            began_from=earlier.began_from,
        )


def open_adapter(name: str) -> StartingAdapter:
    folder = adapter_folder(name)
    merge_hint = "Merge it with PEFT's merge_and_unload()"
    if provenance := read_provenance(folder):
        merge_hint = f"Run `finetune export {shlex.quote(str(folder))} --merge --to DIR`"
    saved = read_adapter(folder, merge_hint)
    return StartingAdapter(name, saved, provenance, checksum(folder / ADAPTER_WEIGHTS))


def tokenizer_source(config: Config) -> str:
    """Return the folder or the Hub name of the tokenizer that a run of `config` uses."""
    name, adapter = config.model.name, config.model.adapter
    return open_adapter(adapter).tokenizer_source(name) if adapter else name

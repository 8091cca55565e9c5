"""Read an adapter's config, and refuse the PEFT options that training would not reproduce."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from finetune.models.lora.peft_format import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from finetune.utils.errors import InputError
from finetune.utils.files import read_text

# These may have any value, as they change no output or only say which layers the tensors are for.
_HARMLESS = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size", "eva_config"),
)
# These must have one of the values. The other initialisations change the base model's weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "eva"),
}
TokenIds = list[Annotated[int, Field(ge=0, lt=2**24)]]


class Options(BaseModel):
    """The entries of adapter_config.json that training honours, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Annotated[int, Field(ge=1, le=2**16)] = 8
    lora_alpha: Annotated[int, Field(ge=1, le=2**20)] = 8
    lora_dropout: float = 0
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: TokenIds | dict[str, TokenIds] | None = None
    ensure_weight_tying: bool = False


class SavedAdapter(NamedTuple):
    folder: Path
    options: Options
    merge_hint: str  # how to merge it, as the start of a sentence

    def refusal(self, reason: str) -> InputError:
        return _refusal(self.folder, reason, self.merge_hint)


def _refusal(folder: Path, reason: str, merge_hint: str) -> InputError:
    return InputError(
        f"the adapter in {folder} cannot be trained further: {reason}. {merge_hint}, and give the "
        "result as model.name."
    )


def read_adapter(folder: Path, merge_hint: str) -> SavedAdapter:
    """Read the adapter's config. An option that is not known here must be unset, off or empty."""
    path = folder / ADAPTER_CONFIG
    try:
        entries = {"peft_type": None, **json.loads(read_text(path))}
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{path} is not a JSON object. Copy the adapter again.") from None

    def refusal(key: str) -> InputError:
        value = json.dumps(entries[key])[:80]
        return _refusal(folder, f"its {ADAPTER_CONFIG} has {key}={value}", merge_hint)

    for key, value in entries.items():
        is_known = key in _HARMLESS or key in Options.model_fields
        if (value not in _ALLOWED[key]) if key in _ALLOWED else (value and not is_known):
            raise refusal(key)
    try:
        options = Options.model_validate(entries)
    except ValidationError as error:
        raise refusal(str(error.errors()[0]["loc"][0])) from None
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"the adapter in {folder} has no {ADAPTER_WEIGHTS}. Copy it again or, if its weights "
            "are in a .bin file, save it again with PEFT."
        )
    return SavedAdapter(folder, options, merge_hint)

"""Read from its config how a published checkpoint is quantized."""

import re
from typing import Any

from transformers import PreTrainedConfig

from finetune.utils.errors import InputError


def published_format(architecture: PreTrainedConfig) -> str:
    """Return "nf4", "fp4", "mxfp4" or "none". Refuse a checkpoint in any other format."""
    if not (settings := _settings(architecture)):
        return "none"
    method = settings.get("quant_method")
    if method == "mxfp4":
        return "mxfp4"
    if method in ("bitsandbytes", None) and settings.get("load_in_4bit"):
        method = settings.get("bnb_4bit_quant_type", "fp4")
        if method in ("nf4", "fp4"):
            return method
    elif settings.get("load_in_8bit"):
        method = "8-bit bitsandbytes"
    raise InputError(
        f"model.name: {architecture.name_or_path!r} is quantized with "
        f"{method or 'an unknown method'}. Give the unquantized model, or one in 4-bit "
        "bitsandbytes or MXFP4."
    )


def is_skipped(architecture: PreTrainedConfig, name: str) -> bool:
    """Return True if the config says that the parameter `name` was left unquantized."""
    settings = _settings(architecture)
    entries = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or ()
    # An entry is a run of the path's parts, in which a star stands for anything.
    patterns = (re.escape(f".{entry}.").replace(r"\*", ".*") for entry in entries)
    return any(re.search(pattern, f".{name}.") for pattern in patterns)


def copy_quantization_config(source: PreTrainedConfig, target: PreTrainedConfig) -> None:
    if settings := _settings(source):
        target.quantization_config = settings


def remove_quantization_config(architecture: PreTrainedConfig) -> None:
    for config in (architecture, architecture.get_text_config()):
        vars(config).pop("quantization_config", None)


def _settings(architecture: PreTrainedConfig) -> dict[str, Any]:
    for config in (architecture, architecture.get_text_config()):
        if settings := getattr(config, "quantization_config", None):
            return settings if isinstance(settings, dict) else settings.to_dict()
    return {}

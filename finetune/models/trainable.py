"""Refuse, by its config alone, a checkpoint that is not a causal language model."""

from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from finetune.models.multimodal import is_multimodal
from finetune.utils.errors import InputError

# The ends of the class names of checkpoints that have another head, and what each is.
_OTHER_HEADS = {
    "ForMaskedLM": "an encoder",
    "Classification": "a classifier",
    "ForMultipleChoice": "a classifier",
    "ForQuestionAnswering": "a span extractor",
}


def require_known_type(name: str, entries: dict[str, Any]) -> None:
    """Refuse a model that transformers has no code for. `entries` are those of its config.json."""
    model_type = entries.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return
    if entries.get("auto_map"):
        raise InputError(
            f"model.name: {name!r} needs remote code, which finetune never runs. Give a model of "
            "a type that transformers has built in."
        )
    if model_type:
        raise InputError(
            f"model.name: transformers {transformers.__version__} does not know the model_type "
            f"of {name!r}, {model_type!r}. Upgrade transformers, or give another model."
        )


def require_causal_lm(name: str, architecture: PreTrainedConfig) -> None:
    has_class = type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if kind := _other_kind(name, architecture):
        raise InputError(
            f"model.name: {name!r} is not a causal language model, but {kind}. Give one that is."
        )
    if not (has_class or is_multimodal(architecture)):
        raise InputError(f"model.name: {name!r} is not a causal language model. Give one that is.")


def _other_kind(name: str, architecture: PreTrainedConfig) -> str | None:
    classes, text = architecture.architectures or (), architecture.get_text_config()
    if architecture.is_encoder_decoder:
        return "an encoder-decoder"
    for end, kind in _OTHER_HEADS.items():
        if any(saved_as.endswith(end) for saved_as in classes):
            return kind
    # Encoders such as BERT have a causal LM class too, but it is causal only with `is_decoder`.
    is_decoder = getattr(architecture, "is_decoder", False) or getattr(text, "causal", False)
    if type(architecture) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return "an encoder"
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or getattr(text, "is_causal", True) is False:
        return "an encoder"
    if classes and _lacks_lm_head(name, architecture):
        return "an embedding model"
    return None


def _lacks_lm_head(name: str, architecture: PreTrainedConfig) -> bool:
    """Return True for a backbone alone, unless its embedding was trained to be its head too."""
    mapping = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    has_class = type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_class or architecture.architectures != [mapping.get(architecture.model_type)]:
        return False
    if "For" in architecture.architectures[0]:  # Llama 4's only class has a head.
        return False
    if not getattr(architecture, "tie_word_embeddings", False):
        return True
    # sentence-transformers saves this file.
    source, options = str(Path(name).expanduser()), {"_raise_exceptions_for_missing_entries": False}
    options["_raise_exceptions_for_connection_errors"] = False
    return bool(transformers.utils.cached_file(source, "modules.json", **options))

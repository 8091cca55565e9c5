"""The config keys that `finetune eval` takes as KEY=VALUE. This imports no torch."""

from collections.abc import Sequence

from finetune.config import apply_overrides
from finetune.utils.errors import InputError
from finetune.utils.text import join_names, quote_short

LOCATION_KEYS = ("data.train", "data.eval")  # say where a run's own data is now
# These say how to read `--data`.
READING_KEYS = (
    *(f"data.{name}" for name in ("format", "columns", "split", "eval_split", "subset")),
    *(f"data.{name}" for name in ("encoding", "on_error", "reasoning", "max_length", "overlong")),
    *("data.chat_template", "data.template_kwargs"),
)


def require_known_overrides(overrides: Sequence[str], has_data: bool) -> None:
    """Refuse keys that `eval` would not use, or that would change which examples were held out."""
    apply_overrides({"model.name": "unused", "data.train": "unused"}, overrides)
    for key in (override.partition("=")[0] for override in overrides):
        is_reading = ".".join(key.split(".")[:2]) in READING_KEYS
        if is_reading if has_data else key in LOCATION_KEYS:
            continue
        options = {"metric": "--metric", "max_examples": "--max-examples"}
        options |= {"max_new_tokens": "--max-new-tokens", "precision": "--precision"}
        if option := options.get(key.rpartition(".")[2]):
            raise InputError(f"{key}: eval takes that as {option}.")
        if is_reading:
            raise InputError(
                f"{key}: the held-out examples are read as the run read them. Leave it out, or "
                "name other examples with --data."
            )
        raise InputError(
            f"eval does not take {quote_short(key)}. With --data it takes "
            f"{join_names(READING_KEYS)}; without, data.train or data.eval for data that has moved."
        )

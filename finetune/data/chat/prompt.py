"""From a prompt to its tokens: those that training put before an answer."""

import datetime
from typing import Literal

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.template import Template
from finetune.data.tokenizer import Piece, Splicer, leading_ids
from finetune.utils.errors import BadRecord, InputError

PromptFormat = Literal["chat", "raw"]


def render_prompt(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    system: str | None,
    asker: str,
    date: datetime.date | None = None,
) -> str:
    """Render `prompt` as a user's message. `asker` is the key or option that gave it.

    As in training, a turn marker in it stays text, and the template sees `date` as today.
    """
    _require_unicode(prompt + (system or ""), asker)
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        return Template(tokenizer, tokenizer.chat_template, date).prompt(messages)
    except BadRecord as fault:
        raise InputError(f"{asker}: {fault}") from None


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    form: PromptFormat,
    positions: int | None,
    asker: str,
) -> list[int]:
    """A chat's `text` is rendered, and has its own BOS. `positions` are the model's."""
    if form == "raw":
        _require_unicode(text, asker)
    ids = Splicer(tokenizer).encode([Piece("", text)])[0] or []
    if form == "raw" and ids[: len(lead := leading_ids(tokenizer))] != lead:
        ids = lead + ids
    if not ids:
        raise InputError(f"{asker}: it is empty. Give some text.")
    if positions and len(ids) >= positions:
        raise InputError(
            f"{asker}: it has {len(ids):,} tokens, which leave no room in the model's "
            f"{positions:,} positions. Shorten it."
        )
    return ids


def _require_unicode(text: str, asker: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{asker}: it is not valid Unicode. Give UTF-8 text.") from None

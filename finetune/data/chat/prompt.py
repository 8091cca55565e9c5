"""Turn an inference prompt into the same tokens that training puts before an answer."""

import datetime
from typing import Literal

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.template import ChatTemplate
from finetune.data.tokenizer import Piece, PieceEncoder, leading_special_ids
from finetune.utils.errors import BadRecord, InputError

PromptFormat = Literal["chat", "raw"]


def render_prompt(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    system: str | None,
    option: str,
    date: datetime.date | None = None,
) -> str:
    """Render `prompt` as a user message. Errors name `option`, the key or flag that gave it.

    As in training, a turn marker in the prompt stays text, and the template sees `date` as today.
    """
    _require_unicode(prompt + (system or ""), option)
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    try:
        return ChatTemplate(tokenizer, tokenizer.chat_template, date).prompt(messages)
    except BadRecord as fault:
        raise InputError(f"{option}: {fault}") from None


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    prompt_format: PromptFormat,
    max_positions: int | None,
    option: str,
) -> list[int]:
    """Tokenize a prompt. Raw text gains any BOS, while a rendered chat prompt brings its own."""
    if prompt_format == "raw":
        _require_unicode(text, option)
    ids = PieceEncoder(tokenizer).encode([Piece("", text)])[0] or []
    if prompt_format == "raw" and ids[: len(bos_ids := leading_special_ids(tokenizer))] != bos_ids:
        ids = bos_ids + ids
    if not ids:
        raise InputError(f"{option}: it is empty. Give some text.")
    if max_positions and len(ids) >= max_positions:
        raise InputError(
            f"{option}: it has {len(ids):,} tokens, which leave no room in the model's "
            f"{max_positions:,} positions. Shorten it."
        )
    return ids


def _require_unicode(text: str, option: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{option}: it is not valid Unicode. Give UTF-8 text.") from None

"""Turn an inference prompt into the same tokens that training puts before an answer."""

import datetime
import re
from typing import Literal

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.probes import ANSWER, ASSISTANT, THOUGHT, USER
from finetune.data.chat.reasoning import BlockState
from finetune.data.chat.render import Options
from finetune.data.chat.template import ChatTemplate
from finetune.data.formats.messages import REASONING, Message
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
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    template = ChatTemplate(tokenizer, tokenizer.chat_template, date)
    return render_conversation(template, messages, option)


def render_conversation(template: ChatTemplate, messages: list[Message], option: str) -> str:
    """Render the prompt for the answer that follows `messages`. Errors name `option`."""
    _require_unicode("".join(message["content"] for message in messages), option)
    try:
        return template.prompt(messages)
    except BadRecord as fault:
        raise InputError(f"{option}: {fault}") from None


def read_answer(template: ChatTemplate, text: str, inline_reasoning: bool = False) -> Message:
    """Return the message that training would have taught as the generated `text`.

    The message lacks what the template puts around an answer and its reasoning, so that a later
    prompt shows or hides these as in training. `inline_reasoning` is `data.reasoning=inline`.
    """
    prompt = template.renderer.probe([USER], generation_prompt=True)
    probes = [ASSISTANT]
    if template.renderer.dialect.reasoning_key and not inline_reasoning:
        probes.append(ASSISTANT | {REASONING: THOUGHT})
    for probe in reversed(probes):
        taught, _ = template.answers.complete([USER, probe], prompt, Options(), [])
        if match := re.fullmatch(_as_pattern(taught), text, re.DOTALL):
            parts = match.groupdict()
            reasoning = {REASONING: parts[THOUGHT]} if parts.get(THOUGHT, "").strip() else {}
            return {"role": "assistant", "content": parts[ANSWER], **reasoning}
    if block := template.answers.block:
        prefix, state = block.block_prefix(prompt)
        text = prefix + text if state is BlockState.OPEN else text
    return {"role": "assistant", "content": text}


def _as_pattern(taught: str) -> str:
    """Return a regex for a probe's answer, with a group for each placeholder."""
    pattern = r"\s*".join(map(re.escape, re.split(r"\s+", taught)))
    for name in (THOUGHT, ANSWER):
        pattern = pattern.replace(name, f"(?P<{name}>.*?)", 1)
    return pattern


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

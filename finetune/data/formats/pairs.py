"""Turn a record into the chosen and the rejected sample of a preference pair.

The prompt, and each side, may be text or messages. A side is either an answer that follows the
prompt, or a whole conversation or text that starts with it. Only what follows the start that both
sides share is trained.
"""

import re
from typing import Any

from finetune.data.findings import Finding
from finetune.data.formats import records
from finetune.data.formats.messages import Message, MessageReader
from finetune.data.formats.records import Cells, Completion, Sample, is_message_list
from finetune.data.formats.transcripts import is_transcript, shared_prompt, transcript_messages
from finetune.data.io import cells, layouts
from finetune.data.io.layouts import Layout, normalize_name
from finetune.utils.errors import BadRecord

Turns = list[tuple[Message, bool]]  # each message, with whether it may be trained

# Two answers may well both start with a shorter prompt, as they do after "Hello".
MIN_REPEATED_WORDS = 4
_OPENS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']\s*:""")
_NAMES_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")
_NAMES_CONTENT = re.compile(r"""["'](content|value|tool_calls)["']\s*:""")
_NAME_THE_PROMPT = "Add the prompt, or name its column as data.columns.prompt."


def with_parsed_messages(record: Cells, layout: Layout) -> Cells:
    """Parse the prompt and the answers where they are messages in JSON text, as in a CSV file."""
    read = {*map(normalize_name, (*layout.prompt, layout.answer, layout.rejected or ""))}
    parsed = {
        name: cells.parse_json(value, name)
        for name, value in record.items()
        if isinstance(value, str) and _OPENS_MESSAGES.match(value) and normalize_name(name) in read
        if _NAMES_ROLE.search(value) and _NAMES_CONTENT.search(value)
    }
    return record | parsed if parsed else record


def read_pair(record: Cells, layout: Layout, reader: MessageReader) -> list[Sample]:
    """Return the chosen and the rejected sample, which are both completions or both chats."""
    names = [layout.answer, layout.rejected or ""]
    sides = [_side(record, name) for name in names]
    prompt = _prompt(record, layout)
    texts = [side for side in sides if isinstance(side, str)]
    if len(texts) == 2 and isinstance(prompt, str):
        transcripts = all(is_transcript(text) or not text.strip() for text in texts)
        if layout.prompt and not prompt.strip() and not transcripts:
            raise BadRecord(f"{layout.prompt[0]!r}, the prompt, is empty. Fill it in.")
        if transcripts and all(prompt.strip() in text for text in texts if text.strip()):
            prompt = ""
        if layout.format == "completion":
            return _completions(prompt, texts, reader)
        if transcripts:
            sides = [transcript_messages(text) for text in texts]
        elif is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
            prompt, sides = transcript_messages(prompt)[:-1], [text.strip() for text in texts]
        elif not prompt.strip():
            raise BadRecord(
                "the sides are plain texts, which do not say where the user's message ends. Name "
                "the prompt's column as data.columns.prompt, or unset data.format."
            )
        else:
            sides = list(_without_prompt(prompt, texts, reader))
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
    history = _turns(prompt, layout.prompt[0], reader) if prompt else []
    turns = [_turns(side, name, reader) for side, name in zip(sides, names, strict=True)]
    return _chats(record, layout, _conversations(history, turns, layout))


def _side(record: Cells, name: str) -> str | list[Any]:
    value = cells.required(record, (name,))
    if isinstance(value, dict):  # ShareGPT gives each side as one message.
        return [value]
    return value if value == [] or is_message_list(value) else cells.as_text(value, name)


def _prompt(record: Cells, layout: Layout) -> str | list[Any]:
    """Return the prompt's text or messages, or "" if the record has none apart from its sides."""
    if not layout.prompt:
        return ""
    value = cells.optional(record, layout.prompt[:1])
    if len(layout.prompt) == 1:
        if value is None or value == []:
            return ""
        if is_message_list(value):
            return value
        if normalize_name(layout.prompt[0]) in layouts.MESSAGES:
            return cells.as_list(value, layout.prompt[0])
    text = records.prompt_text(record, layout)
    if layout.format != "alpaca":
        return text
    question = records.alpaca_question(text, record, layout)
    history = records.alpaca_history(record)
    return [*history, {"role": "user", "content": question}] if history else question


def _without_prompt(prompt: str, texts: list[str], reader: MessageReader) -> list[str]:
    """Remove the prompt from the texts if both start with it."""
    is_long = len(prompt.split(None, MIN_REPEATED_WORDS)) >= MIN_REPEATED_WORDS
    if not (is_long and all(text.startswith(prompt) for text in texts)):
        return texts
    reader.findings.append(Finding("repeated_prompt"))
    return [text[len(prompt) :] for text in texts]


def _completions(prompt: str, texts: list[str], reader: MessageReader) -> list[Sample]:
    if prompt.strip():
        return [Completion(prompt, text) for text in _without_prompt(prompt, texts, reader)]
    if texts[0] == texts[1] or not all(text.strip() for text in texts):
        return [Completion("", text) for text in texts]  # The encoder drops and counts these.
    if not (prompt := shared_prompt(*texts)).strip():
        raise BadRecord(f"there is no prompt, and the sides share no start. {_NAME_THE_PROMPT}")
    return [Completion(prompt, text[len(prompt) :]) for text in texts]


def _turns(value: str | list[Any], column: str, reader: MessageReader) -> Turns:
    items = [{"role": "assistant", "content": value}] if isinstance(value, str) else value
    try:
        return list(zip(*reader.read(items, column), strict=True))
    except BadRecord as fault:
        raise BadRecord(f"in {column!r}, {fault}") from None


def _messages(turns: Turns) -> list[Message]:
    return [message for message, _ in turns]


def _starts_with(turns: Turns, start: Turns) -> bool:
    return _messages(turns[: len(start)]) == _messages(start)


def _is_answer(turns: Turns, index: int) -> bool:
    return turns[index][0]["role"] == "assistant"


def _conversations(prompt: Turns, sides: list[Turns], layout: Layout) -> list[Turns]:
    """Return each side as a whole conversation, from its first message."""
    if _messages(prompt) in map(_messages, sides) and prompt and _is_answer(prompt, -1):
        prompt = []  # The column is a copy of one side.
    elif prompt and _is_answer(prompt, -1) and _messages(prompt[-1:]) in map(_messages, sides):
        prompt = prompt[:-1]  # The column ends in a copy of one side.
    wholes = {
        index: _with_prompt(prompt, side, layout)
        for index, side in enumerate(sides)
        if _has_own_start(prompt, side)
    }
    if len(wholes) == 1:  # The other side is only an answer, to the same prompt.
        [whole] = wholes.values()
        if not (prompt and _starts_with(whole, prompt)):
            prompt = whole[:-1] if _is_answer(whole, -1) else whole
    elif not wholes and not prompt and any(sides):
        raise BadRecord(f"there is no prompt before the two answers. {_NAME_THE_PROMPT}")
    elif not wholes and prompt and _is_answer(prompt, -1):
        raise BadRecord(
            f"{layout.prompt[0]!r} ends with an answer, so the pair answers nothing. Remove that "
            "message."
        )
    return [wholes.get(index) or [*prompt, *side] for index, side in enumerate(sides)]


def _has_own_start(prompt: Turns, side: Turns) -> bool:
    """Return True if a side has more than what the assistant says next, such as a greeting."""
    if not side or not _is_answer(side, 0):
        return bool(side)
    if prompt:
        return _starts_with(side, prompt)
    return any(message["role"] == "user" for message, _ in side)


def _with_prompt(prompt: Turns, side: Turns, layout: Layout) -> Turns:
    """Return the conversation of a side that repeats the prompt, or that follows on from it."""
    if _starts_with(side, prompt):
        return side
    if prompt[0][0]["role"] == "system" != side[0][0]["role"]:
        return [prompt[0], *_with_prompt(prompt[1:], side, layout)]
    said = "".join("".join(message["content"].split()) for message, _ in side)
    if all("".join(message["content"].split()) in said for message, _ in prompt):
        return side
    if _is_answer(prompt, -1):
        return [*prompt, *side]
    raise BadRecord(
        f"a side is a whole conversation, but {layout.prompt[0]!r} is not in it. Mend one, or add "
        f"{layout.prompt[0]!r} to data.columns.ignore."
    )


def _chats(record: Cells, layout: Layout, sides: list[Turns]) -> list[Sample]:
    """Return the conversations with all that they share as untrained context."""
    chosen, rejected = map(_messages, sides)
    alike = [first == second for first, second in zip(chosen, rejected, strict=False)]
    shared = [*alike, False].index(False)
    if chosen == rejected:
        shared -= 1  # The encoder drops and counts a pair with the same answer on both sides.
    elif shared < len(alike):
        for message in chosen[shared], rejected[shared]:
            if message["role"] != "assistant":
                raise BadRecord(
                    f"the two sides differ in message {shared + 1}, a {message['role']} message, "
                    "so they answer different prompts. Mend one."
                )
        if not shared:
            raise BadRecord(f"there is no prompt before the two answers. {_NAME_THE_PROMPT}")
    masks = [[trained and i >= shared for i, (_, trained) in enumerate(side)] for side in sides]
    if any(any(mask) and not mask[shared] for mask in masks):
        raise BadRecord(
            f"the two sides differ in message {shared + 1}, which is not trained, so they answer "
            "different prompts. Mend one."
        )
    return [
        records.conversation(record, layout, messages, mask)
        for messages, mask in zip((chosen, rejected), masks, strict=True)
    ]

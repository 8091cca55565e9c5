"""Turn a record into samples, each a prompt with its completion or a conversation.

The columns that a record's layout does not read are searched for labels and for unused text.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from finetune.config.schema import Columns, template_variables
from finetune.data.findings import Finding
from finetune.data.formats.messages import REASONING, Message, MessageReader, read_tools
from finetune.data.io import cells, layouts
from finetune.data.io.cells import as_text, optional, optional_text, required
from finetune.data.io.layouts import Layout, Names, find_name, normalize_name
from finetune.data.io.records import MAX_CHARACTERS, TOO_LARGE
from finetune.utils.errors import BadRecord

Cells = dict[str, Any]  # one record, by column name

_BAD_LABELS = ("no", "bad", "wrong", "incorrect", "rejected", "undesirable", "-1")
# If one of these columns goes unused, any value in it gets a warning. In others, only prose does.
_MEANINGFUL_COLUMNS = {
    *(*layouts.SYSTEM, *layouts.ALPACA_INPUT, *layouts.HISTORY, *layouts.TOOLS),
    *(*layouts.VARIABLES, "instruction", "passage", "choices", "options", "reasoning"),
    *("weight", "loss", "loss_mask"),
}
# Three words, or a phrase in a script that has no spaces (Thai, kana and Han).
_PROSE = re.compile(r"[^\W\d_]\S*+\s++\S++\s++\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{6}")


class Completion(NamedTuple):
    prompt: str | None  # None for plain text
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # whether each message is trained
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}  # for the chat template

    @property
    def trained_turns(self) -> tuple[int, ...]:
        """The indices of the messages to train. The first never is, as it has no prompt."""
        return tuple(index for index, trained in enumerate(self.trained) if trained and index)


Sample = Completion | Chat


def columns_of(content: Cells | str) -> Cells:
    value = cells.parse_json(content) if isinstance(content, str) else content
    if is_message_list(value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRecord('each record must be one object, like {"text": "..."}.')
    return value


def _cell(record: Cells, name: str) -> str:
    return as_text(required(record, (name,)), name)


def _join_paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def prompt_text(record: Cells, layout: Layout) -> str:
    if len(layout.prompt) == 1:
        return _cell(record, layout.prompt[0])
    return _join_paragraphs(*(optional_text(record, (name,)) for name in layout.prompt))


def _text(record: Cells, layout: Layout, _: MessageReader) -> list[Sample]:
    return [Completion(None, _cell(record, layout.answer))]


def _completion(record: Cells, layout: Layout, reader: MessageReader) -> list[Sample]:
    is_pair_side = layout.answer.casefold() in layouts.PAIR
    answer_is_chat = is_pair_side and is_message_list(optional(record, (layout.answer,)))
    if answer_is_chat or is_message_list(required(record, layout.prompt[:1])):
        return _chat(record, layout, reader)
    return [Completion(prompt_text(record, layout), _cell(record, layout.answer))]


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def alpaca_history(record: Cells) -> list[Message]:
    history = []
    for pair in cells.as_list(optional(record, layouts.HISTORY) or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' must hold pairs of a question and its answer. Mend it.")
        history += _exchange(*(as_text(text, "history") for text in pair))
    return history


def alpaca_question(instruction: str, instance: Cells, layout: Layout) -> str:
    """Join an instruction and its input, unless the layout's prompt has that column already."""
    prompt_columns = set(map(normalize_name, layout.prompt))
    inputs = [(name,) for name in layouts.ALPACA_INPUT if name not in prompt_columns]
    return _join_paragraphs(instruction, *(optional_text(instance, names) for names in inputs))


def _alpaca(record: Cells, layout: Layout, reader: MessageReader) -> list[Sample]:
    history, instances = alpaca_history(record), [record]
    answer_columns: Names = (layout.answer,)
    if layout.answer == layouts.INSTANCES:
        items = cells.as_list(required(record, answer_columns), layout.answer)
        instances = [cells.as_object(item, layout.answer) for item in items]
        answer_columns = ("output", *layouts.ANSWERS)
    instruction = prompt_text(record, layout)
    shared_size = len(instruction) + sum(len(turn["content"]) for turn in history)
    if len(instances) * shared_size > MAX_CHARACTERS:
        raise BadRecord(f"with its instruction before each instance, {TOO_LARGE}")
    samples: list[Sample] = []
    for instance in instances:
        question = alpaca_question(instruction, instance, layout)
        answer = as_text(required(instance, answer_columns), answer_columns[0])
        messages, trained = reader.read([*history, *_exchange(question, answer)], "history")
        samples.append(conversation(record, layout, messages, trained))
    return samples


def _chat(record: Cells, layout: Layout, reader: MessageReader) -> list[Sample]:
    answer = required(record, (layout.answer,))
    if not layout.prompt:
        return [conversation(record, layout, *reader.read(answer, layout.answer))]
    prompt = required(record, layout.prompt[:1])
    if not is_message_list(prompt):
        prompt = [{"role": "user", "content": prompt_text(record, layout)}]
    if isinstance(answer, dict):  # ShareGPT gives each side of a preference pair as one message
        answer = [answer]
    elif not is_message_list(answer):
        answer = [{"role": "assistant", "content": as_text(answer, layout.answer)}]
    elif answer[: len(prompt)] == prompt and (
        layout.label or layout.answer.casefold() in layouts.PAIR
    ):
        answer = answer[len(prompt) :]  # Preference data often repeats the prompt.
    messages, trained = reader.read([*prompt, *answer], layout.answer, in_prompt=len(prompt))
    return [conversation(record, layout, messages, trained)]


def conversation(
    record: Cells, layout: Layout, messages: list[Message], trained: list[bool]
) -> Chat:
    if layout.reasoning:
        _add_reasoning(record, layout.reasoning, messages)
    if len(record) == 1:
        return Chat(messages, trained)
    if (system := optional_text(record, layouts.SYSTEM)).strip():
        opening = {"role": "system", "content": system}
        if not messages or messages[0]["role"] != "system":
            messages, trained = [opening, *messages], [False, *trained]
        elif messages[0] != opening:
            raise BadRecord("the system column and the system message differ. Keep one.")
    return Chat(messages, trained, read_tools(optional(record, layouts.TOOLS)), _variables(record))


def _add_reasoning(record: Cells, column: str, messages: list[Message]) -> None:
    required(record, (column,))
    if (reasoning := optional_text(record, (column,))).strip():
        if not messages or messages[-1]["role"] != "assistant" or REASONING in messages[-1]:
            raise BadRecord(
                f"{column!r} is the last answer's reasoning, but the last message is no answer, or "
                "has its own. Keep one."
            )
        messages[-1][REASONING] = reasoning


def _variables(record: Cells) -> dict[str, Any]:
    if not (given := optional(record, layouts.VARIABLES)) or given != given:
        return {}
    # Parquet gives every record all keys, with null for those that it lacked.
    values = cells.as_object(given, layouts.VARIABLES[0]).items()
    variables = {name: cells.restore_numbers(value) for name, value in values if value is not None}
    try:
        return template_variables(json.loads(json.dumps(variables, default=str)))
    except ValueError as error:
        raise BadRecord(f"{layouts.VARIABLES[0]!r} must hold {error}. Remove it.") from None


# Each format's function, from a record to its samples.
FORMATS: dict[str, Callable[[Cells, Layout, MessageReader], list[Sample]]] = {
    "text": _text,
    "completion": _completion,
    "alpaca": _alpaca,
    "chat": _chat,
}


@lru_cache(maxsize=4096)
def unused_columns(layout: Layout, columns: Columns, names: Names) -> Names:
    used = {*layout.columns, *map(normalize_name, columns.ignore or ())}
    return tuple(name for name in names if normalize_name(name) not in used)


def ignores_preference_pair(record: Cells, unused: Names) -> bool:
    """Return True if the layout leaves out both sides of a preference pair."""
    sides = (find_name(unused, (side,)) for side in layouts.PAIR)
    return len(unused) > 1 and all(name and record[name] for name in sides)


def find_unused_text(record: Cells, unused: Names) -> list[Finding]:
    """Return a finding for each unused column that seems to matter for training."""
    findings = []
    if ignores_preference_pair(record, unused):
        findings.append(Finding("preference_pair"))
        unused = tuple(name for name in unused if normalize_name(name) not in layouts.PAIR)
    for name in unused:
        is_negative = (
            normalize_name(name) in layouts.LABELS and str(record[name]).lower() in _BAD_LABELS
        )
        if is_negative or _contains_text(record[name], normalize_name(name) in _MEANINGFUL_COLUMNS):
            findings.append(Finding("unused_column", name))
    return findings


def _contains_text(value: Any, any_value: bool) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_contains_text(item, any_value) for item in items)
    if isinstance(value, str):
        return bool(value.strip() if any_value else _PROSE.search(value))
    return any_value and value is not None and value == value


def read_label(record: Cells, layout: Layout, columns: Columns, unused: Names) -> str:
    """Say what the record's label calls its answer: "good", "bad", "zero", "other" or "".

    A 0 may mean a bad answer or class 0, which only the source's other labels can tell apart.
    A column that `data.columns.label` names always means good or bad.
    """
    if columns.label:
        if (flag := cells.as_flag(optional(record, (columns.label,)))) is None:
            raise BadRecord(f"{columns.label!r}, the label, must be true or false. Mend it.")
        return "good" if flag else "bad"
    if layout.format == "text" or not (name := find_name(unused, layouts.LABELS)):
        return ""
    if (value := record[name]) is None or value == "":
        return ""
    if (flag := cells.as_flag(value)) is None:
        return "other"
    return "good" if flag else "bad" if str(value).strip().lower() == "false" else "zero"

"""Turn a record into what it teaches: a prompt with its completion, or a conversation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from finetune.data import layouts
from finetune.data.cells import as_list, as_object, as_text, optional, optional_text, required
from finetune.data.json_values import parse_json
from finetune.data.layouts import Layout
from finetune.data.messages import Message, read_messages, read_tools
from finetune.data.readers.base import MOST_CHARACTERS, TOO_LARGE
from finetune.errors import BadRecord

Columns = dict[str, Any]


class Pair(NamedTuple):
    prompt: str | None  # None for plain text
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # for each message
    tools: list[dict[str, Any]] | None = None


Sample = Pair | Chat


def columns_of(content: Columns | str) -> Columns:
    value = parse_json(content) if isinstance(content, str) else content
    if _holds_messages(value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRecord('each record must be one object, like {"text": "..."}.')
    return value


def _cell(record: Columns, name: str) -> str:
    return as_text(required(record, (name,)), name)


def _joined(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _prompt(record: Columns, layout: Layout) -> str:
    if len(layout.prompt) == 1:
        return _cell(record, layout.prompt[0])
    return _joined(*(optional_text(record, (name,)) for name in layout.prompt))


def _text(record: Columns, layout: Layout) -> list[Sample]:
    return [Pair(None, _cell(record, layout.answer))]


def _completion(record: Columns, layout: Layout) -> list[Sample]:
    if _holds_messages(required(record, layout.prompt[:1])):
        return _chat(record, layout)
    return [Pair(_prompt(record, layout), _cell(record, layout.answer))]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _alpaca(record: Columns, layout: Layout) -> list[Sample]:
    history = []
    for pair in as_list(optional(record, layouts.HISTORY) or [], "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord("'history' must hold pairs of a question and its answer. Mend it.")
        history += _exchange(*(as_text(text, "history") for text in pair))
    instances = [record]
    answers: layouts.Names = (layout.answer,)
    if layout.answer == layouts.INSTANCES:
        items = as_list(required(record, answers), layout.answer)
        instances = [as_object(item, layout.answer) for item in items]
        answers = ("output", *layouts.ANSWERS)
    instruction = _prompt(record, layout)
    shared = len(instruction) + sum(len(turn["content"]) for turn in history)
    if len(instances) * shared > MOST_CHARACTERS:
        raise BadRecord(f"with its instruction before each instance, {TOO_LARGE}")
    taken = set(map(layouts.normal_name, layout.prompt))
    inputs = [(name,) for name in layouts.ALPACA_INPUT if name not in taken]
    samples: list[Sample] = []
    for instance in instances:
        question = _joined(instruction, *(optional_text(instance, i) for i in inputs))
        answer = as_text(required(instance, answers), answers[0])
        messages, trained = read_messages([*history, *_exchange(question, answer)], "history")
        samples.append(_conversation(record, messages, trained))
    return samples


def _chat(record: Columns, layout: Layout) -> list[Sample]:
    answer = required(record, (layout.answer,))
    if not layout.prompt:
        return [_conversation(record, *read_messages(answer, layout.answer))]
    prompt = required(record, layout.prompt[:1])
    if not _holds_messages(prompt):
        prompt = [{"role": "user", "content": _prompt(record, layout)}]
    if not _holds_messages(answer):
        answer = [{"role": "assistant", "content": as_text(answer, layout.answer)}]
    messages, trained = read_messages([*prompt, *answer], layout.answer)
    return [_conversation(record, messages, [False] * len(prompt) + trained[len(prompt) :])]


def _conversation(record: Columns, messages: list[Message], trained: list[bool]) -> Chat:
    if (system := optional_text(record, layouts.SYSTEM)).strip():
        opening = {"role": "system", "content": system}
        if not messages or messages[0]["role"] != "system":
            messages, trained = [opening, *messages], [False, *trained]
        elif messages[0] != opening:
            raise BadRecord("the system column and the system message differ. Keep one.")
    return Chat(messages, trained, read_tools(optional(record, layouts.TOOLS)))


FORMATS: dict[str, Callable[[Columns, Layout], list[Sample]]] = {
    "text": _text,
    "completion": _completion,
    "alpaca": _alpaca,
    "chat": _chat,
}

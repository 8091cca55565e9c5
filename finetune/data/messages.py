"""OpenAI's and ShareGPT's messages, in the one form that chat templates take."""

from typing import Any

from finetune.data.cells import as_list, as_object, as_text, optional, required
from finetune.data.json_values import with_numbers
from finetune.data.layouts import normal_name
from finetune.errors import BadRecord

Message = dict[str, Any]

# A conversation is rendered once for each answer, so its cost grows with the square of this.
MOST_MESSAGES = 2000
_CALL = "call"
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
    _CALL: ("function_call", "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


def read_messages(value: Any, column: str) -> tuple[list[Message], list[bool]]:
    """The messages, and whether each is an answer to train on."""
    items = as_list(value, column)
    if len(items) > MOST_MESSAGES:
        raise BadRecord(f"more messages than the limit of {MOST_MESSAGES:,}. Split the record.")
    messages, trained = [], []
    for number, item in enumerate(items, 1):
        try:
            if not isinstance(item, dict):
                raise BadRecord('it must be an object, like {"role": "user", "content": "..."}.')
            message = _message(item)
            says_something = bool(message["content"].strip() or "tool_calls" in message)
            trained.append(message["role"] == "assistant" and says_something and _counts(item))
            messages.append(message)
        except BadRecord as fault:
            raise BadRecord(f"message {number}: {fault}") from None
    return messages, trained


def _message(item: dict[str, Any]) -> Message:
    spelling = as_text(required(item, ("role", "from", "speaker"), "key"), "role")
    if not (role := _ROLES.get(spelling) or _ROLES.get(normal_name(spelling))):
        raise BadRecord(f"unknown role {spelling[:60]!r}. Use system, user, assistant or tool.")
    names = ("content", "value", "text")
    calls = item.get("tool_calls") or item.get("function_call")
    content = optional(item, names) if calls else required(item, names, "key")
    if role == _CALL:
        role, calls, content = "assistant", content, None
        if not calls:
            raise BadRecord("the tool call is empty. Add it, or remove the message.")
    message: Message = {"role": role, "content": "" if calls and not content else _text(content)}
    if calls:
        if role != "assistant":
            raise BadRecord(f"a {role} message cannot call tools. Make its role assistant.")
        is_list = isinstance(calls, list) or str(calls).lstrip().startswith("[")
        message["tool_calls"] = list(
            map(_call, as_list(calls, "tool_calls") if is_list else [calls])
        )
    if len(item) > 2:
        message |= {key: as_text(item[key], key) for key in _PASSED_ON if item.get(key)}
    return message


def _counts(item: dict[str, Any]) -> bool:
    if (weight := item.get("weight")) is None:
        return True
    if (spelled := as_text(weight, "weight").removesuffix(".0")) not in ("0", "1", "false", "true"):
        raise BadRecord(f"a weight of {spelled[:20]}. Use 1 to train the answer, or 0 not to.")
    return spelled in ("1", "true")


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    texts = []
    for part in content:
        if isinstance(part, dict):
            if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
                raise BadRecord(f"a part of type {kind!r:.40} is not text. Remove it.")
            part = required(part, ("text",), "key")
        texts.append(as_text(part, "content"))
    return "".join(texts)


def _call(value: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's format has a string."""
    call = as_object(value, "tool_calls")
    function = as_object(call.get("function") or call, "function")
    name = as_text(required(function, ("name",), "key"), "name")
    arguments = as_object(optional(function, ("arguments", "parameters")) or {}, "arguments")
    identity = {"id": as_text(call["id"], "id")} if call.get("id") else {}
    function = {"name": name, "arguments": with_numbers(arguments)}
    return identity | {"type": "function", "function": function}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [with_numbers(as_object(tool, "tools")) for tool in as_list(value or [], "tools")]
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None

"""Normalize OpenAI's, Anthropic's and ShareGPT's messages.

A `Message` has `role` and `content`, a string, and may have `reasoning`, `tool_calls`, `name` and
`tool_call_id`. So `len(message) == 2` means that a message is plain text.
"""

from typing import Any

from finetune.config.roles import CALL_ROLE, MESSAGE_KEYS, ROLE_ALIASES
from finetune.data.findings import Finding
from finetune.data.io import cells
from finetune.data.io.cells import as_list, as_object, as_text, optional, required
from finetune.data.io.layouts import normalize_name
from finetune.utils.errors import BadRecord

Message = dict[str, Any]

REASONING = "reasoning"
# A conversation is rendered once for each answer, so its cost grows with the square of this.
MAX_MESSAGES = 2000
_ROLES = {alias: role for role, aliases in ROLE_ALIASES.items() for alias in aliases}
_ROLE_KEYS, _CONTENT_KEYS = MESSAGE_KEYS["role"], MESSAGE_KEYS["content"]
_CALL_KEYS, _PASSTHROUGH_KEYS = ("tool_calls", "function_call"), ("name", "tool_call_id")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "think")
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "think")
# The keys with which other trainers mask a message, each with the value that means it is trained.
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight"), True),
    **dict.fromkeys(("loss_scale", "has_loss", "train", "training", "trainable", "learn"), True),
    "masked": False,
}


class MessageReader:
    """Normalizes lists of messages, and adds whatever it has to ignore to `findings`."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def read(self, value: Any, column: str, in_prompt: int = 0) -> tuple[list[Message], list[bool]]:
        """Return the messages, and whether each is trained. The first `in_prompt` never are."""
        items = as_list(value, column)
        if len(items) > MAX_MESSAGES:
            raise BadRecord(f"more messages than the limit of {MAX_MESSAGES:,}. Split the record.")
        messages, trained = list[Message](), list[bool]()
        for number, item in enumerate(items, 1):
            try:
                if not isinstance(item, dict):
                    raise BadRecord(
                        'it must be an object, like {"role": "user", "content": "..."}.'
                    )
                *results, message = self._messages(item)
                messages += *results, message
                trained += [False] * len(results)
                trained.append(self._is_trained(item, message) and number > in_prompt)
            except BadRecord as fault:
                raise BadRecord(f"message {number}: {fault}") from None
        return messages, trained

    def _messages(self, item: dict[str, Any]) -> list[Message]:
        """Normalize one message. Tool results among its parts become messages before it."""
        alias = as_text(required(item, _ROLE_KEYS, "key"), "role")
        if not (role := _ROLES.get(alias) or _ROLES.get(normalize_name(alias))):
            raise BadRecord(f"unknown role {alias[:60]!r}. Use system, user, assistant or tool.")
        if len(item) == 2 and role != CALL_ROLE and isinstance(text := _content(item), str):
            return [{"role": role, "content": text}]
        calls = optional(item, _CALL_KEYS[:1]) or optional(item, _CALL_KEYS[1:])
        reasoning = self._reasoning(item, role)
        may_be_empty = calls or reasoning
        content = (
            optional(item, _CONTENT_KEYS) if may_be_empty else required(item, _CONTENT_KEYS, "key")
        )
        if role == CALL_ROLE:
            role, calls, content = "assistant", content, ""
            if not calls:
                raise BadRecord("the tool call is empty. Add it, or remove the message.")
        parts = _group_parts("" if may_be_empty and not _has_value(content) else content)
        if calls:
            is_list = isinstance(calls, list) or str(calls).lstrip().startswith("[")
            parts["calls"] += as_list(calls, "tool_calls") if is_list else [calls]
        if role != "assistant" and (parts["calls"] or parts["reasoning"]):
            act = "call tools" if parts["calls"] else "reason"
            raise BadRecord(f"a {role} message cannot {act}. Make its role assistant.")

        message: Message = {"role": role, "content": "".join(parts["text"])}
        if parts["calls"]:
            message["tool_calls"] = list(map(_read_tool_call, parts["calls"]))
        message |= {key: as_text(item[key], key) for key in _PASSTHROUGH_KEYS if item.get(key)}
        message |= reasoning
        if (more := "\n\n".join(parts["reasoning"])).strip() and more != message.get(REASONING):
            message[REASONING] = "\n\n".join(filter(None, (message.get(REASONING), more)))
        self._note_unknown_keys(item, role)
        has_more = len(message) > 2 or message["content"]
        return [*parts["results"], *([message] if has_more or not parts["results"] else [])]

    def _reasoning(self, item: dict[str, Any], role: str) -> Message:
        if role not in ("assistant", CALL_ROLE):
            return {}
        given = (value for key, value in item.items() if _is_reasoning(key, value))
        # Servers return the same reasoning under two keys.
        texts = dict.fromkeys(map(_reasoning_text, given))
        reasoning = "\n\n".join(text for text in texts if text.strip())
        return {REASONING: reasoning} if reasoning else {}

    def _is_trained(self, item: dict[str, Any], message: Message) -> bool:
        is_answer = message["role"] == "assistant"
        flags = [] if len(item) == 2 else _loss_flags(item, is_answer)
        if not is_answer:
            if flags and all(flags):
                self.findings.append(Finding("prompt_marked_trained"))
            return False
        if not all(flags):
            self.findings.append(Finding("mask_overridden"))
        says_something = message["content"].strip() or "tool_calls" in message
        return bool(says_something or REASONING in message) and all(flags)

    def _note_unknown_keys(self, item: dict[str, Any], role: str) -> None:
        known = (*_ROLE_KEYS, *_CONTENT_KEYS, *_CALL_KEYS, *_LOSS_FLAGS)
        for key, value in item.items():
            is_known = normalize_name(key) in known or key in _PASSTHROUGH_KEYS
            is_reasoning = role == "assistant" and _is_reasoning(key, value)
            if _has_value(value) and not (is_known or is_reasoning):
                self.findings.append(Finding("unknown_key", key))
        parts = _content(item)
        for part in parts if isinstance(parts, list) else ():  # a part cannot be masked alone
            flags = _LOSS_FLAGS.keys() & part.keys() if isinstance(part, dict) else ()
            self.findings += (
                Finding("unknown_key", f"content[].{f}") for f in flags if _has_value(part[f])
            )


def _has_value(value: Any) -> bool:
    """Return False for an empty value, or the null or NaN with which tables fill absent keys."""
    return value is not None and value == value and value not in ("", [], {})


def _is_reasoning(key: str, value: Any) -> bool:
    return (
        normalize_name(key) in _REASONING_KEYS and _has_value(value) and not isinstance(value, bool)
    )


def _content(item: dict[str, Any]) -> Any:
    return item.get("content", item.get("value"))


def _loss_flags(item: dict[str, Any], strict: bool) -> list[bool]:
    """Return, for each of the message's loss flags, whether it asks for training."""
    flags = []
    for key, value in item.items():
        if (means_yes := _LOSS_FLAGS.get(normalize_name(key))) is not None and _has_value(value):
            if (flag := cells.as_flag(value)) is not None:
                flags.append(flag == means_yes)
            elif strict:
                yes, no = ("1", "0") if means_yes else ("0", "1")
                raise BadRecord(
                    f"a {key} of {as_text(value, key)[:20]}. Use {yes} to train the answer, or "
                    f"{no} not to."
                )
    return flags


def _group_parts(content: Any) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "calls": [], "results": []}
    for part in content if isinstance(content, list) else [as_text(content, "content")]:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if not isinstance(part, dict):
            parts["text"].append(as_text(part, "content"))
        elif kind in _TEXT_PARTS:
            parts["text"].append(as_text(required(part, ("text",), "key"), "content"))
        elif kind in _REASONING_PARTS:
            parts["reasoning"].append(_reasoning_text(part))
        elif kind == "tool_use":
            parts["calls"].append(part | {"arguments": part.get("input")})
        elif kind == "tool_result":
            result = {"role": "tool", "content": _tool_result_text(part.get("content") or "")}
            if call_id := part.get("tool_use_id"):
                result["tool_call_id"] = as_text(call_id, "id")
            parts["results"].append(result)
        else:
            raise BadRecord(f"a part of type {kind!r:.40} is not text. Remove it.")
    return parts


def _tool_result_text(content: Any) -> str:
    parts = _group_parts(content)
    texts = parts.pop("text")
    if any(parts.values()):
        raise BadRecord("a tool's result holds a part that is not text. Remove it.")
    return "".join(texts)


def _reasoning_text(value: Any) -> str:
    """Flatten reasoning, which is a text, a list of steps, or an object around either."""
    if isinstance(value, list):
        return "\n\n".join(map(_reasoning_text, value))
    if isinstance(value, dict):
        keys = (*_REASONING_KEYS, "text", "content", "summary")
        if value.keys().isdisjoint(keys):
            raise BadRecord("its reasoning is an object without a 'text'. Make it text.")
        return _reasoning_text(next((value[key] for key in keys if _has_value(value.get(key))), ""))
    return as_text(value, "reasoning")


def _read_tool_call(value: Any) -> dict[str, Any]:
    """Normalize a tool call to OpenAI's form, but with its arguments as an object."""
    call = as_object(value, "tool_calls")
    function = as_object(call.get("function") or call, "function")
    name = as_text(required(function, ("name",), "key"), "name")
    given = optional(function, ("arguments", "parameters", "args"))
    arguments = as_object(given or {}, "arguments")
    call_id = {"id": as_text(call["id"], "id")} if call.get("id") else {}
    function = {"name": name, "arguments": cells.restore_numbers(arguments)}
    return call_id | {"type": "function", "function": function}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [
        cells.restore_numbers(as_object(tool, "tools")) for tool in as_list(value or [], "tools")
    ]
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None

"""Probes: short conversations whose texts are placeholders.

No code knows a chat template by name. Each fact about one, such as its stop token, is found by
rendering a probe and looking at where the placeholders land.
"""

from typing import Any


def placeholder(label: object) -> str:
    """Return a text that no template writes by itself, and that none trims or escapes."""
    return f"zq{label}zq"


def tool_calls(count: int, label: object = "") -> list[dict[str, Any]]:
    """Return tool calls whose names and arguments are placeholders."""
    calls = []
    for index in range(count):
        name, value = placeholder(f"{label}call{index}"), placeholder(f"{label}value{index}")
        function = {"name": name, "arguments": {"key": value}}
        # Some templates insist on an id of nine characters.
        calls.append({"id": f"call{index:05}", "type": "function", "function": function})
    return calls


QUESTION, ANSWER, THOUGHT, TOOL = map(placeholder, ("question", "answer", "thought", "tool"))
CALL, ARGUMENT = placeholder("call0"), placeholder("value0")  # the name and value in CALLER's call
USER: dict[str, Any] = {"role": "user", "content": QUESTION}
ASSISTANT: dict[str, Any] = {"role": "assistant", "content": ANSWER}
CALLER: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": tool_calls(1)}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "a key"}}}
_FUNCTION = {"name": TOOL, "description": "a tool", "parameters": _SCHEMA | {"required": ["key"]}}
TOOLS = [{"type": "function", "function": _FUNCTION}]

"""Refuse a conversation if the chat template would silently drop a part of it."""

import json
from functools import cache, lru_cache
from typing import NamedTuple

from finetune.data.chat.answers import AnswerRenderer
from finetune.data.chat.probes import TOOL, TOOLS, USER, placeholder, tool_calls
from finetune.data.chat.render import TEMPLATE_FIX, Options, Renderer
from finetune.data.formats.messages import Message
from finetune.utils.errors import BadRecord


class Outline(NamedTuple):
    """The structure of a message, without its texts."""

    role: str
    has_text: bool
    calls: int
    has_arguments: bool

    @classmethod
    def of(cls, message: Message) -> "Outline":
        calls = message.get("tool_calls", ())
        has_arguments = any(call["function"]["arguments"] for call in calls)
        return cls(message["role"], bool(message["content"].strip()), len(calls), has_arguments)


class CoverageCheck:
    """Renders a probe with a conversation's outline, and looks for each of its placeholders."""

    def __init__(self, renderer: Renderer, answers: AnswerRenderer) -> None:
        self._renderer, self._answers = renderer, answers
        self._dropped_parts = lru_cache(maxsize=1024)(self._probe_conversation)
        self._dropped_of_call = lru_cache(maxsize=256)(self._probe_call)

    def require_complete(
        self, messages: list[Message], turns: tuple[int, ...], options: Options
    ) -> None:
        """Raise BadRecord if a part is dropped, up to the last answer whose index is in `turns`."""
        outlines = tuple(map(Outline.of, messages[: turns[-1] + 1]))
        missing = self._dropped_parts(outlines, bool(options.tools), json.dumps(options.variables))
        if parts := " or ".join(missing):
            raise BadRecord(f"the chat template has no place for {parts}. {TEMPLATE_FIX}")

    def _probe_conversation(
        self, outlines: tuple[Outline, ...], has_tools: bool, variables: str
    ) -> list[str]:
        """Name the parts of a conversation that no prompt or answer would show."""
        messages, options = _probe_messages(outlines), _options(has_tools, variables)

        @cache
        def prompt_before(end: int) -> str:
            return self._renderer.probe(messages[:end], options, generation_prompt=True)

        answers = [index for index, outline in enumerate(outlines) if outline.role == "assistant"]
        last = len(messages) - (outlines[-1].role == "assistant")
        if not prompt_before(last):
            return []  # rendering the record itself will raise the template's error
        missing = {"the list of tools"} if has_tools and TOOL not in prompt_before(last) else set()
        for index, outline in enumerate(outlines):
            if outline.role == "assistant":
                if part := outline.calls and self._dropped_of_call(outline, has_tools, variables):
                    missing.add(part)
            elif outline.has_text and placeholder(index) not in prompt_before(last):
                # A template may forget a message later, but not before it has been answered.
                answered = next((answer for answer in answers if answer > index), last)
                if placeholder(index) not in prompt_before(answered):
                    is_late = outline.role == "system" and index
                    missing.add("a later system message" if is_late else f"{outline.role} messages")
        return sorted(missing)

    def _probe_call(self, outline: Outline, has_tools: bool, variables: str) -> str | None:
        """Name the part of an answer with tool calls that would not come before its stop token."""
        options, [answer] = _options(has_tools, variables), _probe_messages((outline,))
        prompt = self._renderer.render([USER], options, generation_prompt=True)
        functions = [call["function"] for call in answer["tool_calls"]]
        text, _ = self._answers.complete([USER, answer | {"content": ""}], prompt, options, [])
        if not all(shown := [function["name"] in text for function in functions]):
            return "several tool calls in one message" if any(shown) else "tool calls"
        if outline.has_arguments and not all(f["arguments"]["key"] in text for f in functions):
            return "a tool call's arguments"
        if outline.has_text:
            try:
                text, _ = self._answers.complete([USER, answer], prompt, options, [])
            except BadRecord:
                text = ""
            if functions[-1]["name"] not in text:
                return "text beside a tool call"
        return None


def _options(has_tools: bool, variables: str) -> Options:
    return Options(TOOLS if has_tools else None, json.loads(variables))


def _probe_messages(outlines: tuple[Outline, ...]) -> list[Message]:
    """Build a probe from outlines. Each tool result answers the next unanswered call."""
    messages, calls = [], []
    for index, outline in enumerate(outlines):
        message: Message = {"role": outline.role, "content": placeholder(index) * outline.has_text}
        if outline.calls:
            message["tool_calls"] = calls = tool_calls(outline.calls, index)
        elif outline.role == "tool" and calls:
            message |= {"tool_call_id": calls[0]["id"], "name": calls[0]["function"]["name"]}
            calls = calls[1:] or calls
        messages.append(message)
    return messages

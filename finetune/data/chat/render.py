"""Render messages with a chat template, in the spelling that the template expects.

Templates differ in what they take: content as a string or as a list of parts, a call's arguments
as an object or as JSON text, reasoning under one of several keys. Nothing here knows a template by
name. Each fact is found by rendering a probe, a short conversation whose texts are placeholders,
and looking at where the placeholders land.
"""

import datetime
import json
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from finetune.data.formats.messages import REASONING, Message
from finetune.utils.errors import BadRecord, InputError, first_line

TemplateSource = str | dict[str, str]  # a tokenizer may have another template for tools
Tools = list[dict[str, Any]] | None

TEMPLATE_FIX = "Set data.chat_template=plain, or name a file with another template."
THINKING_PART = "a content part"  # in place of a key, for templates that want reasoning as one
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", THINKING_PART)
_SWITCH_NAME = re.compile(r"(?<![\w.'\"<|/])\w*(?:think|reason)\w*", re.ASCII)


def placeholder(label: object) -> str:
    """Return a text that no template writes by itself, and that none trims or escapes."""
    return f"zq{label}zq"


QUESTION, ANSWER, THOUGHT, TOOL = map(placeholder, ("question", "answer", "thought", "tool"))
USER: Message = {"role": "user", "content": QUESTION}
ASSISTANT: Message = {"role": "assistant", "content": ANSWER}


def probe_calls(count: int, label: object = "") -> list[dict[str, Any]]:
    """Return tool calls whose names and arguments are placeholders."""
    return [
        {
            "id": f"call{index:05}",  # some templates insist on nine characters
            "type": "function",
            "function": {
                "name": placeholder(f"{label}call{index}"),
                "arguments": {"key": placeholder(f"{label}value{index}")},
            },
        }
        for index in range(count)
    ]


class Options(NamedTuple):
    """What a template takes beside the messages."""

    tools: Tools = None
    variables: Mapping[str, Any] = {}


CALLER: Message = {"role": "assistant", "content": "", "tool_calls": probe_calls(1)}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "a key"}}}
_FUNCTION = {"name": TOOL, "description": "a tool", "parameters": _SCHEMA | {"required": ["key"]}}
WITH_TOOLS = Options([{"type": "function", "function": _FUNCTION}])


class Dialect(NamedTuple):
    """How a template wants its messages converted."""

    content_parts: bool = False
    json_arguments: bool = False
    null_content: bool = False  # of a message that only calls tools
    reasoning_key: str | None = None
    merges_reasoning: bool = False  # reasoning and text have one place there, and not both

    def convert(self, message: Message) -> Message:
        if len(message) == 2 and not self.content_parts:
            return message
        converted = dict(message)
        if self.merges_reasoning and {"tool_calls", REASONING} <= message.keys():
            converted[REASONING] = "\n\n".join(
                filter(None, (message[REASONING], message["content"]))
            )
            converted["content"] = ""
        content = converted["content"]
        parts = [{"type": "text", "text": content}]
        if self.content_parts:
            converted["content"] = parts
        if (reasoning := converted.pop(REASONING, None)) and self.reasoning_key == THINKING_PART:
            converted["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        elif reasoning and self.reasoning_key:
            converted[self.reasoning_key] = reasoning
        if calls := message.get("tool_calls"):
            if self.json_arguments:
                converted["tool_calls"] = list(map(_with_json_arguments, calls))
            if self.null_content and not converted["content"]:
                converted["content"] = None
        return converted


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class Renderer:
    """Gives what `apply_chat_template` gives, without its set-up for each call.

    `date` is the day that a template sees when it calls `strftime_now`. None leaves it the clock.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: TemplateSource,
        date: datetime.date | None = None,
    ) -> None:
        self._sources = source if isinstance(source, dict) else {"default": source}
        self.text = "\n".join(self._sources.values())
        self.clock = {"strftime_now": date.strftime} if date else {}
        self._variables = tokenizer.special_tokens_map | self.clock

    def render(
        self,
        messages: list[Message],
        options: Options = Options(),  # noqa: B008  (it is immutable)
        generation_prompt: bool = False,
        dialect: Dialect | None = None,
    ) -> str:
        """With `generation_prompt`, the text ends in the generation prompt."""
        name = "tool_use" if options.tools and "tool_use" in self._sources else "default"
        converted = list(map((dialect or self.dialect).convert, messages))
        try:
            return render_jinja_template(
                [converted],
                tools=options.tools,
                chat_template=self._sources[name],
                add_generation_prompt=generation_prompt,
                **{**self._variables, **options.variables},
            )[0][0]
        except Exception as error:  # a template can raise anything
            raise BadRecord(
                f"the chat template refuses it: {first_line(error)}. {TEMPLATE_FIX}"
            ) from None

    def probe(self, *args: Any, **kwargs: Any) -> str:
        """As `render`, but a conversation that the template refuses gives an empty text."""
        try:
            return self.render(*args, **kwargs)
        except BadRecord:
            return ""

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.text))

    @cached_property
    def thinking_variants(self) -> list[dict[str, bool]]:
        """No variables, and then each setting of a name that might turn thinking on or off."""
        names = dict.fromkeys(_SWITCH_NAME.findall(self.text))
        return [{}, *({name: value} for value, name in product((True, False), names))]

    @cached_property
    def dialect(self) -> Dialect:
        """The first spelling of each part that the template shows in its rendering."""
        dialect = self._content_dialect()
        for json_arguments, null_content in product((False, True), repeat=2):
            candidate = dialect._replace(json_arguments=json_arguments, null_content=null_content)
            if placeholder("value0") in self.probe([USER, CALLER], WITH_TOOLS, dialect=candidate):
                dialect = candidate
                break
        # Some templates show reasoning only beside a tool call, or only with thinking on.
        for key in _REASONING_KEYS:
            candidate = dialect._replace(reasoning_key=key)
            if self.reads("thinking" if key == THINKING_PART else key):
                rendering = self.probe_reasoning(candidate)
                if rendering and "'type': 'thinking'" not in rendering:  # a list printed whole
                    return candidate._replace(merges_reasoning=self._shares_slot(candidate))
        return dialect

    def _shares_slot(self, dialect: Dialect) -> bool:
        """Return True if text and reasoning before a call look alike, and exclude each other."""
        text, reasoning, both = (
            self.probe([USER, CALLER | fields], WITH_TOOLS, dialect=dialect)
            for fields in (
                {"content": THOUGHT},
                {REASONING: THOUGHT},
                {"content": ANSWER, REASONING: THOUGHT},
            )
        )
        return THOUGHT in text and text == reasoning and not (ANSWER in both and THOUGHT in both)

    def probe_reasoning(self, dialect: Dialect | None = None) -> str:
        """Return the rendering of a probe whose reasoning shows, or "" if it never does."""
        answers = (ASSISTANT, None), (CALLER, WITH_TOOLS.tools)
        for variables, (answer, tools) in product(self.thinking_variants, answers):
            messages = [USER, answer | {REASONING: THOUGHT}]
            rendering = self.probe(messages, Options(tools, variables), dialect=dialect)
            if THOUGHT in rendering:
                return rendering
        return ""

    def _content_dialect(self) -> Dialect:
        plain, in_parts = Dialect(), Dialect(content_parts=True)
        for dialect in (plain, in_parts):
            if ANSWER in self.probe([USER, ASSISTANT], dialect=dialect):
                return dialect
        # A template that fails on everything is no fault of a record.
        try:
            self.render([USER, ASSISTANT], dialect=plain)
        except BadRecord as fault:
            raise InputError(f"data.chat_template: on a simple exchange, {fault}") from None
        raise InputError(f"data.chat_template: the template leaves answers out. {TEMPLATE_FIX}")

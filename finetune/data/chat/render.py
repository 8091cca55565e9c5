"""Render messages with a chat template, converting them to the form that it expects."""

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from finetune.data.chat.probes import ANSWER, ARGUMENT, ASSISTANT, CALLER, THOUGHT, TOOLS, USER
from finetune.data.formats.messages import REASONING, Message
from finetune.utils.errors import BadRecord, InputError, first_line

TemplateSource = str | dict[str, str]  # a tokenizer may have another template for tools

TEMPLATE_FIX = "Set data.chat_template=plain, or name a file with another template."
THINKING_PART = "a content part"  # stands for a key if reasoning goes into a content part
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", THINKING_PART)
_SWITCH_NAME = re.compile(r"(?<![\w.'\"<|/])\w*(?:think|reason)\w*", re.ASCII)


class Options(NamedTuple):
    """The inputs of a chat template beside the messages."""

    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}


class Dialect(NamedTuple):
    """The form in which one chat template expects its messages."""

    content_parts: bool = False  # content is a list of typed parts, and not a string
    json_arguments: bool = False  # a call's arguments are JSON text, and not an object
    null_content: bool = False  # None in place of the empty content beside a tool call
    reasoning_key: str | None = None  # None if the template reads no reasoning
    merges_reasoning: bool = False  # before a tool call, reasoning and content share one slot

    def convert(self, message: Message) -> Message:
        if len(message) == 2 and not self.content_parts:
            return message
        converted = dict(message)
        if self.merges_reasoning and {"tool_calls", REASONING} <= message.keys():
            merged = "\n\n".join(filter(None, (message[REASONING], message["content"])))
            converted |= {REASONING: merged, "content": ""}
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


def _date_macro(today: date, template: str) -> str:
    """Return a Jinja macro that makes `strftime_now` print `today` instead of the current date.

    transformers 5.27 passes no Python function to a template. The macro knows the usual strftime
    codes, and any others that `template` contains.
    """
    codes = dict.fromkeys(re.findall(r"%[-_0^]?[A-Za-z]", f"%Y %m %d %b %B {template}"))
    filters = "".join(f" | replace('{code}', {json.dumps(today.strftime(code))})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"


class Renderer:
    """Renders as `apply_chat_template` does, without its overhead on each call.

    `today` is the date that the template's `strftime_now` sees. With None, it sees the clock.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: TemplateSource, today: date | None = None
    ) -> None:
        self._sources = source if isinstance(source, dict) else {"default": source}
        self.text = "\n".join(self._sources.values())
        self._special_tokens = tokenizer.special_tokens_map
        self._macro = _date_macro(today, self.text) if today and self.reads("strftime_now") else ""
        # This is set to rebuild the tokens of a run with checkpoint format 1. It keeps
        # transformers 5.27 from copying a message's reasoning to other keys.
        self.verbatim = False

    def source(self, tools: object) -> str:
        """Return the Jinja source for a conversation with or without tools."""
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        return self._macro + self._sources[name]

    def render(
        self,
        messages: list[Message],
        options: Options = Options(),  # noqa: B008  (it is immutable)
        generation_prompt: bool = False,
        dialect: Dialect | None = None,
    ) -> str:
        converted = list(map((dialect or self.dialect).convert, messages))
        source = self.source(options.tools)
        variables = {**self._special_tokens, **options.variables}
        if self.verbatim:
            source, variables["verbatim"] = f"{{% set messages = verbatim %}}\n{source}", converted
        try:
            return render_jinja_template(
                [converted],
                tools=options.tools,
                chat_template=source,
                add_generation_prompt=generation_prompt,
                **variables,
            )[0][0]
        except Exception as error:  # a template can raise anything
            raise BadRecord(
                f"the chat template refuses it: {first_line(error)}. {TEMPLATE_FIX}"
            ) from None

    def probe(self, *args: Any, **kwargs: Any) -> str:
        """Call `render`, but return "" if the template refuses the conversation."""
        try:
            return self.render(*args, **kwargs)
        except BadRecord:
            return ""

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.text))

    @cached_property
    def thinking_variants(self) -> list[dict[str, bool]]:
        """Template variables to try: none, then each likely thinking switch on, then each off."""
        names = dict.fromkeys(_SWITCH_NAME.findall(self.text))
        return [{}, *({name: value} for value, name in product((True, False), names))]

    @cached_property
    def dialect(self) -> Dialect:
        """The first form of content, tool calls and reasoning that shows in a rendered probe."""
        dialect = self._content_dialect()
        for json_arguments, null_content in product((False, True), repeat=2):
            candidate = dialect._replace(json_arguments=json_arguments, null_content=null_content)
            if ARGUMENT in self.probe_call({}, candidate):
                dialect = candidate
                break
        # Some templates show reasoning only beside a tool call, or only with thinking on.
        for key in _REASONING_KEYS:
            candidate = dialect._replace(reasoning_key=key)
            if self.reads("thinking" if key == THINKING_PART else key):
                rendering = self.probe_reasoning(candidate)
                if rendering and "'type': 'thinking'" not in rendering:  # str() of the parts
                    return candidate._replace(merges_reasoning=self._shares_slot(candidate))
        return dialect

    def _shares_slot(self, dialect: Dialect) -> bool:
        """Return True if content and reasoning before a call render alike, and never together."""
        text = self.probe_call({"content": THOUGHT}, dialect)
        reasoning = self.probe_call({REASONING: THOUGHT}, dialect)
        both = self.probe_call({"content": ANSWER, REASONING: THOUGHT}, dialect)
        return THOUGHT in text and text == reasoning and not (ANSWER in both and THOUGHT in both)

    def probe_call(self, fields: Message, dialect: Dialect | None = None) -> str:
        """Render a probe that ends in a tool call, with `fields` added to that message."""
        return self.probe([USER, CALLER | fields], Options(TOOLS), dialect=dialect)

    def probe_reasoning(self, dialect: Dialect | None = None) -> str:
        """Return the rendering of a probe whose reasoning shows, or "" if it never does."""
        answers = (ASSISTANT, None), (CALLER, TOOLS)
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
        # A template that fails on every conversation is the config's fault, and not a record's.
        try:
            self.render([USER, ASSISTANT], dialect=plain)
        except BadRecord as fault:
            raise InputError(f"data.chat_template: on a simple exchange, {fault}") from None
        raise InputError(f"data.chat_template: the template leaves answers out. {TEMPLATE_FIX}")

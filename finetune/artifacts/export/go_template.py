"""Translate a Jinja chat template into the Go template that Ollama takes.

The Jinja source is not read. Conversations of placeholders show what it writes between messages,
the Go template writes those separators, and other conversations check that the two agree.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, product
from os.path import commonprefix
from typing import NamedTuple

from finetune.data.chat.probes import TOOL, TOOLS, USER, placeholder
from finetune.data.chat.render import Options
from finetune.data.chat.template import ChatTemplate
from finetune.data.formats.messages import Message
from finetune.utils.errors import BadRecord, InputError
from finetune.utils.text import quote_short

_SYSTEM = placeholder("system")
_NUMBERED = re.compile(placeholder(r"\d+"))
_SAMPLES = (
    ' A "quoted" <b>word</b> & {{ braces }},\n\nand a café \\ 42. \n',
    "\nOne more:\n\t1. done.\n",
    "Yes",
)
_SAMPLE_SYSTEM = " Answer in one line.\nBe exact. "
_CONTEXT = 20  # characters that a message shows before the first difference

# A Go template has no function that trims text, or that raises an error. It can call itself, and
# Ollama answers a request with the name of a field that does not exist.
_TRIM = """\
{{- define "trim" }}
  {{- if not . }}
  {{- else if eq (index . 0) 9 10 13 32 }}{{ template "trim" (slice . 1) }}
  {{- else if eq (index . (len (slice . 1))) 9 10 13 32 }}
    {{- template "trim" (slice . 0 (len (slice . 1))) }}
  {{- else }}{{ . }}{{ end }}
{{- end }}
"""
_REFUSE_SYSTEM = "{{- .SystemMessagesAreNotSupported }}"
_REFUSE_TOOL = "{{- .ToolMessagesAreNotSupported }}"

# A model that was trained on bare text knows no conversation, so it gets only the last message.
BARE_TEXT = """\
{{- $prompt := "" }}
{{- range .Messages }}
  {{- if eq .Role "user" }}{{ $prompt = .Content }}
  {{- else if eq .Role "system" }}{{ .SystemMessagesAreNotSupported }}{{ end }}
{{- end }}
{{- $prompt }}"""


class Separators(NamedTuple):
    """The text around the messages of a prompt. Any of them may hold the system message."""

    before_only: str  # before the user's message, if there is no other
    before_first: str  # before the first of several
    before_later: str  # between an answer and the user's next message
    before_last: str  # the same, if that message is the last
    before_answer: str
    generation_prompt: str

    def before(self, index: int, count: int) -> str:
        """Return what precedes the message at `index`, of `count` that take turns."""
        if index % 2:
            return self.before_answer
        if index == count - 1:
            return self.before_last if index else self.before_only
        return self.before_later if index else self.before_first


@dataclass(frozen=True)
class GoTemplate:
    plain: Separators  # without a system message, so with the template's default one, if any
    with_system: Separators | None  # None if the template takes no system message
    trimmed: frozenset[str]  # the roles whose text loses the whitespace at its ends

    def without_prefix(self, prefix: str) -> "GoTemplate | None":
        """Return a template whose prompts lack `prefix`, or None unless all start with it."""
        variants = [self.plain, *filter(None, [self.with_system])]
        if not all(text.startswith(prefix) for variant in variants for text in variant[:2]):
            return None
        plain, *with_system = (
            Separators(v.before_only[len(prefix) :], v.before_first[len(prefix) :], *v[2:])
            for v in variants
        )
        return GoTemplate(plain, next(iter(with_system), None), self.trimmed)

    def render(self, messages: list[Message]) -> str:
        """Return the prompt that `source` gives in Ollama, if the user has the last turn."""
        texts = [
            m["content"].strip(" \t\r\n") if m["role"] in self.trimmed else m["content"]
            for m in messages
        ]
        separators, system = self.plain, ""
        if messages[0]["role"] == "system" and self.with_system:
            separators, system = self.with_system, texts.pop(0)
        parts = [separators.before(i, len(texts)) + text for i, text in enumerate(texts)]
        return "".join([*parts, separators.generation_prompt]).replace(_SYSTEM, system)

    def source(self, default_system: str | None = None) -> str:
        """Return the Go source. `default_system` is for requests that have no system message."""
        system = f"or .System {quote(default_system)}" if default_system else ".System"
        written = {name: self._write_separator(name) for name in Separators._fields}
        lines = [
            f"{{{{- $system := {system} }}}}",
            '{{- $previous := "" }}',
            "{{- range $index, $message := .Messages }}",
            "  {{- $last := eq (len (slice $.Messages $index)) 1 }}",
            '  {{- if eq .Role "system" }}',
            *([] if self.with_system else [f"    {_REFUSE_SYSTEM}"]),
            "  {{- else }}",
            "    {{- if not $previous }}",
            *_choose("$last", written["before_only"], written["before_first"], 6),
            # Ollama joins the messages of one role so too, unless a system message parts them.
            '    {{- else if eq $previous .Role }}{{ "\\n\\n" }}',
            '    {{- else if eq .Role "user" }}',
            *_choose("$last", written["before_last"], written["before_later"], 6),
            "    {{- end }}",
            '    {{- if eq .Role "user" }}',
            f"      {self._write_text('user', '.Content')}",
            '    {{- else if eq .Role "assistant" }}',
            "      {{- if ne $previous .Role }}",
            *_indent(written["before_answer"], 8),
            "      {{- end }}",
            f"      {self._write_text('assistant', '.Content')}",
            "    {{- else }}",
            f"      {_REFUSE_TOOL}",
            "    {{- end }}",
            "    {{- $previous = .Role }}",
            "  {{- end }}",
            "{{- end }}",
            '{{- if eq $previous "user" }}',
            *_indent(written["generation_prompt"], 2),
            "{{- end }}",
        ]
        return _TRIM * bool(self.trimmed) + "\n".join(lines)

    def _write_separator(self, name: str) -> list[str]:
        def write(separators: Separators) -> list[str]:
            texts = getattr(separators, name).split(_SYSTEM)
            literals = (f"{{{{- {quote(text)} }}}}" if text else "" for text in texts)
            return [self._write_text("system", "$system").join(literals)]

        return _choose("$system", write(self.with_system or self.plain), write(self.plain), 0)

    def _write_text(self, role: str, value: str) -> str:
        return "{{- " + ('template "trim" ' if role in self.trimmed else "") + value + " }}"


def _choose(condition: str, if_true: list[str], if_false: list[str], indent: int) -> list[str]:
    if if_true == if_false:
        return _indent(if_true, indent)
    branches = *_indent(if_true, 2), "{{- else }}", *_indent(if_false, 2)
    return _indent([f"{{{{- if {condition} }}}}", *branches, "{{- end }}"], indent)


def _indent(lines: list[str], spaces: int) -> list[str]:
    return [" " * spaces + line for line in lines if line]


def quote(text: str) -> str:
    """Return a Go string literal. A Modelfile would lose the characters that it escapes."""
    named: Mapping[str, str] = {"\n": r"\n", "\t": r"\t", '"': r"\"", "\\": r"\\"}
    escaped = (named.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return f'"{"".join(escaped)}"'


def translate(chat: ChatTemplate, system: str | None = None) -> tuple[GoTemplate, list[str]]:
    """Return the Go template, and a sentence for each way in which its prompts differ.

    `system` is the system prompt of training. A template whose first prompt differs is refused.
    """
    if not (plain := _find_separators(chat, None)):
        raise InputError(_refusal("it does not write each message once, in order and unchanged"))
    template = GoTemplate(plain, _find_separators(chat, _SYSTEM), _find_trimmed(chat))
    for text in _SAMPLES:
        if difference := _compare(chat, template, _conversation(system, [text])):
            raise InputError(_refusal(f"for a single message, {difference}"))
    return template, list(_limits(chat, template, system))


def _refusal(reason: str) -> str:
    return (
        f"--ollama: the chat template has no equivalent in Ollama: {reason}. Leave --ollama out, "
        "and use a server that reads Jinja templates, such as llama.cpp's or vLLM."
    )


def _conversation(system: str | None, texts: list[str]) -> list[Message]:
    turns = [("system", system)] * bool(system), zip(cycle(("user", "assistant")), texts)
    return [{"role": role, "content": text} for part in turns for role, text in part]


def _probe(chat: ChatTemplate, system: str | None, texts: list[str]) -> str:
    return chat.renderer.probe(_conversation(system, texts), generation_prompt=True)


def _find_separators(chat: ChatTemplate, system: str | None) -> Separators | None:
    def around_messages(count: int) -> list[str] | None:
        texts = list(map(placeholder, range(count)))
        prompt = _probe(chat, system, texts)
        is_whole = _NUMBERED.findall(prompt) == texts and (system or "") in prompt
        return _NUMBERED.split(prompt) if is_whole else None

    if not (single := around_messages(1)):
        return None
    only, ending = single
    # If the template takes no history, each message is laid out as a conversation of its own.
    alone = [only, ending, chat.markers.eos + only, ending, chat.markers.eos + only, ending]
    first, answer, later, _, last, _ = around_messages(5) or alone
    return Separators(only, first, later, last, answer, ending)


def _find_trimmed(chat: ChatTemplate) -> frozenset[str]:
    question, answer, last = map(placeholder, range(3))
    probes = {
        "system": lambda pad: _probe(chat, pad(_SYSTEM), [question]),
        "user": lambda pad: _probe(chat, None, [pad(question)]),
        "assistant": lambda pad: _probe(chat, None, [question, pad(answer), last]),
    }
    return frozenset(
        role for role, probe in probes.items() if probe(" {} ".format) == probe(str) != ""
    )


def _limits(chat: ChatTemplate, template: GoTemplate, system: str | None) -> Iterator[str]:
    other_system = _SAMPLE_SYSTEM if template.with_system else None
    histories = [[*(_SAMPLES * 3)[start : start + count]] for start, count in ((0, 3), (1, 7))]
    cases = {
        "with a system message": [_conversation(other_system, [text]) for text in _SAMPLES],
        "after the first turn": [
            _conversation(*case) for case in product((system, other_system), histories)
        ],
    }
    if block := chat.answers.block:
        texts = ["Why?", block.wrap("I recall it.") + "Because.", "Sure?"]
        cases["after an answer with reasoning"] = [_conversation(system, texts)]
    for case, conversations in cases.items():
        differences = (_compare(chat, template, messages) for messages in conversations)
        if difference := next(filter(None, differences), None):
            yield f"{case}, {difference}"
    if chat.renderer.dialect.reasoning_key and not block:
        yield "an earlier answer's reasoning has no place in the Go template"
    if TOOL in chat.renderer.probe([USER], Options(TOOLS), generation_prompt=True):
        yield "the Go template has no tools, so Ollama refuses a request with any"


def _compare(chat: ChatTemplate, template: GoTemplate, messages: list[Message]) -> str | None:
    """Describe the first place where the two templates' prompts differ, if there is one."""
    try:
        expected = chat.prompt(messages)
    except BadRecord as fault:
        return f"training has no prompt, as {str(fault).partition('. ')[0]}"
    if (actual := template.render(messages)) == expected:
        return None
    start = max(len(commonprefix([actual, expected])) - _CONTEXT, 0)  # noqa: RUF071
    ours, theirs = (quote_short(text[start:], 3 * _CONTEXT) for text in (expected, actual))
    return f"training has {ours} where Ollama would have {theirs}"

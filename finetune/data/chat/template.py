"""Split a conversation into examples in which each answer follows its inference-time prompt.

Answers share one example, the rendering of the whole conversation, wherever that rendering
contains both an answer's prompt and all of the answer. Any other answer gets its own example.
"""

import json
import re
from datetime import date
from functools import cached_property, lru_cache

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.answers import AnswerRenderer
from finetune.data.chat.coverage import CoverageCheck
from finetune.data.chat.markers import Markers
from finetune.data.chat.probes import placeholder
from finetune.data.chat.render import Options, Renderer, TemplateSource
from finetune.data.findings import Finding
from finetune.data.formats.messages import Message
from finetune.data.formats.records import Chat
from finetune.data.tokenizer import BREAK, any_of
from finetune.utils.errors import BadRecord

TextSpans = list[str]  # one example's text: untrained and trained spans alternate, in that order

# Matches the strings that a template searches a message for, as in `'/no_think' in content`.
_SUBSTRING_TEST = re.compile(
    r"""(['"])([^'"\n]{3,40})\1\s+(?:not\s+)?in\b|\.(?:\w+swith|r?split|r?find)\(\s*(['"])(.{3,40}?)\3"""
)
_NUMBERED = re.compile(placeholder(r"(\d+)"))


class ChatTemplate:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: TemplateSource, today: date | None = None
    ) -> None:
        self.renderer = Renderer(tokenizer, source, today)
        self.markers = Markers(tokenizer, self.renderer)
        self.answers = AnswerRenderer(self.renderer, self.markers)
        self._skeleton = lru_cache(maxsize=1024)(self._make_skeleton)
        self._coverage = CoverageCheck(self.renderer, self.answers)

    @cached_property
    def end_tokens(self) -> list[str]:
        return self.markers.stop_tokens

    def prompt(self, messages: list[Message]) -> str:
        """Render `messages` with the generation prompt, and with their turn markers escaped."""
        self._coverage.require_complete(messages, (len(messages),), Options())
        return self.renderer.render(self.markers.escape(messages, []), generation_prompt=True)

    def split(self, chat: Chat, findings: list[Finding]) -> list[TextSpans]:
        """Return the conversation's examples, and add what could not be honoured to `findings`."""
        messages, options = chat.messages, Options(chat.tools, chat.variables)
        if chat.trained and chat.trained[0]:
            findings.append(Finding("answer_without_prompt"))
        if not (turns := chat.trained_turns):
            return []
        is_plain = not chat.tools and all(len(message) == 2 for message in messages)
        if is_plain and (examples := self._split_fast(messages, turns, options)):
            return examples
        self._coverage.require_complete(messages, turns, options)
        escaped: list[str] = []
        messages, tools = self.markers.escape([messages, chat.tools], escaped)
        examples = self._split(messages, turns, options._replace(tools=tools), findings)
        if not escaped:
            return examples
        findings += (Finding("marker_as_text", marker) for marker in escaped)
        spelled_out = ascii(BREAK)[1:-1]  # as a template that writes ASCII JSON escapes it
        return [[span.replace(spelled_out, BREAK) for span in spans] for spans in examples]

    def _split(
        self,
        messages: list[Message],
        turns: tuple[int, ...],
        options: Options,
        findings: list[Finding],
    ) -> list[TextSpans]:
        whole = self.renderer.render(messages, options)
        shared: TextSpans = []
        examples, consumed = [], 0
        for turn in turns:
            prompt = self.renderer.render(messages[:turn], options, generation_prompt=True)
            text, stop = self.answers.complete(messages[: turn + 1], prompt, options, findings)
            stop = stop or self.markers.ending(messages[turn], turn == len(messages) - 1)
            if len(prompt) >= consumed and whole.startswith(prompt):
                rendered, rendered_stop = self.markers.cut_at_stop(whole[len(prompt) :])
                if self.answers.is_same(prompt, rendered, text):
                    shared += whole[consumed : len(prompt)], rendered + (rendered_stop or stop)
                    consumed = len(prompt) + len(shared[-1]) if rendered_stop else len(whole)
                    continue
            examples.append([prompt, text + stop])
        if shared:
            examples.append([*shared, whole[consumed:]] if whole[consumed:] else shared)
        return examples

    def _split_fast(
        self, messages: list[Message], turns: tuple[int, ...], options: Options
    ) -> list[TextSpans] | None:
        """Split a text-only conversation with one rendering instead of two a turn, or return None.

        A template puts the same text around any content that triggers none of its rules. So the
        examples of a probe with the same roles serve as a skeleton, if the two renderings agree.
        """
        contents = [message["content"] for message in messages]
        if not all(contents) or self._triggers.search("\n".join(contents)):
            return None
        roles = tuple(message["role"] for message in messages)
        variables = json.dumps(options.variables) if options.variables else "{}"
        if not (skeleton := self._skeleton(roles, turns, variables)):
            return None
        whole, examples = skeleton
        rendering = self.renderer.render(messages, options)
        if whole.format(*contents) != rendering:
            contents = list(map(str.strip, contents))
            if whole.format(*contents) != rendering:
                return None
        return [[span.format(*contents) for span in spans] for spans in examples]

    def _make_skeleton(
        self, roles: tuple[str, ...], turns: tuple[int, ...], variables: str
    ) -> tuple[str, list[TextSpans]] | None:
        """Return the rendering and the examples of a probe with these roles, as format strings."""

        def as_format(text: str) -> str:
            return _NUMBERED.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))

        messages = [{"role": role, "content": placeholder(i)} for i, role in enumerate(roles)]
        options = Options(None, json.loads(variables))
        try:
            self._coverage.require_complete(messages, turns, options)
            whole = self.renderer.render(messages, options)
            examples = self._split(messages, turns, options, [])
        except BadRecord:
            return None
        if len(set(_NUMBERED.findall(whole))) < len(roles):
            return None  # a content that is not rendered could not be compared
        return as_format(whole), [list(map(as_format, spans)) for spans in examples]

    @cached_property
    def _triggers(self) -> re.Pattern[str]:
        """A pattern for the content that the template, or the escaping, may treat specially."""
        searched = [match[2] or match[4] for match in _SUBSTRING_TEST.finditer(self.renderer.text)]
        tags = [block.open_tag, block.close_tag] if (block := self.answers.block) else []
        return re.compile(
            f"{self.markers.turn_pattern.pattern}|{any_of([*searched, *tags, BREAK]).pattern}"
        )

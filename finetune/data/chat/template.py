"""Split a conversation into examples, in which each answer follows the prompt of inference.

The answers share one example, the rendering of the whole conversation, wherever that rendering
holds both an answer's prompt and all of the answer. Any other answer gets an example of its own.
"""

import datetime
import json
import re
from functools import cached_property, lru_cache

from transformers import PreTrainedTokenizerBase

from finetune.data.chat.answers import AnswerRenderer
from finetune.data.chat.coverage import CoverageCheck
from finetune.data.chat.markers import Markers
from finetune.data.chat.render import Options, Renderer, TemplateSource, placeholder
from finetune.data.findings import Finding
from finetune.data.formats.messages import Message
from finetune.data.formats.records import Chat
from finetune.data.tokenizer import BREAK, any_of
from finetune.utils.errors import BadRecord

TextSpans = list[str]  # untrained and trained text by turns, starting with untrained

# The texts that a template looks for in a message, as in `'/no_think' in content`.
_SUBSTRING_TEST = re.compile(
    r"""(['"])([^'"\n]{3,40})\1\s+(?:not\s+)?in\b|\.(?:\w+swith|r?split|r?find)\(\s*(['"])(.{3,40}?)\3"""
)
_NUMBERED = re.compile(placeholder(r"(\d+)"))


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        source: TemplateSource,
        date: datetime.date | None = None,
    ) -> None:
        self.renderer = Renderer(tokenizer, source, date)
        self.markers = Markers(tokenizer, self.renderer)
        self.answers = AnswerRenderer(self.renderer, self.markers)
        self._skeleton = lru_cache(maxsize=1024)(self._make_skeleton)
        self._coverage = CoverageCheck(self.renderer, self.answers)

    @cached_property
    def end_tokens(self) -> list[str]:
        return self.markers.stop_tokens

    def prompt(self, messages: list[Message]) -> str:
        """Return the text that the answer to `messages` follows, with turn markers escaped."""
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
        spelled_out = ascii(BREAK)[1:-1]  # by a template that writes JSON in ASCII
        return [[span.replace(spelled_out, BREAK) for span in spans] for spans in examples]

    def _split(
        self,
        messages: list[Message],
        turns: tuple[int, ...],
        options: Options,
        findings: list[Finding],
    ) -> list[TextSpans]:
        final = self.renderer.render(messages, options)
        shared: TextSpans = []
        examples, done = [], 0
        for turn in turns:
            prompt = self.renderer.render(messages[:turn], options, generation_prompt=True)
            text, stop = self.answers.complete(messages[: turn + 1], prompt, options, findings)
            stop = stop or self.markers.ending(messages[turn], turn == len(messages) - 1)
            if len(prompt) >= done and final.startswith(prompt):
                in_final, final_stop = self.markers.cut_at_stop(final[len(prompt) :])
                if self.answers.is_same(prompt, in_final, text):
                    shared += final[done : len(prompt)], in_final + (final_stop or stop)
                    done = len(prompt) + len(shared[-1]) if final_stop else len(final)
                    continue
            examples.append([prompt, text + stop])
        if shared:
            examples.append([*shared, final[done:]] if final[done:] else shared)
        return examples

    def _split_fast(
        self, messages: list[Message], turns: tuple[int, ...], options: Options
    ) -> list[TextSpans] | None:
        """Split a conversation of plain texts with one rendering, in place of two a turn.

        Templates put the same text around any content in which they find nothing to act on. So
        the examples are those of a probe with these roles, if the renderings agree.
        """
        contents = [message["content"] for message in messages]
        if not all(contents) or self._triggers.search("\n".join(contents)):
            return None
        roles = tuple(message["role"] for message in messages)
        variables = json.dumps(options.variables) if options.variables else "{}"
        if not (skeleton := self._skeleton(roles, turns, variables)):
            return None
        whole, examples = skeleton
        final = self.renderer.render(messages, options)
        if whole.format(*contents) != final:
            contents = list(map(str.strip, contents))
            if whole.format(*contents) != final:
                return None
        return [[span.format(*contents) for span in spans] for spans in examples]

    def _make_skeleton(
        self, roles: tuple[str, ...], turns: tuple[int, ...], variables: str
    ) -> tuple[str, list[TextSpans]] | None:
        """Return the rendering and the examples of any such conversation, as format strings."""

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
            return None  # the rendering could not vouch for a text that it lacks
        return as_format(whole), [list(map(as_format, spans)) for spans in examples]

    @cached_property
    def _triggers(self) -> re.Pattern[str]:
        searched = [match[2] or match[4] for match in _SUBSTRING_TEST.finditer(self.renderer.text)]
        tags = [block.open_tag, block.close_tag] if (block := self.answers.block) else []
        return re.compile(
            f"{self.markers.turn_pattern.pattern}|{any_of([*searched, *tags, BREAK]).pattern}"
        )

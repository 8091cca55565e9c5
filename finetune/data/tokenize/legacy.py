"""Build the tokens that a run with format-1 checkpoints was trained on, faults included.

Such a checkpoint holds only a digest of its tokens, and no template. Building them again by the
rules of its day is the one way to tell data that the user has changed from data that is now read
better. Nothing is trained on these tokens, and this module must not change what it gives.
"""

import datetime
import re
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.chat.render import (
    ANSWER,
    ASSISTANT,
    CALLER,
    QUESTION,
    TOOL,
    USER,
    WITH_TOOLS,
    Dialect,
    Options,
    TemplateSource,
    placeholder,
)
from finetune.data.chat.template import ChatTemplate, TextSpans
from finetune.data.findings import Finding, Findings
from finetune.data.formats.messages import Message, MessageReader
from finetune.data.formats.records import Chat
from finetune.data.io.cells import as_flag, as_text
from finetune.data.tokenize.build import TokenCache
from finetune.data.tokenize.chunks import Chunk
from finetune.data.tokenize.encode import ChunkEncoder, EncodedChunk
from finetune.data.tokenizer import any_of, special_pattern
from finetune.utils.errors import BadRecord


class LegacyReader(MessageReader):
    """Passes two keys of reasoning on as they are spelled, and knows one loss flag."""

    def _reasoning(self, item: dict[str, Any], role: str) -> Message:
        keys = ("reasoning_content", "thinking")
        return {key: as_text(item[key], key) for key in keys if item.get(key)}

    def _is_trained(self, item: dict[str, Any], message: Message) -> bool:
        says_something = bool(message["content"].strip() or "tool_calls" in message)
        is_wanted = as_flag(item.get("weight")) is not False
        return message["role"] == "assistant" and says_something and is_wanted


class LegacyTemplate(ChatTemplate):
    """Trains each answer as it stands in the final rendering, up to its first end token."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: TemplateSource, date: datetime.date
    ) -> None:
        super().__init__(tokenizer, source, date)
        self.renderer.dialect = Dialect()
        self._eos: str = tokenizer.eos_token
        self._specials = special_pattern(tokenizer)

    def _text_after(
        self, needle: str, messages: list[Message], options: Options | None = None
    ) -> str:
        _, found, rest = self.renderer.probe(messages, options or Options()).rpartition(needle)
        return rest if found else ""

    @cached_property
    def _earlier_end(self) -> list[str]:
        rest = self._text_after(ANSWER, [USER, ASSISTANT, USER, ASSISTANT | {"content": "answer"}])
        return self._specials.findall(rest.partition(QUESTION)[0])[:1]

    @cached_property
    def end_tokens(self) -> list[str]:
        if not (ends := self._specials.findall(self._text_after(ANSWER, [USER, ASSISTANT]))[:1]):
            return []
        ends += self._earlier_end
        call = self._text_after(placeholder("call0"), [USER, CALLER], WITH_TOOLS)
        if not set(ends) & set(after_call := self._specials.findall(call)):
            ends += after_call[-1:]
        return list(dict.fromkeys(ends))

    @cached_property
    def _ending(self) -> re.Pattern[str] | None:
        endings = self.end_tokens or self._text_after(ANSWER, [USER, ASSISTANT]).split()[:1]
        return any_of(endings) if endings else None

    def split(self, chat: Chat, findings: list[Finding]) -> list[TextSpans]:
        if not chat.trained_turns:
            return []
        messages, options = chat.messages, Options(chat.tools)
        self._refuse_left_out(chat)
        final = self.renderer.render(messages, options)
        spans: TextSpans = []
        examples, done = [], 0
        for turn in chat.trained_turns:
            prompt = self.renderer.render(messages[:turn], options, generation_prompt=True)
            closed = turn == len(messages) - 1 or self._earlier_end or not self.end_tokens
            end = (
                self._answer_end(final, prompt, messages[turn])
                if closed and len(prompt) >= done
                else 0
            )
            if not end:
                examples.append(self._separate_example(messages[: turn + 1], options, prompt))
            else:
                spans += final[done : len(prompt)], final[len(prompt) : end]
                done = end
        if spans:
            examples.append([*spans, final[done:]] if self.end_tokens and final[done:] else spans)
        for example in () if self.end_tokens else examples:
            example[-1] += self._eos
        return examples

    def _refuse_left_out(self, chat: Chat) -> None:
        """Under `data.on_error=skip`, the records that this refused are no part of the tokens."""
        parts = {message["role"] for message in chat.messages} | {"tools" if chat.tools else ""}
        for message in chat.messages:
            if "tool_calls" in message:
                parts |= {"calls", "text and calls" if message["content"] else ""}
        if parts & self._dropped_parts:
            raise BadRecord("the chat template has no place for a part of it.")

    @cached_property
    def _dropped_parts(self) -> set[str]:
        reply, tools = ASSISTANT | {"content": "answer"}, WITH_TOOLS
        result = {"role": "tool", "content": ANSWER, "name": "f", "tool_call_id": "call00000"}
        probes = {
            "user": (QUESTION, [USER, reply], Options()),
            "system": (ANSWER, [{"role": "system", "content": ANSWER}, USER, reply], Options()),
            "tool": (ANSWER, [USER, CALLER, result, reply], tools),
            "calls": (placeholder("call0"), [USER, CALLER], tools),
            "text and calls": (ANSWER, [USER, CALLER | {"content": ANSWER}], tools),
            "tools": (TOOL, [USER, reply], tools),
        }
        return {
            part
            for part, (needle, *probe) in probes.items()
            if (rendering := self.renderer.probe(*probe)) and needle not in rendering
        }

    def _answer_end(self, rendering: str, prompt: str, answer: Message) -> int | None:
        if not rendering.startswith(prompt):
            return None
        start = rendering.find(content := answer["content"].strip(), len(prompt))
        if not self._ending:
            return start + len(content) if start >= 0 and "tool_calls" not in answer else None
        quoted = len(self._ending.findall(answer["content"] if len(answer) == 2 else str(answer)))
        ends = [match.end() for match in self._ending.finditer(rendering, len(prompt))]
        return ends[quoted] if quoted < len(ends) and (start >= 0 or not quoted) else None

    def _separate_example(
        self, messages: list[Message], options: Options, prompt: str
    ) -> TextSpans:
        rendering, answer = self.renderer.render(messages, options), messages[-1]
        if end := self._answer_end(rendering, prompt, answer):
            return [prompt, rendering[len(prompt) : end]]
        shared = commonprefix([prompt, rendering])  # noqa: RUF071
        if "tool_calls" in answer:
            return [prompt, rendering[len(shared) : self._answer_end(rendering, shared, answer)]]
        content = answer["content"]
        opening = next(n for n in range(64, -1, -1) if prompt.endswith(content[:n]))
        opening = opening if opening >= len(prompt) - len(shared) else 0
        return [prompt, content[opening:] + "".join(self.end_tokens[:1])]


class LegacyEncoder(ChunkEncoder):
    """Reads no label, refuses no preference pair, and has nothing to report or check."""

    reader_class = LegacyReader

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        result = super().__call__(chunk)
        result.findings, result.specimens = Findings(), []
        return result

    def _check_unused_columns(self, *_: Any) -> bool:
        return True


class LegacyTokenCache(TokenCache):
    template_class, encoder_class = LegacyTemplate, LegacyEncoder

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: TemplateSource,
        config: DataConfig,
        date: datetime.date,
    ) -> None:
        # A file in an encoding of seven bits passed for UTF-8.
        if config.encoding and _has_seven_bits(config.encoding):
            config = config.model_copy(update={"encoding": None})
        super().__init__(tokenizer, template, config, date)


def _has_seven_bits(encoding: str) -> bool:
    encoded = "\u4e00".encode(encoding, "ignore")
    return encoded.isascii() and len(encoded) > 4

"""Rebuild the tokens that a run with format-1 checkpoints was trained on, bugs included.

Such a checkpoint holds only a digest of its tokens, and no template. Rebuilding them by format 1's
rules is the only way to tell changed data from data that is merely read better. Nothing is trained
on these tokens, and this module's output must never change.
"""

import datetime
import re
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.chat.probes import ANSWER, ASSISTANT, CALL, CALLER, QUESTION, TOOL, TOOLS, USER
from finetune.data.chat.render import Dialect, Options, TemplateSource
from finetune.data.chat.template import ChatTemplate, TextSpans
from finetune.data.findings import Finding, Findings
from finetune.data.formats.messages import Message, MessageReader
from finetune.data.formats.records import Chat
from finetune.data.io.cells import as_flag, as_text
from finetune.data.tokenize.cache import TokenCache
from finetune.data.tokenize.chunks import Chunk
from finetune.data.tokenize.encode import ChunkEncoder, EncodedChunk
from finetune.data.tokenizer import any_of
from finetune.utils.errors import BadRecord


class LegacyReader(MessageReader):
    """Passes two reasoning keys through unchanged, and knows `weight` as the only loss flag."""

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
        self.renderer.dialect, self.renderer.verbatim = Dialect(), True

    def _after_answer(self, *later: Message) -> str:
        return _after(self.renderer.probe([USER, ASSISTANT, *later]), ANSWER)

    @cached_property
    def _earlier_end(self) -> list[str]:
        rest = self._after_answer(USER, ASSISTANT | {"content": "answer"})
        return self.markers.specials.findall(rest.partition(QUESTION)[0])[:1]

    @cached_property
    def end_tokens(self) -> list[str]:
        if not (ends := self.markers.specials.findall(self._after_answer())[:1]):
            return []
        ends += self._earlier_end
        after_call = self.markers.specials.findall(_after(self.renderer.probe_call({}), CALL))
        if not set(ends) & set(after_call):
            ends += after_call[-1:]
        return list(dict.fromkeys(ends))

    @cached_property
    def _ending(self) -> re.Pattern[str] | None:
        endings = self.end_tokens or self._after_answer().split()[:1]
        return any_of(endings) if endings else None

    def split(self, chat: Chat, findings: list[Finding]) -> list[TextSpans]:
        if not chat.trained_turns:
            return []
        messages, options = chat.messages, Options(chat.tools)
        self._refuse_dropped_parts(chat)
        final = self.renderer.render(messages, options)
        spans: TextSpans = []
        examples, done = [], 0
        for turn in chat.trained_turns:
            prompt = self.renderer.render(messages[:turn], options, generation_prompt=True)
            closed = turn == len(messages) - 1 or self._earlier_end or not self.end_tokens
            end = closed and len(prompt) >= done and self._answer_end(final, prompt, messages[turn])
            if end:
                spans += final[done : len(prompt)], final[len(prompt) : end]
                done = end
            else:
                examples.append(self._own_example(messages[: turn + 1], options, prompt))
        if spans:
            examples.append([*spans, final[done:]] if self.end_tokens and final[done:] else spans)
        for example in () if self.end_tokens else examples:
            example[-1] += self.markers.eos
        return examples

    def _refuse_dropped_parts(self, chat: Chat) -> None:
        """Refuse the records that format 1 refused, which `data.on_error=skip` then leaves out."""
        parts = {message["role"] for message in chat.messages} | {"tools" if chat.tools else ""}
        for message in chat.messages:
            if "tool_calls" in message:
                parts |= {"calls", "text and calls" if message["content"] else ""}
        if parts & self._dropped_parts:
            raise BadRecord("the chat template has no place for a part of it.")

    @cached_property
    def _dropped_parts(self) -> set[str]:
        probe, tools = self.renderer.probe, Options(TOOLS)
        reply, system = ASSISTANT | {"content": "answer"}, {"role": "system", "content": ANSWER}
        result = {"role": "tool", "content": ANSWER, "name": "f", "tool_call_id": "call00000"}
        renderings = {
            "user": (QUESTION, probe([USER, reply])),
            "system": (ANSWER, probe([system, USER, reply])),
            "tool": (ANSWER, probe([USER, CALLER, result, reply], tools)),
            "calls": (CALL, self.renderer.probe_call({})),
            "text and calls": (ANSWER, self.renderer.probe_call({"content": ANSWER})),
            "tools": (TOOL, probe([USER, reply], tools)),
        }
        return {part for part, (needle, text) in renderings.items() if text and needle not in text}

    def _answer_end(self, rendering: str, prompt: str, answer: Message) -> int | None:
        if not rendering.startswith(prompt):
            return None
        start = rendering.find(content := answer["content"].strip(), len(prompt))
        if not self._ending:
            return start + len(content) if start >= 0 and "tool_calls" not in answer else None
        quoted = len(self._ending.findall(answer["content"] if len(answer) == 2 else str(answer)))
        ends = [match.end() for match in self._ending.finditer(rendering, len(prompt))]
        return ends[quoted] if quoted < len(ends) and (start >= 0 or not quoted) else None

    def _own_example(self, messages: list[Message], options: Options, prompt: str) -> TextSpans:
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


def _after(text: str, needle: str) -> str:
    return text.rpartition(needle)[2] if needle in text else ""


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
        # Format 1 mistook a file in a 7-bit encoding, such as ISO-2022-JP, for UTF-8.
        encoded = "\u4e00".encode(config.encoding or "utf-8", "ignore")
        if encoded.isascii() and len(encoded) > 4:
            config = config.model_copy(update={"encoding": None})
        super().__init__(tokenizer, template, config, date)

"""Find a chat template's markers: the tokens that frame a turn, and those that stop generation."""

import re
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.data.chat import probes
from finetune.data.chat.probes import ANSWER, ASSISTANT, QUESTION, THOUGHT, USER, placeholder
from finetune.data.chat.render import Options, Renderer
from finetune.data.formats.messages import Message
from finetune.data.tokenizer import BREAK, any_of, require_unicode, special_pattern

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
# Tags with these names delimit a part of an answer. Inside a message they keep their tokens.
_PART_TAG = re.compile("think|thought|reason|tool|function", re.IGNORECASE)
_NEXT = placeholder("next")
_TWO_TURNS = [USER, ASSISTANT, USER | {"content": _NEXT}, ASSISTANT | {"content": "reply"}]


class Markers:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, renderer: Renderer) -> None:
        self._renderer = renderer
        self.eos: str = tokenizer.eos_token
        self._named_tokens = [tokenizer.eos_token, tokenizer.bos_token, tokenizer.pad_token]
        self.specials = special_pattern(tokenizer)
        # Not every tokenizer flags its template's tokens as special.
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        tags = any_of(token for token in added if re.fullmatch(TAG, token))
        self.pattern = re.compile(f"{self.specials.pattern}|{tags.pattern}")  # matches any marker

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens that end a last answer, an earlier one, and a tool call."""
        tokens = (self._answer_stop, self._earlier_ending.strip(), self._call_ending.strip())
        return list(dict.fromkeys(filter(None, tokens)))

    def cut_at_stop(self, text: str) -> tuple[str, str]:
        """Split text that starts with an answer into that answer and its stop token, or ""."""
        if stop := self._stop_pattern.search(text):
            return text[: stop.start()], stop[0]
        return text.removesuffix(self._conversation_suffix).rstrip(), ""

    def ending(self, answer: Message, is_last: bool) -> str:
        """Return the stop token to append to an answer after which the template writes none."""
        if "tool_calls" in answer and self._call_ending:
            return self._call_ending
        return self._answer_stop or ("" if is_last else self._earlier_ending) or self.eos

    @cached_property
    def turn_pattern(self) -> re.Pattern[str]:
        """A pattern for the tokens that would end or begin a turn if a message contained them."""
        system = {"role": "system", "content": "system"}
        probe, find = self._renderer.probe, self.pattern.findall
        finished = probe(_TWO_TURNS) + probe([system, *_TWO_TURNS])
        prompts = "".join(probe(m, generation_prompt=True) for m in ([USER], [system, USER]))
        # A tag found only in prompts, or only in finished turns, belongs to the thinking block.
        written = {*find(finished)} & {*find(prompts + self._after_last + self._after_earlier)}
        framing = [token for token in written if not _PART_TAG.search(token)]
        return any_of(filter(None, (*framing, *self.stop_tokens, *self._named_tokens)))

    def escape(self, value: Any, escaped: list[str]) -> Any:
        """Put a BREAK into each turn marker in `value`'s strings, and list it in `escaped`."""

        def insert_break(marker: re.Match[str]) -> str:
            escaped.append(token := marker[0])
            # Most tokenizers split after a run of letters anyway.
            letters = re.search(r"[^\W\d_]+(?=[\W_])", token)
            cut = letters.end() if letters else 1
            return token[:cut] + BREAK + token[cut:]

        if isinstance(value, str):
            require_unicode(value)
            return self.turn_pattern.sub(insert_break, value)
        if isinstance(value, dict):
            return {self.escape(k, escaped): self.escape(v, escaped) for k, v in value.items()}
        return [self.escape(item, escaped) for item in value] if isinstance(value, list) else value

    @cached_property
    def _stop_pattern(self) -> re.Pattern[str]:
        return any_of(self.stop_tokens)

    @cached_property
    def _after_last(self) -> str:
        """The text that the template writes after the last answer."""
        return self._renderer.probe([USER, ASSISTANT]).rpartition(ANSWER)[2]

    @cached_property
    def _after_earlier(self) -> str:
        """The text that the template writes between an answer and the next user message."""
        return _between(self._renderer.probe(_TWO_TURNS), ANSWER, _NEXT)

    @cached_property
    def _conversation_suffix(self) -> str:
        """The text that only a conversation's end gets, such as an unasked generation prompt."""
        shared = commonprefix([self._after_last, self._after_earlier])  # noqa: RUF071
        return self._after_last[len(shared) :] if self._after_earlier else ""

    @cached_property
    def _inner_tokens(self) -> set[str]:
        """The tokens that come between the parts of one answer, and so cannot end it."""
        renderer = self._renderer
        reasoning = renderer.probe_reasoning() if renderer.dialect.reasoning_key else ""
        two_calls = renderer.probe_call({"tool_calls": probes.tool_calls(2)})
        prompt = renderer.probe([USER], generation_prompt=True)
        exchange = renderer.probe([USER, ASSISTANT])
        parts = [
            _between(reasoning, THOUGHT, ANSWER),
            _between(renderer.probe_call({"content": ANSWER}), ANSWER, probes.ARGUMENT),
            _between(two_calls, probes.ARGUMENT, placeholder("value1")),
            _between(exchange, prompt, ANSWER) if QUESTION in prompt else "",
        ]
        return set(self.pattern.findall("".join(parts)))

    def _stop_candidates(self, text: str) -> list[str]:
        tokens = self.specials.findall(text) or self.pattern.findall(text)
        return [token for token in tokens if token not in self._inner_tokens]

    @cached_property
    def _answer_stop(self) -> str:
        after = self._after_last
        tokens = self._stop_candidates(after) or self.specials.findall(after)[-1:]
        ends_every_answer = self.eos in tokens and self.eos in self._after_earlier
        return self.eos if ends_every_answer else next(iter(tokens), "")

    @cached_property
    def _earlier_ending(self) -> str:
        """The token that ends an answer before a user message. It may be the user's role marker."""
        if self._answer_stop and self._answer_stop in self._after_earlier:
            return self._answer_stop
        return self._first_stop_candidate(self._after_earlier)

    @cached_property
    def _call_ending(self) -> str:
        """The token that ends a tool call, or "" if a call ends as any other answer does."""
        rendering = self._renderer.probe_call({})
        value = max(probes.ARGUMENT, probes.CALL, key=rendering.rfind)
        after = rendering.rpartition(value)[2] if value in rendering else ""
        if not after or (self._answer_stop and self._answer_stop in after):
            return ""
        if self._answer_stop:
            last = self.specials.findall(after)[-1:]
            return "".join(token for token in last if token not in self._inner_tokens)
        call = probes.CALLER["tool_calls"][0]
        result = {"role": "tool", "content": _NEXT, "tool_call_id": call["id"], "name": "tool"}
        rendering = self._renderer.probe([USER, probes.CALLER, result], Options(probes.TOOLS))
        before_result = _between(rendering, value, _NEXT)
        return self._first_stop_candidate(before_result.removeprefix(after.rstrip()))

    def _first_stop_candidate(self, text: str) -> str:
        """Return the first token of `text` that can end an answer, with the space before it."""
        if not (tokens := self._stop_candidates(text)):
            return ""
        before = text.partition(tokens[0])[0]
        return before[len(before.rstrip()) :] + tokens[0]


def _between(text: str, start: str, end: str) -> str:
    between, found, _ = text.partition(start)[2].partition(end)
    return between if found else ""

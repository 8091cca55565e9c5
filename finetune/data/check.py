"""The data check: decode a sample of the built examples, and compare them with their records.

The token cache keeps a few records beside their tokens, so the check runs at every start. To be
independent of the code that split them, it takes prompts from the stock `apply_chat_template`.
"""

from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.data.chat.answers import contains_text, no_whitespace
from finetune.data.chat.template import ChatTemplate
from finetune.data.examples import from_signed, trained_spans
from finetune.data.formats.messages import REASONING, Message
from finetune.data.formats.records import Chat, Completion
from finetune.data.tokenizer import TextCodec, to_nfc

MAX_RECORDS = 32
MAX_TOKENS = 100_000
MAX_TURNS = 4  # answers checked in a conversation: its first and last ones
MAX_PREFILL_TOKENS = 32  # tokens with which a prompt may begin the answer

Answer = tuple[list[int], list[int]]  # the tokens before a run of trained tokens, and that run


class Specimen(TypedDict):
    """A record sampled for the check, and the place of its examples in the token cache."""

    file: int
    line: int
    variety: str  # equal for records that take the same code path through the encoder
    start: int  # of its first example, among the source's tokens
    lengths: list[int]  # of its examples
    sample: list[Any]  # the fields of a Chat, or of a Completion
    lacks_reasoning: bool  # its reasoning was dropped, with a warning, and so is not looked for


def choose_specimens(specimens: list[Specimen]) -> list[Specimen]:
    """Take one of each variety, and then a seeded draw of the others, within the limits."""
    firsts = {specimen["variety"]: i for i, specimen in reversed(list(enumerate(specimens)))}
    drawn = np.random.default_rng(0).permutation(len(specimens)).tolist()
    chosen: list[int] = []
    tokens = 0
    for index in dict.fromkeys([*sorted(firsts.values()), *drawn]):
        size = sum(specimens[index]["lengths"])
        if len(chosen) < MAX_RECORDS and (tokens + size <= MAX_TOKENS or not chosen):
            chosen.append(index)
            tokens += size
    return [specimens[index] for index in sorted(chosen)]


class DataCheck:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._codec = TextCodec(tokenizer)

    def fault(self, specimen: Specimen, tokens: NDArray[np.int32]) -> str | None:
        """Say how the record's examples differ from it, or return None if they do not."""
        ends = specimen["start"] + np.cumsum(specimen["lengths"])
        answers = [
            answer
            for end, length in zip(ends, specimen["lengths"], strict=True)
            for answer in _trained_answers(tokens[end - length : end])
        ]
        if len(fields := specimen["sample"]) == len(Completion._fields):
            return next(self._completion_faults(Completion(*fields), answers), None)
        return next(self._chat_faults(Chat(*fields), answers, specimen["lacks_reasoning"]), None)

    def _completion_faults(self, sample: Completion, answers: list[Answer]) -> Iterator[str]:
        yield from self._tokenizer_faults([sample.prompt or "", sample.completion])
        if len(answers) != 1:
            yield f"it has one answer, and {len(answers)} are trained"
        [(prompt, answer)] = answers
        expected = self._codec.encode(sample.prompt or "")
        if sample.prompt and prompt not in (expected, self._codec.bos_ids + expected):
            yield "the tokens before its answer are not those of its prompt"
        eos = self._tokenizer.eos_token
        trained = no_whitespace(self._codec.decode(answer)).removesuffix(eos)
        if trained != no_whitespace(to_nfc(sample.completion)).removesuffix(eos):
            yield "the trained tokens are not its text"
        if sample.prompt is not None and answer[-1] != self._tokenizer.eos_token_id:
            yield "its answer does not end in the EOS"

    def _chat_faults(
        self, chat: Chat, answers: list[Answer], lacks_reasoning: bool
    ) -> Iterator[str]:
        yield from self._tokenizer_faults([text for m in chat.messages for text in _texts(m)])
        if len(answers) != len(turns := chat.trained_turns):
            yield f"it has {len(turns)} answers, and {len(answers)} are trained"
        stops = self._tokenizer.convert_tokens_to_ids(self._template.end_tokens)
        stops = {*stops, self._tokenizer.eos_token_id}
        block = self._template.answers.block
        for turn in dict.fromkeys([*turns[: MAX_TURNS // 2], *turns[-MAX_TURNS // 2 :]]):
            name, message = f"message {turn + 1}", chat.messages[turn]
            matches = self._answers_after_prompt(chat, turn, answers)
            if len(matches) != 1:
                yield f"{name} is not trained once after the prompt that inference gives"
            [(prompt, answer)] = matches
            if answer[-1] not in stops or not stops.isdisjoint(answer[:-1]):
                yield f"{name} does not end at its first stop token"
            trained = self._codec.decode(answer)
            prefill = self._codec.decode(prompt[-MAX_PREFILL_TOKENS:])
            for text in _texts(message, lacks_reasoning):
                text = to_nfc(block.without_empty(text) if block else text)
                rest = _after_prefill(prefill, text)
                if not (contains_text(trained, text) or rest in no_whitespace(trained)):
                    yield f"some of {name} is not among its trained tokens"

    def _answers_after_prompt(self, chat: Chat, turn: int, answers: list[Answer]) -> list[Answer]:
        """Return the trained answers that follow this turn's inference-time prompt."""
        renderer, history = self._template.renderer, chat.messages[:turn]
        prompt = self._tokenizer.apply_chat_template(
            list(map(renderer.dialect.convert, history)),
            chat.tools,
            chat_template=renderer.source(chat.tools),
            add_generation_prompt=True,
            tokenize=False,
            **chat.variables,
        )
        expected, escaped = self._codec.encode(prompt), list[str]()
        self._template.markers.escape([history, chat.tools], escaped)
        if not escaped:
            return [answer for answer in answers if answer[0] == expected]
        # The stock tokenizer reads a marker inside a message as its token, so compare the texts.
        text = no_whitespace(self._codec.decode(expected))
        return [pair for pair in answers if no_whitespace(self._codec.decode(pair[0])) == text]

    def _tokenizer_faults(self, texts: list[str]) -> Iterator[str]:
        if not all(map(self._codec.keeps, filter(None, texts))):
            yield "the tokenizer changes its text"


def _trained_answers(signed: NDArray[np.int32]) -> Iterator[Answer]:
    ids = from_signed(signed).tolist()
    for start, end in trained_spans(signed).tolist():
        yield ids[:start], ids[start:end]


def _after_prefill(prefill: str, text: str) -> str:
    """Return `text` without whitespace, and without any start that ends `prefill` already."""
    prefill, text = no_whitespace(prefill), no_whitespace(text)
    lengths = range(min(len(prefill), len(text)), -1, -1)
    return text[next(length for length in lengths if prefill.endswith(text[:length])) :]


def _texts(message: Message, lacks_reasoning: bool = False) -> list[str]:
    """Return a message's content, its reasoning, and the names and plain words in its calls."""
    texts = [message["content"], "" if lacks_reasoning else message.get(REASONING, "")]
    for call in message.get("tool_calls", ()):
        values = call["function"]["arguments"].values()
        # Templates quote other values in ways of their own.
        words = [v for v in values if isinstance(v, str) and v.replace(" ", "").isalnum()]
        texts += call["function"]["name"], *words
    return texts

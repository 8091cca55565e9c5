"""How to generate an answer, and the text of one."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

CONTEXT_TOKENS = 8  # prompt tokens decoded with the answer, so that it keeps a leading space


class Decoding(NamedTuple):
    max_new_tokens: int
    temperature: float = 0.0  # 0 takes the most likely token.
    seed: int = 0


class Answer(NamedTuple):
    text: str  # without the stop token
    tokens: int  # with it
    finished: bool  # False if the answer was cut off before a stop token


class Detokenizer:
    """Turns the tokens that follow a prompt into text, which it can `write` piece by piece."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        stop_ids: Collection[int],
        write: Callable[[str], Any] = len,
    ) -> None:
        self._tokenizer, self._stop_ids, self._write = tokenizer, stop_ids, write
        self._context = list(prompt[-CONTEXT_TOKENS:])
        self._start, self._written = len(self._decode(self._context)), 0

    def stream(self, new_ids: Sequence[int]) -> None:
        """Write what the answer's tokens so far add to its text."""
        text = self._text(new_ids).rstrip("\ufffd")  # A character may take several tokens.
        self._write(text[self._written :])
        self._written = max(self._written, len(text))

    def finish(self, new_ids: Sequence[int]) -> Answer:
        text = self._text(new_ids)
        self._write(text[self._written :])
        return Answer(text, len(new_ids), new_ids[-1] in self._stop_ids)

    def _text(self, new_ids: Sequence[int]) -> str:
        kept = [token for token in new_ids if token not in self._stop_ids]
        return self._decode(self._context + kept)[self._start :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

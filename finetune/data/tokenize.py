"""Tokenize prompts and completions, mark what is trained, and fit examples into a row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from datasets import Dataset, Features, LargeList, Value
from transformers import PreTrainedTokenizerBase

from finetune.batch import IGNORED, Example
from finetune.config.schema import DataConfig
from finetune.errors import InputError

_TOKEN_COLUMNS = dict.fromkeys(("prompt_ids", "answer_ids"), LargeList(Value("int32")))


@dataclass
class Tally:
    """What became of the records."""

    records: int = 0
    split: int = 0
    cut: int = 0
    dropped_overlong: int = 0
    dropped_empty: int = 0


class Encoder:
    """Makes examples of at most `data.max_length` tokens, and counts what it changed."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.tally = Tally()
        self.eos = tokenizer.eos_token_id
        # The special tokens that inference puts before a prompt: a BOS, or none.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self.lead: list[int] = probe["input_ids"][: probe["special_tokens_mask"].index(0)]

    def encode(self, pairs: Dataset) -> Iterator[Example]:
        """The examples of a data set with the columns origin, prompt and completion."""
        # Nothing is cached, so a fixed fingerprint spares hashing the tokenizer.
        tokenized = pairs.map(
            self._tokenize,
            batched=True,
            features=Features(pairs.features | _TOKEN_COLUMNS),
            keep_in_memory=True,
            new_fingerprint="tokens",
            desc="tokenize",
        )
        for record in tokenized:
            self.tally.records += 1
            if record["completion"].strip():
                is_text = record["prompt"] is None
                yield from self._fit(
                    record["prompt_ids"], record["answer_ids"], is_text, record["origin"]
                )
            else:
                self.tally.dropped_empty += 1

    def _tokenize(self, block: dict[str, list[Any]]) -> dict[str, list[list[int]]]:
        prompts, completions = [prompt or "" for prompt in block["prompt"]], block["completion"]
        prompt_ids = self._ids(prompts)
        whole_ids = self._ids([a + b for a, b in zip(prompts, completions, strict=True)])
        # Where a token spans the seam, the two are tokenized apart: inference will see the
        # prompt by itself.
        answer_ids = [
            whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._ids([completion])[0]
            for prompt, whole, completion in zip(prompt_ids, whole_ids, completions, strict=True)
        ]
        return {"prompt_ids": prompt_ids, "answer_ids": answer_ids}

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _fit(
        self, prompt: list[int], answer: list[int], is_text: bool, origin: str
    ) -> list[Example]:
        if answer[-1:] != [self.eos]:
            answer = [*answer, self.eos]
        if (prompt + answer)[: len(self.lead)] != self.lead:
            prompt = self.lead + prompt
        length, limit = len(prompt) + len(answer), self.config.max_length
        if length < 2:
            self.tally.dropped_empty += 1
            return []
        if length <= limit:
            return [_example(prompt + answer, len(prompt))]
        if self.config.overlong == "error":
            raise InputError(
                f"{origin}: {length} tokens, but data.max_length is {limit}. "
                "Raise it, or set data.overlong to auto or drop."
            )
        if self.config.overlong == "auto" and is_text:
            self.tally.split += 1
            return _split(prompt + answer, limit)
        room = limit - len(answer) - len(self.lead)
        if self.config.overlong == "auto" and room > 0:
            self.tally.cut += 1
            return [_example(self.lead + prompt[-room:] + answer, limit - len(answer))]
        self.tally.dropped_overlong += 1
        return []


def _example(tokens: list[int], untrained: int) -> Example:
    input_ids = np.array(tokens, np.int32)
    labels = input_ids.copy()
    labels[: max(untrained, 1)] = IGNORED  # nothing predicts a sequence's first token
    return Example(input_ids, labels)


def _split(tokens: list[int], limit: int) -> list[Example]:
    borders = [*range(0, len(tokens), limit), len(tokens)]
    if borders[-1] - borders[-2] == 1:
        borders[-2] -= 1  # a last piece of one token would train nothing, and lose the EOS
    return [_example(tokens[start:end], 0) for start, end in pairwise(borders)]

"""What a worker does: from a block of records to tokens, with the trained ones marked."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.blocks import Block, Item, Part
from finetune.data.examples import mark
from finetune.data.formats import FORMATS, Chat, Pair, columns_of
from finetune.data.layouts import Detector
from finetune.data.template import Pieces, Template
from finetune.data.tokenize import Piece, Splicer
from finetune.data.tokenizer import leading_ids
from finetune.errors import BadRecord, InputError

Runs = list[list[int]]  # untrained and trained tokens by turns, starting with untrained

SEQUENCES = np.dtype([("length", "i8"), ("line", "i8"), ("file", "i4"), ("kind", "u1")])


class Kind(IntEnum):
    TEXT = 0
    COMPLETION = 1
    CHAT = 2
    MORE_TEXT = 3  # goes on with the sequence before it


class Draft(NamedTuple):
    item: Item
    kind: Kind
    pieces: list[Piece]
    last: bool = True  # of its document


@dataclass
class Encoded:
    position: int
    failure: InputError | None
    tokens: NDArray[np.int32] = field(init=False)  # marked
    sequences: NDArray[np.void] = field(init=False)
    counts: Counter[str] = field(default_factory=Counter)
    broken: list[tuple[int, int, str]] = field(default_factory=list)  # file, line, fault


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: Template,
        detector: Detector,
        config: DataConfig,
    ) -> None:
        self.splicer = Splicer(tokenizer)
        self.template, self.detector, self.config = template, detector, config
        self.lead, self.eos = leading_ids(tokenizer), tokenizer.eos_token_id

    def __call__(self, block: Block) -> Encoded:
        result = Encoded(block.position, block.failure)
        drafts = []
        for item in block.items:
            result.counts["records"] += not (
                isinstance(item.content, Part) and item.content.context
            )
            try:
                drafts += self._drafts(item, result.counts)
            except BadRecord as fault:
                result.broken.append((item.file, item.line, str(fault)))
                if self.config.on_error == "stop":
                    drafts = []
                    break

        encoded = iter(self.splicer.encode([piece for d in drafts for piece in d.pieces]))
        sequences, runs, trained = [], [], []
        for draft in drafts:
            own = list(islice(encoded, len(draft.pieces)))
            examples = (
                self._chat(draft, own) if draft.kind == Kind.CHAT else self._plain(draft, own)
            )
            result.counts["turns_apart"] += len(examples) - 1
            for example in examples:
                length = sum(map(len, example))
                sequences.append((length, draft.item.line, draft.item.file, draft.kind))
                runs += example
                trained += [index % 2 == 1 for index in range(len(example))]
        tokens = np.fromiter(chain.from_iterable(runs), np.int32)
        mask = np.repeat(np.array(trained, bool), np.array(list(map(len, runs)), int))
        result.tokens = mark(tokens, mask)
        result.sequences = np.array(sequences, SEQUENCES)
        return result

    def _drafts(self, item: Item, counts: Counter[str]) -> list[Draft]:
        content = item.content
        if isinstance(content, BadRecord):
            raise content
        if isinstance(content, Part):
            if content.last and not content.context and not content.text.strip():
                counts["dropped_empty"] += 1
                return []
            kind = Kind.MORE_TEXT if content.context else Kind.TEXT
            return [Draft(item, kind, [Piece(content.context, content.text)], content.last)]
        record = columns_of(content)
        fitting = self.detector.fitting(tuple(record))
        if fitting and item.layout not in fitting:
            raise BadRecord(
                f"this record is laid out as {fitting[0]}, but the file's first as {item.layout}. "
                "Keep each layout in a file of its own."
            )
        made = [
            self._pair(item, sample) if isinstance(sample, Pair) else self._render(item, sample)
            for sample in FORMATS[item.layout.format](record, item.layout)
        ] or [[]]
        drafts = list(chain.from_iterable(made))
        for draft in drafts:
            for piece in draft.pieces:
                _require_unicode(piece.text)
        counts["dropped_empty"] += made.count([])
        counts["turns_apart"] += len(drafts) - sum(map(bool, made))
        return drafts

    def _pair(self, item: Item, pair: Pair) -> list[Draft]:
        prompt, completion = pair
        if not completion.strip():
            return []
        if prompt is None:
            return [Draft(item, Kind.TEXT, [Piece("", completion)])]
        answer = self.splicer.apart(completion) if prompt else Piece("", completion)
        return [Draft(item, Kind.COMPLETION, [Piece("", prompt), answer])]

    def _render(self, item: Item, chat: Chat) -> list[Draft]:
        if self.config.train_on == "last_answer" and any(chat.trained):
            last = max(index for index, trained in enumerate(chat.trained) if trained)
            chat = chat._replace(trained=[index == last for index in range(len(chat.trained))])
        return [Draft(item, Kind.CHAT, self._linked(texts)) for texts in self.template.split(chat)]

    def _linked(self, texts: Pieces) -> list[Piece]:
        pieces, context = [], ""
        for text in texts:
            pieces.append(Piece(context, text))
            context = self.splicer.context(context + text)
        return pieces

    def _plain(self, draft: Draft, encoded: list[list[int] | None]) -> list[Runs]:
        """Text or a completion, with one BOS if the tokenizer gives one, and one EOS."""
        prompt = (encoded[0] or []) if draft.kind == Kind.COMPLETION else []
        if (answer := encoded[-1]) is None:
            answer = self.splicer.encode_apart(draft.pieces[-1].text)
        if draft.last and answer[-1:] != [self.eos]:
            answer.append(self.eos)
        if draft.kind != Kind.MORE_TEXT and (prompt or answer)[: len(self.lead)] != self.lead:
            prompt = self.lead + prompt
        return [[prompt, answer]]

    def _chat(self, draft: Draft, encoded: list[list[int] | None]) -> list[Runs]:
        """Where a token would span a border, later prompts have other tokens at inference than
        the answer before it has here. Their turns go into another example.
        """
        texts, examples = [piece.text for piece in draft.pieces], []
        while None in encoded:
            first = encoded.index(None)
            runs = [run for run in encoded[:first] if run is not None]
            if first % 2:
                runs.append(self.splicer.encode_apart(texts[first]))
            examples.append(runs)
            if len(texts) < len(runs) + 2:
                return examples
            texts = ["".join(texts[: len(runs) + 1]), *texts[len(runs) + 1 :]]
            encoded = self.splicer.encode(self._linked(texts))
        return [*examples, [run for run in encoded if run is not None]]


def _require_unicode(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds half of a \\u surrogate pair. Mend or remove it.") from None

"""What a worker does: from a block of records to tokens, with the trained ones marked."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import DataConfig
from finetune.data.chat.reasoning import inline_reasoning, without_reasoning
from finetune.data.chat.template import Pieces, Template
from finetune.data.check import Specimen
from finetune.data.examples import mark
from finetune.data.findings import REASONING_LEFT_OUT, Finding, Findings
from finetune.data.formats.messages import REASONING, MessageReader
from finetune.data.formats.records import (
    FORMATS,
    Cells,
    Chat,
    Pair,
    Sample,
    columns_of,
    holds_pair,
    read_label,
    unused_columns,
    unused_text,
)
from finetune.data.io import layouts
from finetune.data.io.layouts import Detector
from finetune.data.tokenize.blocks import Block, Item, Part
from finetune.data.tokenizer import BREAK, Piece, RoundTrip, Splicer, leading_ids, require_unicode
from finetune.utils.errors import BadRecord, InputError

Runs = list[list[int]]  # untrained and trained tokens by turns, starting with untrained

FIRST_SPECIMENS = 32  # from a source's first block, which may be its only one
SEQUENCES = np.dtype([("length", "i8"), ("line", "i8"), ("file", "i4"), ("kind", "u1")])


class Kind(IntEnum):
    TEXT = 0
    COMPLETION = 1
    CHAT = 2
    MORE_TEXT = 3  # goes on with the sequence before it


class Draft(NamedTuple):
    """A sample of a record, as the text of its examples."""

    item: Item
    kind: Kind
    sample: Sample
    examples: list[list[Piece]]
    findings: tuple[Finding, ...] = ()  # of its record
    last: bool = True  # of its document

    @property
    def variety(self) -> Hashable:
        """Equal for samples that take the same path to their tokens."""
        traits: list[object] = [self.item.layout, len(self.examples) > 1]
        if isinstance(chat := self.sample, Chat):
            keys = {key for message in chat.messages if len(message) > 2 for key in message}
            traits += len(chat.messages) > 3, bool(chat.variables), *sorted(keys)
        return (*traits, *sorted({finding.kind for finding in self.findings}))


@dataclass
class Encoded:
    position: int
    failure: InputError | None
    tokens: NDArray[np.int32] = field(init=False)  # marked
    sequences: NDArray[np.void] = field(init=False)
    counts: Counter[str] = field(default_factory=Counter)
    broken: list[tuple[int, int, str]] = field(default_factory=list)  # file, line, fault
    findings: Findings = field(default_factory=Findings)
    labels: Findings = field(default_factory=Findings)  # of the kinds that `read_label` gives
    specimens: list[Specimen] = field(default_factory=list)  # starting from this block's start


class Encoder:
    reader_class = MessageReader

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: Template,
        detector: Detector,
        config: DataConfig,
    ) -> None:
        self.splicer, self.round_trip = Splicer(tokenizer), RoundTrip(tokenizer)
        self.template, self.detector, self.config = template, detector, config
        self.reader = self.reader_class()
        self.lead, self.eos = leading_ids(tokenizer), tokenizer.eos_token_id
        self.expects_chat = bool(tokenizer.chat_template) and detector.format == "auto"

    def __call__(self, block: Block) -> Encoded:
        result = Encoded(block.position, block.failure)
        drafts = []
        for item in block.items:
            result.counts["records"] += not (
                isinstance(item.content, Part) and item.content.context
            )
            try:
                drafts += self._drafts(item, result)
            except BadRecord as fault:
                result.broken.append((item.file, item.line, str(fault)))
                if self.config.on_error == "stop":
                    drafts = []
                    break

        pieces = [piece for d in drafts for example in d.examples for piece in example]
        encoded = iter(self.splicer.encode(pieces))
        sequences, runs, trained, lengths = [], [], [], []
        for draft in drafts:
            finish = self._chat if draft.kind == Kind.CHAT else self._plain
            examples = [
                example
                for own in draft.examples
                for example in finish(draft, own, list(islice(encoded, len(own))))
            ]
            result.counts["turns_apart"] += len(examples) - 1
            lengths.append([sum(map(len, example)) for example in examples])
            for example, length in zip(examples, lengths[-1], strict=True):
                sequences.append((length, draft.item.line, draft.item.file, draft.kind))
                runs += example
                trained += [index % 2 == 1 for index in range(len(example))]
        tokens = np.fromiter(chain.from_iterable(runs), np.int32)
        mask = np.repeat(np.array(trained, bool), np.array(list(map(len, runs)), int))
        result.tokens = mark(tokens, mask)
        result.sequences = np.array(sequences, SEQUENCES)
        result.specimens = _specimens(drafts, lengths, FIRST_SPECIMENS if block.is_first else 1)
        self._find_lost_characters(drafts, result.findings)
        return result

    def _drafts(self, item: Item, result: Encoded) -> list[Draft]:
        content = item.content
        if isinstance(content, BadRecord):
            raise content
        if isinstance(content, Part):
            if content.last and not content.context and not content.text.strip():
                result.counts["dropped_empty"] += 1
                return []
            kind = Kind.MORE_TEXT if content.context else Kind.TEXT
            pieces = [Piece(content.context, content.text)]
            return [Draft(item, kind, Pair(None, content.text), [pieces], last=content.last)]
        record = columns_of(content)
        fitting = self.detector.fitting(tuple(record))
        if fitting and item.layout not in fitting:
            raise BadRecord(
                f"this record is laid out as {fitting[0]}, but the file's first as {item.layout}. "
                "Keep each layout in a file of its own."
            )
        findings = self.reader.findings = []
        samples = FORMATS[item.layout.format](record, item.layout, self.reader)
        if not self._admits(item, record, samples, result):
            return []
        made = [
            self._pair(item, sample) if isinstance(sample, Pair) else self._render(item, sample)
            for sample in samples
        ] or [None]
        result.counts["dropped_empty"] += made.count(None)
        for finding in findings:
            result.findings.add(finding, item.file, item.line)
        drafts = filter(None, made)
        return [d._replace(findings=tuple(findings)) for d in drafts] if findings else list(drafts)

    def _admits(self, item: Item, record: Cells, samples: list[Sample], result: Encoded) -> bool:
        """Look at the columns that the layout leaves out. False if they call the answer bad."""
        named, layout = self.detector.columns, item.layout
        chat = samples[0] if samples and isinstance(samples[0], Chat) else None
        if chat and layout.format == "completion":  # its prompt is a list of messages
            layout = layout._replace(format="chat")
        if not (unused := unused_columns(layout, named, tuple(record))) and not named.label:
            return True
        if label := read_label(record, layout, named, unused):
            result.labels.add(Finding(label), item.file, item.line)
        if chat and not any(chat.trained[-1:]) and holds_pair(record, unused):
            raise BadRecord(f"the answer to this conversation is {layouts.PREFERENCE_PAIR}")
        self.reader.findings += unused_text(record, unused)
        return label != "bad"

    def _pair(self, item: Item, pair: Pair) -> Draft | None:
        prompt, completion = pair
        if not completion.strip():
            return None
        require_unicode(completion)
        if prompt is None:
            return Draft(item, Kind.TEXT, pair, [[Piece("", completion)]])
        require_unicode(prompt)
        if self.expects_chat and not self.template.markers.pattern.search(prompt):
            self.reader.findings.append(Finding("bare_prompt"))
        answer = self.splicer.apart(completion) if prompt else Piece("", completion)
        return Draft(item, Kind.COMPLETION, pair, [[Piece("", prompt), answer]])

    def _render(self, item: Item, chat: Chat) -> Draft | None:
        if self.config.reasoning == "inline":
            block = self.template.turns.block
            chat = chat._replace(messages=[inline_reasoning(m, block) for m in chat.messages])
        elif self.config.reasoning == "drop":
            chat = chat._replace(messages=list(map(without_reasoning, chat.messages)))
        if not all(message["content"].strip() for message in chat.messages):
            chat = chat._replace(
                trained=[self._has_answer(chat, i) for i in range(len(chat.trained))]
            )
        if self.config.train_on == "last_answer" and any(chat.trained):
            last = max(index for index, trained in enumerate(chat.trained) if trained)
            chat = chat._replace(trained=[index == last for index in range(len(chat.trained))])
        findings = self.reader.findings
        for name in chat.variables:
            if not self.template.renderer.reads(name):
                findings.append(Finding("unread_variable", name))
        if not (examples := self.template.split(chat, findings)):
            return None
        for text in chain.from_iterable(examples):
            require_unicode(text if text.isascii() else text.replace(BREAK, ""))
        return Draft(item, Kind.CHAT, chat, list(map(self._linked, examples)))

    def _has_answer(self, chat: Chat, turn: int) -> bool:
        """Return whether the message is trained. One that only reasons is not, if that is lost."""
        message = chat.messages[turn]
        if (
            not (chat.trained[turn] and turn)
            or message["content"].strip()
            or "tool_calls" in message
        ):
            return chat.trained[turn]
        found: list[Finding] = []
        self.template.split(chat._replace(trained=[i == turn for i in range(turn + 1)]), found)
        lost = [finding for finding in found if finding.kind in REASONING_LEFT_OUT]
        self.reader.findings += lost
        return REASONING in message and not lost

    def _find_lost_characters(self, drafts: list[Draft], findings: Findings) -> None:
        texts = ["".join(p.text for pieces in d.examples for p in pieces) for d in drafts]
        for index, character in self.round_trip.lost_characters(texts).items():
            item = drafts[index].item
            findings.add(Finding("lost_characters", character), item.file, item.line)

    def _linked(self, texts: Pieces) -> list[Piece]:
        pieces = [Piece("", texts[0])]
        for text in texts[1:]:
            pieces.append(Piece(self.splicer.context("".join(pieces[-1])), text))
        return pieces

    def _plain(
        self, draft: Draft, pieces: list[Piece], encoded: list[list[int] | None]
    ) -> list[Runs]:
        """Text or a completion, with one BOS if the tokenizer gives one, and one EOS."""
        prompt = (encoded[0] or []) if draft.kind == Kind.COMPLETION else []
        if (answer := encoded[-1]) is None:
            answer = self.splicer.encode_apart(pieces[-1].text)
        if draft.last and answer[-1:] != [self.eos]:
            answer = [*answer, self.eos]
        if draft.kind != Kind.MORE_TEXT and (prompt or answer)[: len(self.lead)] != self.lead:
            prompt = self.lead + prompt
        return [[prompt, answer]]

    def _chat(self, _: Draft, pieces: list[Piece], encoded: list[list[int] | None]) -> list[Runs]:
        """Where a token would span a border, later prompts have other tokens at inference than
        the answer before it has here. Their turns go into another example.
        """
        texts, examples = [piece.text for piece in pieces], []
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


def _specimens(drafts: list[Draft], lengths: list[list[int]], count: int) -> list[Specimen]:
    """Take `count` evenly spaced samples, and the first of each variety, for the data check."""
    specimens: list[Specimen] = []
    varieties, start, stride = set(), 0, -(-len(drafts) // count)
    for index, (draft, own) in enumerate(zip(drafts, lengths, strict=True)):
        is_wanted = (variety := draft.variety) not in varieties or not index % stride
        if is_wanted and draft.kind != Kind.MORE_TEXT:
            varieties.add(variety)
            specimens.append(
                Specimen(
                    file=draft.item.file,
                    line=draft.item.line,
                    variety=str(variety),
                    start=start,
                    lengths=own,
                    sample=list(draft.sample),
                    lacks_reasoning=any(f.kind in REASONING_LEFT_OUT for f in draft.findings),
                )
            )
        start += sum(own)
    return specimens

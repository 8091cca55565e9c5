"""Turn a chunk of records into tokens and their loss mask. This is the work of each worker."""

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
from finetune.data.chat.template import ChatTemplate, TextSpans
from finetune.data.check import Specimen
from finetune.data.examples import Role, to_signed
from finetune.data.findings import REASONING_LEFT_OUT, Finding, Findings
from finetune.data.formats import records
from finetune.data.formats.messages import REASONING, MessageReader
from finetune.data.formats.records import FORMATS, Cells, Chat, Completion, Sample, columns_of
from finetune.data.io import layouts
from finetune.data.io.layouts import Layout, LayoutDetector
from finetune.data.io.records import TextPart
from finetune.data.tokenize.chunks import Chunk, Item
from finetune.data.tokenizer import BREAK, Piece, PieceEncoder, TextCodec, require_unicode
from finetune.utils.errors import BadRecord, InputError

TokenSpans = list[list[int]]  # one example: untrained and trained spans alternate, in that order

FIRST_SPECIMENS = 32  # from a source's first chunk, which may be its only one
# One entry for each tokenized sequence, before it is fitted to `data.max_length`.
SEQUENCES = np.dtype(
    [
        *[("length", "i8"), ("line", "i8"), ("record", "i8"), ("file", "i4")],
        *[("kind", "u1"), ("role", "u1")],
    ]
)


class Kind(IntEnum):
    TEXT = 0
    COMPLETION = 1
    CHAT = 2
    CONTINUED_TEXT = 3  # a later part of a document, to be joined to the sequence before it


class Draft(NamedTuple):
    """A sample that is rendered to text, and not yet tokenized."""

    item: Item
    kind: Kind
    sample: Sample
    examples: list[list[Piece]]
    findings: tuple[Finding, ...] = ()  # those of the whole record
    last: bool = True  # False if more of the document follows, so that it gets no EOS
    role: Role = Role.GOOD

    @property
    def variety(self) -> Hashable:
        """A key that is equal for samples that take the same code path to their tokens."""
        traits: list[object] = [self.item.layout, len(self.examples) > 1]
        if isinstance(chat := self.sample, Chat):
            keys = {key for message in chat.messages if len(message) > 2 for key in message}
            traits += len(chat.messages) > 3, bool(chat.variables), *sorted(keys)
        return (*traits, *sorted({finding.kind for finding in self.findings}))


Tokenized = tuple[Draft, list[TokenSpans]]  # a draft with the tokens of each of its examples


@dataclass
class EncodedChunk:
    position: int
    failure: InputError | None
    tokens: NDArray[np.int32] = field(init=False)  # signed, see `examples.to_signed`
    sequences: NDArray[np.void] = field(init=False)
    counts: Counter[str] = field(default_factory=Counter)
    broken: list[tuple[int, int, str]] = field(default_factory=list)  # file, line, fault
    findings: Findings = field(default_factory=Findings)
    labels: Findings = field(default_factory=Findings)  # counts the results of `read_label`
    specimens: list[Specimen] = field(default_factory=list)  # `start` counts from this chunk
    system_prompts: set[str] = field(default_factory=set)  # with "" if a sample has none


class ChunkEncoder:
    reader_class = MessageReader

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: ChatTemplate,
        detector: LayoutDetector,
        config: DataConfig,
    ) -> None:
        self.piece_encoder, self.codec = PieceEncoder(tokenizer), TextCodec(tokenizer)
        self.template, self.detector, self.config = template, detector, config
        self.reader = self.reader_class()
        self.bos_ids, self.eos = self.codec.bos_ids, tokenizer.eos_token_id
        self.expects_chat = bool(tokenizer.chat_template) and detector.format == "auto"

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        result = EncodedChunk(chunk.position, chunk.failure)
        drafts = []
        for item in chunk.items:
            is_continued = isinstance(item.content, TextPart) and item.content.context
            result.counts["records"] += not is_continued
            try:
                drafts += self._render_record(item, result)
            except BadRecord as fault:
                result.broken.append((item.file, item.line, str(fault)))
                if self.config.on_error == "stop":
                    drafts = []
                    break

        tokenized = self._tokenize(drafts, result)
        drafts = [draft for draft, _ in tokenized]
        sequences, spans, trained, lengths = [], [], [], []
        for draft, examples in tokenized:
            result.counts["turns_apart"] += len(examples) - 1
            lengths.append([sum(map(len, example)) for example in examples])
            origin = draft.item.line, draft.item.record, draft.item.file
            for example, length in zip(examples, lengths[-1], strict=True):
                sequences.append((length, *origin, draft.kind, draft.role))
                spans += example
                trained += [index % 2 == 1 for index in range(len(example))]
        tokens = np.fromiter(chain.from_iterable(spans), np.int32)
        mask = np.repeat(np.array(trained, bool), np.array(list(map(len, spans)), int))
        result.tokens = to_signed(tokens, mask)
        result.sequences = np.array(sequences, SEQUENCES)
        result.specimens = _specimens(drafts, lengths, FIRST_SPECIMENS if chunk.is_first else 1)
        result.system_prompts = {_system_prompt(draft.sample) for draft in drafts}
        self._find_lost_characters(drafts, result.findings)
        return result

    def _tokenize(self, drafts: list[Draft], result: EncodedChunk) -> list[Tokenized]:
        """Tokenize all drafts in one batch. A subclass may drop some, and note that in `result`."""
        batch = [piece for d in drafts for example in d.examples for piece in example]
        encoded = iter(self.piece_encoder.encode(batch))
        tokenized = []
        for draft in drafts:
            to_spans = self._chat_spans if draft.kind == Kind.CHAT else self._completion_spans
            examples = []
            for pieces in draft.examples:
                examples += to_spans(draft, pieces, list(islice(encoded, len(pieces))))
            tokenized.append((draft, examples))
        return tokenized

    def _render_record(self, item: Item, result: EncodedChunk) -> list[Draft]:
        content = item.content
        if isinstance(content, BadRecord):
            raise content
        if isinstance(content, TextPart):
            if content.last and not content.context and not content.text.strip():
                result.counts["dropped_empty"] += 1
                return []
            kind = Kind.CONTINUED_TEXT if content.context else Kind.TEXT
            pieces = [Piece(content.context, content.text)]
            return [Draft(item, kind, Completion(None, content.text), [pieces], last=content.last)]
        record = columns_of(content)
        fitting = self.detector.matching_layouts(tuple(record))
        if fitting and item.layout not in fitting:
            raise other_layout(fitting[0], item.layout)
        findings = self.reader.findings = []
        samples = FORMATS[item.layout.format](record, item.layout, self.reader)
        if not self._check_unused_columns(item, record, samples, result):
            return []
        drafts = [draft for sample in samples if (draft := self._render_sample(item, sample))]
        result.counts["dropped_empty"] += max(len(samples), 1) - len(drafts)
        for finding in findings:
            result.findings.add(finding, item.file, item.line)
        return [d._replace(findings=tuple(findings)) for d in drafts] if findings else drafts

    def _check_unused_columns(
        self, item: Item, record: Cells, samples: list[Sample], result: EncodedChunk
    ) -> bool:
        """Note what the layout's unused columns hold. Return False if they label the answer bad."""
        columns, layout = self.detector.columns, item.layout
        chat = samples[0] if samples and isinstance(samples[0], Chat) else None
        if chat and layout.format == "completion":  # its prompt is a list of messages
            layout = layout._replace(format="chat")
        unused = records.unused_columns(layout, columns, tuple(record))
        if not unused and not columns.label:
            return True
        if label := records.read_label(record, layout, columns, unused):
            result.labels.add(Finding(label), item.file, item.line)
        if chat and not any(chat.trained[-1:]) and records.ignores_preference_pair(record, unused):
            pair = layouts.describe_pair(*layouts.PAIR)
            raise BadRecord(f"the answer to this conversation is {pair}")
        self.reader.findings += records.find_unused_text(record, unused)
        return label != "bad"

    def _render_sample(self, item: Item, sample: Sample) -> Draft | None:
        if isinstance(sample, Chat):
            return self._render_chat(item, sample)
        prompt, completion = sample
        if not completion.strip():
            return None
        require_unicode(completion)
        if prompt is None:
            return Draft(item, Kind.TEXT, sample, [[Piece("", completion)]])
        require_unicode(prompt)
        if self.expects_chat and not self.template.markers.pattern.search(prompt):
            self.reader.findings.append(Finding("bare_prompt"))
        answer = self.piece_encoder.continuation(completion) if prompt else Piece("", completion)
        return Draft(item, Kind.COMPLETION, sample, [[Piece("", prompt), answer]])

    def _render_chat(self, item: Item, chat: Chat) -> Draft | None:
        if self.config.reasoning == "inline":
            block = self.template.answers.block
            chat = chat._replace(messages=[inline_reasoning(m, block) for m in chat.messages])
        elif self.config.reasoning == "drop":
            chat = chat._replace(messages=list(map(without_reasoning, chat.messages)))
        if not all(message["content"].strip() for message in chat.messages):
            has_answer = [self._has_answer(chat, turn) for turn in range(len(chat.trained))]
            chat = chat._replace(trained=has_answer)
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
        return Draft(item, Kind.CHAT, chat, list(map(self._with_context, examples)))

    def _has_answer(self, chat: Chat, turn: int) -> bool:
        """Return whether a message is trained. One with only reasoning is not, if that is lost."""
        message = chat.messages[turn]
        has_text = message["content"].strip() or "tool_calls" in message
        if has_text or not (chat.trained[turn] and turn):
            return chat.trained[turn]
        findings: list[Finding] = []
        self.template.split(chat._replace(trained=[i == turn for i in range(turn + 1)]), findings)
        lost = [finding for finding in findings if finding.kind in REASONING_LEFT_OUT]
        self.reader.findings += lost
        return REASONING in message and not lost

    def _find_lost_characters(self, drafts: list[Draft], findings: Findings) -> None:
        texts = ["".join(p.text for pieces in d.examples for p in pieces) for d in drafts]
        lost = self.codec.lost_characters(texts)
        for index, character in lost.items():
            item = drafts[index].item
            if drafts[index].role == Role.REJECTED and index - 1 in lost:
                continue  # A pair is one record.
            findings.add(Finding("lost_characters", character), item.file, item.line)

    def _with_context(self, texts: TextSpans) -> list[Piece]:
        pieces = [Piece("", texts[0])]
        for text in texts[1:]:
            pieces.append(Piece(self.piece_encoder.context("".join(pieces[-1])), text))
        return pieces

    def _completion_spans(
        self, draft: Draft, pieces: list[Piece], encoded: list[list[int] | None]
    ) -> list[TokenSpans]:
        """Return the one example of a text or completion, with one EOS and at most one BOS."""
        prompt = (encoded[0] or []) if draft.kind == Kind.COMPLETION else []
        if (answer := encoded[-1]) is None:
            answer = self.piece_encoder.encode_continuation(pieces[-1].text)
        if draft.last and answer[-1:] != [self.eos]:
            answer = [*answer, self.eos]
        has_bos = (prompt or answer)[: len(self.bos_ids)] == self.bos_ids
        if not has_bos and draft.kind != Kind.CONTINUED_TEXT:
            prompt = self.bos_ids + prompt
        return [[prompt, answer]]

    def _chat_spans(
        self, _: Draft, pieces: list[Piece], encoded: list[list[int] | None]
    ) -> list[TokenSpans]:
        """Return a conversation's example, or several if a token would straddle two of its spans.

        At inference, later prompts would then have other tokens than the earlier answer has here.
        """
        texts, examples = [piece.text for piece in pieces], []
        while None in encoded:
            first = encoded.index(None)
            spans = [span for span in encoded[:first] if span is not None]
            if first % 2:
                spans.append(self.piece_encoder.encode_continuation(texts[first]))
            examples.append(spans)
            if len(texts) < len(spans) + 2:
                return examples
            texts = ["".join(texts[: len(spans) + 1]), *texts[len(spans) + 1 :]]
            encoded = self.piece_encoder.encode(self._with_context(texts))
        return [*examples, [span for span in encoded if span is not None]]


def other_layout(found: Layout, expected: Layout) -> BadRecord:
    return BadRecord(
        f"this record is laid out as {found}, but the file's first as {expected}. "
        "Keep each layout in a file of its own."
    )


def _system_prompt(sample: Sample) -> str:
    if isinstance(sample, Chat) and sample.messages[0]["role"] == "system":
        return sample.messages[0]["content"]
    return ""


def _specimens(drafts: list[Draft], lengths: list[list[int]], count: int) -> list[Specimen]:
    """Take `count` evenly spaced samples, and the first of each variety, for the data check."""
    specimens: list[Specimen] = []
    varieties, start, stride = set(), 0, -(-len(drafts) // count)
    for index, (draft, example_lengths) in enumerate(zip(drafts, lengths, strict=True)):
        is_wanted = (variety := draft.variety) not in varieties or not index % stride
        if is_wanted and draft.kind != Kind.CONTINUED_TEXT:
            varieties.add(variety)
            specimen = Specimen(
                file=draft.item.file,
                line=draft.item.line,
                variety=str(variety),
                start=start,
                lengths=example_lengths,
                sample=list(draft.sample),
                lacks_reasoning=any(f.kind in REASONING_LEFT_OUT for f in draft.findings),
            )
            specimens.append(specimen)
        start += sum(example_lengths)
    return specimens

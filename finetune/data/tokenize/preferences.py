"""Encode preference data: pairs, and answers with a label. Each answer is tokenized as for SFT."""

from itertools import chain

from finetune.data.examples import Role
from finetune.data.findings import Finding
from finetune.data.formats import records
from finetune.data.formats.pairs import read_pair, with_parsed_messages
from finetune.data.formats.records import FORMATS, Cells, Chat, Completion, Sample, columns_of
from finetune.data.formats.transcripts import is_transcript
from finetune.data.io import cells, layouts
from finetune.data.io.layouts import Layout, normalize_name
from finetune.data.io.preference_layouts import LabelDetector
from finetune.data.io.records import TextPart
from finetune.data.tokenize.cache import TokenCache
from finetune.data.tokenize.chunks import Item
from finetune.data.tokenize.encode import (
    ChunkEncoder,
    Draft,
    EncodedChunk,
    Tokenized,
    TokenSpans,
    other_layout,
)
from finetune.utils.errors import BadRecord

_BARE_PROMPT = Finding("bare_prompt")
_ONCE_A_RECORD = ("bare_prompt", "unread_variable")
_SEVERAL_EXAMPLES = (
    "a side has several answers, and the chat template cannot train them in one example. Set "
    "data.train_on=last_answer, or end each side with its first answer."
)


class PreferenceEncoder(ChunkEncoder):
    """Gives one example for each labelled answer, and two for each pair, the chosen one first."""

    @property
    def _is_kto(self) -> bool:
        return isinstance(self.detector, LabelDetector)

    def _render_record(self, item: Item, result: EncodedChunk) -> list[Draft]:
        if isinstance(item.content, BadRecord):
            raise item.content
        assert not isinstance(item.content, TextPart), "the reader refuses a text file"
        layout = item.layout
        record = with_parsed_messages(columns_of(item.content), layout)
        self._require_layout(record, layout)
        self.reader.findings = []
        if layout.rejected:
            samples, roles = read_pair(record, layout, self.reader), [Role.CHOSEN, Role.REJECTED]
        else:
            samples = FORMATS[_format_of(record, layout)](record, layout, self.reader)
            roles = [_read_label(record, layout.label or "")] * len(samples)
            if any(isinstance(s, Completion) and not (s.prompt or "").strip() for s in samples):
                raise BadRecord(f"{layout.prompt[0]!r}, the prompt, is empty. Fill it in.")
        self._note_unused_columns(record, layout, samples)
        drafts = [
            draft._replace(role=role)
            for sample, role in zip(samples, roles, strict=True)
            if (
                draft := self._render_sample(item, _last_answer(sample) if self._is_kto else sample)
            )
        ]
        findings = self.reader.findings
        if not layout.rejected:
            result.counts["dropped_empty"] += max(len(samples), 1) - len(drafts)
        else:
            findings = _pair_findings(findings, layout, samples[0])
            if len(drafts) < 2:
                result.counts["dropped_empty"] += 1
                drafts = []
        for finding in findings:
            result.findings.add(finding, item.file, item.line)
        return [draft._replace(findings=tuple(findings)) for draft in drafts]

    def _require_layout(self, record: Cells, layout: Layout) -> None:
        """Refuse other columns than the file's first record has. A pair may lack the prompt's."""
        fitting = self.detector.matching_layouts(tuple(record))
        prompts = (layout.prompt, ()) if layout.rejected else (layout.prompt,)
        expected = [layout._replace(format="", prompt=prompt) for prompt in prompts]
        if fitting and not any(found._replace(format="") in expected for found in fitting):
            raise other_layout(fitting[0], layout)

    def _note_unused_columns(self, record: Cells, layout: Layout, samples: list[Sample]) -> None:
        if samples and isinstance(samples[0], Chat) and layout.format == "completion":
            layout = layout._replace(format="chat")
        if not (unused := records.unused_columns(layout, self.detector.columns, tuple(record))):
            return
        if layout.rejected:
            # Many data sets keep a copy of the chosen side for supervised training.
            sides = [cells.optional(record, (name,)) for name in (layout.answer, layout.rejected)]
            copies = with_parsed_messages(record, layout._replace(prompt=unused))
            unused = tuple(name for name in unused if copies[name] not in sides)
            for name in unused:
                if normalize_name(name) in layouts.LABELS and cells.as_flag(record[name]) is False:
                    self.reader.findings.append(Finding("label_beside_pair", name))
        self.reader.findings += records.find_unused_text(record, unused)

    def _tokenize(self, drafts: list[Draft], result: EncodedChunk) -> list[Tokenized]:
        kept: list[Tokenized] = []
        stream = iter(super()._tokenize(drafts, result))
        for first in stream:
            group = [first, next(stream)] if first[0].role == Role.CHOSEN else [first]
            if any(len(examples) > 1 for _, examples in group):
                result.broken.append((first[0].item.file, first[0].item.line, _SEVERAL_EXAMPLES))
                continue
            sides = [_through_last_answer(examples[0]) for _, examples in group]
            tokens = [list(chain.from_iterable(spans)) for spans in sides]
            if any(len(side) < 2 for side in tokens):  # A single token has no target.
                result.counts["dropped_empty"] += 1
            elif len(tokens) == 2 and tokens[0] == tokens[1]:
                result.counts["dropped_equal"] += 1
            elif self._is_kto:
                kept += [(draft, [spans]) for (draft, _), spans in zip(group, sides, strict=True)]
            else:
                kept += group
        result.broken.sort()
        return kept


class PreferenceTokenCache(TokenCache):
    encoder_class = PreferenceEncoder


def _read_label(record: Cells, column: str) -> Role:
    if (flag := cells.as_flag(value := cells.required(record, (column,)))) is None:
        shown = "empty" if value is None or value == "" else f"{value!r:.40}"
        raise BadRecord(f"{column!r}, the label, is {shown}. Make it true or false, or 1 or 0.")
    return Role.GOOD if flag else Role.BAD


def _format_of(record: Cells, layout: Layout) -> str:
    """Return a labelled record's format, which is `chat` if its answer is messages."""
    answer = cells.optional(record, (layout.answer,))
    is_chat = isinstance(answer, dict) or records.is_message_list(answer)
    return "chat" if is_chat and layout.format == "completion" else layout.format


def _last_answer(sample: Sample) -> Sample:
    """Train only a conversation's last answer, which is the one that its label judges."""
    if not isinstance(sample, Chat):
        return sample
    answers = [i for i, message in enumerate(sample.messages) if message["role"] == "assistant"]
    trained = [wanted and [i] == answers[-1:] for i, wanted in enumerate(sample.trained)]
    return sample._replace(trained=trained)


def _through_last_answer(spans: TokenSpans) -> TokenSpans:
    """Remove the untrained tokens that follow the last answer."""
    return spans[: len(spans) // 2 * 2]


def _pair_findings(findings: list[Finding], layout: Layout, chosen: Sample) -> list[Finding]:
    """Count once what both sides report of their record."""
    once = dict.fromkeys(finding for finding in findings if finding.kind in _ONCE_A_RECORD)
    if isinstance(chosen, Completion) and not (layout.prompt or is_transcript(chosen.prompt or "")):
        once.pop(_BARE_PROMPT, None)  # Like any plain text, these cannot go into the template.
    return [*(finding for finding in findings if finding.kind not in _ONCE_A_RECORD), *once]

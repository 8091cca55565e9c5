"""Read a source's files into blocks of records that workers can tokenize independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from finetune.config.schema import DataConfig
from finetune.data.formats.records import columns_of
from finetune.data.io.files import File
from finetune.data.io.layouts import Detector, Layout
from finetune.data.io.readers import READERS
from finetune.data.io.records import Passage, Reading, Record
from finetune.data.tokenizer import Splicer
from finetune.utils.errors import BadRecord, InputError

BLOCK_CHARACTERS = 2**17
RECORD_OVERHEAD = 32  # in characters, so that a block of tiny records stays small too
MAX_RECORDS_BEFORE_A_LAYOUT = 100
MAX_NOTES = 20
DOCUMENT = Layout("text", (), "a whole file")


class Part(NamedTuple):
    """A part of a document, cut between two tokens."""

    context: str  # empty in the first
    text: str
    last: bool


class Item(NamedTuple):
    file: int
    line: int
    layout: Layout
    content: dict[str, Any] | str | Part | BadRecord


@dataclass
class Block:
    items: list[Item] = field(default_factory=list)
    is_first: bool = False
    position: int = 0  # the bytes of all files read so far
    failure: InputError | None = None  # what ended the reading, after these items


class Blocks:
    """Iterate once. `layouts` and `notes` then say how the files were read."""

    def __init__(
        self, files: Sequence[File], detector: Detector, config: DataConfig, splicer: Splicer
    ) -> None:
        self.files, self.detector, self.config, self.splicer = files, detector, config, splicer
        self.layouts: dict[Layout, None] = {}
        self.notes: list[tuple[int, str]] = []  # a file's index, and what to say of it

    def __iter__(self) -> Iterator[Block]:
        block, size, finished = Block(is_first=True), 0, 0
        try:
            for index, file in enumerate(self.files):
                for item, characters in self._items(index, file):
                    block.items.append(item)
                    size += characters + RECORD_OVERHEAD
                    if isinstance(item.content, BadRecord) and self.config.on_error == "stop":
                        yield block
                        return
                    if size >= BLOCK_CHARACTERS:
                        block.position = finished + file.position
                        yield block
                        block, size = Block(), 0
                finished += file.size
        except InputError as error:
            block.failure = error  # an earlier record may be broken too, and comes first
        block.position = finished
        yield block

    def _items(self, index: int, file: File) -> Iterator[tuple[Item, int]]:
        reading = Reading(file, self.detector, self.config.encoding)
        records = READERS[file.kind](reading)
        layout, seen = self._find_layout(records, reading)
        if layout:
            self.layouts[layout] = None
        else:
            reading.notes.append("it holds no records")
        context, rest = "", ""
        for line, content, size in chain(seen, records):
            if not isinstance(content, Passage):
                yield Item(index, line, layout or DOCUMENT, content), size
                continue
            text = rest + content.text
            cut = len(text) if content.last else self.splicer.last_border(text)
            yield Item(index, line, DOCUMENT, Part(context, text[:cut], content.last)), size
            context, rest = self.splicer.context(text[:cut]), text[cut:]
        self.notes += [(index, note) for note in reading.notes[: MAX_NOTES - len(self.notes)]]

    def _find_layout(
        self, records: Iterator[Record], reading: Reading
    ) -> tuple[Layout | None, list[Record]]:
        """A file's first whole record decides for all. Returns the records that this took, too."""
        seen, complaint = [], None
        patience = 1 if self.config.on_error == "stop" else MAX_RECORDS_BEFORE_A_LAYOUT
        for record in islice(records, patience):
            seen.append(record)
            if isinstance(record.content, Passage):
                return DOCUMENT, seen
            try:
                if isinstance(record.content, BadRecord):
                    raise record.content
                names = tuple(columns_of(record.content))
                if len(self.detector.fitting(names)) > 1:
                    raise reading.error(record.line, self.detector.complaint(names))
                layout = self.detector.detect(names)
            except BadRecord as fault:
                complaint = complaint or reading.error(record.line, str(fault))
                continue
            return layout, seen
        if complaint:
            raise complaint
        return None, seen

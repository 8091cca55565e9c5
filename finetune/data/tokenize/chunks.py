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
from finetune.data.tokenizer import PieceEncoder
from finetune.utils.errors import BadRecord, InputError

CHUNK_CHARACTERS = 2**17
RECORD_OVERHEAD = 32  # in characters, so that a chunk of tiny records stays small too
MAX_LAYOUT_ATTEMPTS = 100
MAX_NOTES = 20
DOCUMENT = Layout("text", (), "a whole file")


class DocumentPart(NamedTuple):
    """A part of a document, cut between two tokens."""

    context: str  # empty in the first
    text: str
    last: bool


class Item(NamedTuple):
    file: int
    line: int
    layout: Layout
    content: dict[str, Any] | str | DocumentPart | BadRecord


@dataclass
class Chunk:
    items: list[Item] = field(default_factory=list)
    is_first: bool = False
    position: int = 0  # the bytes of all files read so far
    failure: InputError | None = None  # what ended the reading, after these items


class ChunkReader:
    """Iterate once. `layouts` and `notes` then say how the files were read."""

    def __init__(
        self,
        files: Sequence[File],
        detector: Detector,
        config: DataConfig,
        piece_encoder: PieceEncoder,
    ) -> None:
        self.files, self.detector, self.config, self.piece_encoder = (
            files,
            detector,
            config,
            piece_encoder,
        )
        self.layouts: dict[Layout, None] = {}
        self.notes: list[tuple[int, str]] = []  # a file's index, and what to say of it

    def __iter__(self) -> Iterator[Chunk]:
        chunk, size, bytes_done = Chunk(is_first=True), 0, 0
        try:
            for index, file in enumerate(self.files):
                for item, characters in self._items(index, file):
                    chunk.items.append(item)
                    size += characters + RECORD_OVERHEAD
                    if isinstance(item.content, BadRecord) and self.config.on_error == "stop":
                        yield chunk
                        return
                    if size >= CHUNK_CHARACTERS:
                        chunk.position = bytes_done + file.position
                        yield chunk
                        chunk, size = Chunk(), 0
                bytes_done += file.size
        except InputError as error:
            chunk.failure = error  # an earlier record may be broken too, and comes first
        chunk.position = bytes_done
        yield chunk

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
            cut = len(text) if content.last else self.piece_encoder.last_token_boundary(text)
            yield Item(index, line, DOCUMENT, DocumentPart(context, text[:cut], content.last)), size
            context, rest = self.piece_encoder.context(text[:cut]), text[cut:]
        self.notes += [(index, note) for note in reading.notes[: MAX_NOTES - len(self.notes)]]

    def _find_layout(
        self, records: Iterator[Record], reading: Reading
    ) -> tuple[Layout | None, list[Record]]:
        """A file's first whole record decides for all. Returns the records that this took, too."""
        seen, first_error = [], None
        attempts = 1 if self.config.on_error == "stop" else MAX_LAYOUT_ATTEMPTS
        for record in islice(records, attempts):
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
                first_error = first_error or reading.error(record.line, str(fault))
                continue
            return layout, seen
        if first_error:
            raise first_error
        return None, seen

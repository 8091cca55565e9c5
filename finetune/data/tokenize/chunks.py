"""Read a source's files into chunks of records that workers can tokenize independently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from finetune.config.schema import DataConfig
from finetune.data.formats.records import columns_of
from finetune.data.io.files import File
from finetune.data.io.layouts import Layout, LayoutDetector
from finetune.data.io.readers import READERS
from finetune.data.io.records import ReadContext, Record, TextPart
from finetune.data.tokenizer import PieceEncoder
from finetune.utils.errors import BadRecord, InputError

CHUNK_CHARACTERS = 2**17
RECORD_OVERHEAD = 32  # in characters, so that a chunk of tiny records stays small too
MAX_LAYOUT_ATTEMPTS = 100
MAX_NOTES = 20
DOCUMENT = Layout("text", (), "a whole file")


class Item(NamedTuple):
    file: int  # an index into the source's files
    line: int
    layout: Layout
    content: dict[str, Any] | str | TextPart | BadRecord  # a string is unparsed JSON
    record: int = 0  # its index among the file's records, as several may share a line


@dataclass
class Chunk:
    items: list[Item] = field(default_factory=list)
    is_first: bool = False
    position: int = 0  # bytes read so far, for the progress bar
    failure: InputError | None = None  # the error that ended reading after these items


class ChunkReader:
    """Yields a source's chunks, once. Afterwards `layouts` and `notes` say how it was read."""

    def __init__(
        self,
        files: Sequence[File],
        detector: LayoutDetector,
        config: DataConfig,
        encoder: PieceEncoder,
    ) -> None:
        self.files, self.detector, self.config, self.encoder = files, detector, config, encoder
        self.layouts: dict[Layout, None] = {}
        self.notes: list[tuple[int, str]] = []  # each a file's index, and a warning about it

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
            chunk.failure = error  # not raised yet, as an earlier broken record is reported first
        chunk.position = bytes_done
        yield chunk

    def _items(self, index: int, file: File) -> Iterator[tuple[Item, int]]:
        """Yield a file's records with their sizes. A text's parts are cut at token boundaries."""
        reading = ReadContext(file, self.detector, self.config.encoding)
        records = READERS[file.kind](reading)
        layout, seen = self._find_layout(records, reading)
        if layout:
            self.layouts[layout] = None
        else:
            reading.notes.append("it holds no records")
        context, rest = "", ""
        for record, (line, content, size) in enumerate(chain(seen, records)):
            if not isinstance(content, TextPart):
                yield Item(index, line, layout or DOCUMENT, content, record), size
                continue
            text = rest + content.text
            cut = len(text) if content.last else self.encoder.last_token_boundary(text)
            yield Item(index, line, DOCUMENT, TextPart(text[:cut], content.last, context)), size
            context, rest = self.encoder.context(text[:cut]), text[cut:]
        self.notes += [(index, note) for note in reading.notes[: MAX_NOTES - len(self.notes)]]

    def _find_layout(
        self, records: Iterator[Record], reading: ReadContext
    ) -> tuple[Layout | None, list[Record]]:
        """Detect a file's layout from its first valid record. Return the records read, too."""
        seen, first_error = [], None
        attempts = 1 if self.config.on_error == "stop" else MAX_LAYOUT_ATTEMPTS
        for record in islice(records, attempts):
            seen.append(record)
            if isinstance(record.content, TextPart):
                return DOCUMENT, seen
            try:
                if isinstance(record.content, BadRecord):
                    raise record.content
                names = tuple(columns_of(record.content))
                if len(self.detector.matching_layouts(names)) > 1:
                    raise reading.error(record.line, self.detector.explain_mismatch(names))
                return self.detector.detect(names), seen
            except BadRecord as fault:
                first_error = first_error or reading.error(record.line, str(fault))
        if first_error:
            raise first_error
        return None, seen

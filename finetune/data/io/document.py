"""Read a text file as one document, of any length."""

import re
from collections.abc import Iterator

from finetune.data.io.records import NOT_TEXT, ReadContext, Record, TextPart
from finetune.data.io.table import header_delimiter, read_table
from finetune.utils.files import find_undecoded

CHUNK_CHARACTERS = 2**16
_JSON_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]+"\s*:')


def read_document(reading: ReadContext) -> Iterator[Record]:
    refusal = reading.detector.text_refusal
    if reading.detector.format == "text" and not refusal:
        return _parts(reading)
    with reading.text() as file:
        head = file.read(CHUNK_CHARACTERS)
    delimiter = header_delimiter(head.partition("\n")[0], reading)
    if delimiter == "\t":  # spreadsheets save their "Unicode text" as tab-separated .txt
        reading.notes.append("it starts with a header, so it was read as a table")
        return read_table(reading)
    if refusal:
        raise reading.error(1, refusal)
    if reading.detector.format != "auto":
        raise reading.error(1, "a text file has no prompts. Set data.format=text.")
    if delimiter or _JSON_RECORDS.match(head):
        kind, suffix = ("a table", ".csv") if delimiter else ("JSON", ".jsonl")
        reading.notes.append(
            f"it starts like {kind}, but is trained as one text. If it holds records, end its "
            f"name in {suffix}"
        )
    return _parts(reading)


def _parts(reading: ReadContext) -> Iterator[Record]:
    with reading.text() as file:
        line, text = 1, file.read(CHUNK_CHARACTERS)
        while True:
            if (index := find_undecoded(text)) >= 0:
                raise reading.error(line + text.count("\n", 0, index), NOT_TEXT)
            following = file.read(CHUNK_CHARACTERS)
            yield Record(1, TextPart(text, last=not following), len(text))
            if not following:
                return
            line, text = line + text.count("\n"), following

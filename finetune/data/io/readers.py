"""The reader for each file suffix. A new file type needs one entry here."""

from collections.abc import Callable, Iterator

from finetune.data.io.arrow import read_arrow, read_parquet
from finetune.data.io.document import read_document
from finetune.data.io.json_records import read_json
from finetune.data.io.records import ReadContext, Record
from finetune.data.io.table import read_table

READERS: dict[str, Callable[[ReadContext], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".txt": read_document,
    ".text": read_document,
    ".md": read_document,
}

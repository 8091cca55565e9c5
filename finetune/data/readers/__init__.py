"""A file for each kind of data file."""

from collections.abc import Callable, Iterator

from finetune.data.readers.arrow import read_arrow, read_parquet
from finetune.data.readers.base import Reading, Record
from finetune.data.readers.document import read_document
from finetune.data.readers.json_records import read_json
from finetune.data.readers.table import read_table

READERS: dict[str, Callable[[Reading], Iterator[Record]]] = {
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

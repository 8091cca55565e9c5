"""Parquet files, and the Arrow files of `datasets`."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from finetune.data.io.cells import parse_json
from finetune.data.io.layouts import distinct_names
from finetune.data.io.records import MAX_CHARACTERS, TOO_LARGE, Reading, Record
from finetune.utils.errors import BadRecord

BATCH_ROWS = 256
BUFFER_BYTES = 2**20


def read_parquet(reading: Reading) -> Iterator[Record]:
    with reading.file.open() as file:
        table = pq.ParquetFile(_seekable(file), buffer_size=BUFFER_BYTES, pre_buffer=False)
        yield from _records(table.iter_batches(BATCH_ROWS, use_threads=False))


def read_arrow(reading: Reading) -> Iterator[Record]:
    with reading.file.open() as file:
        is_stream = file.read(6) != b"ARROW1"
    with reading.file.open() as file:
        if is_stream:
            yield from _records(pa.ipc.open_stream(file))
        else:
            table = pa.ipc.open_file(_seekable(file))
            yield from _records(map(table.get_batch, range(table.num_record_batches)))


def _seekable(file: BinaryIO) -> BinaryIO:
    return file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())


def _records(batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    number = 0
    for whole in batches:
        cleaners = [_cleaner(column.type) for column in whole.schema]
        keys = distinct_names(whole.schema.names)
        for start in range(0, whole.num_rows, BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            size = batch.nbytes
            for cells in zip(*map(_cells, batch.columns), strict=True):
                number += 1
                try:
                    if size > MAX_CHARACTERS and _characters(cells) > MAX_CHARACTERS:
                        raise BadRecord(TOO_LARGE)
                    cleaned = (c(v) if c else v for c, v in zip(cleaners, cells, strict=True))
                    yield Record(number, dict(zip(keys, cleaned, strict=True)), size // len(batch))
                except BadRecord as fault:
                    yield Record(number, fault)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _cells(column: pa.Array) -> list[Any]:
    """Numbers and dates as text. Arrow spells a float with no more digits than it holds."""
    kind = column.type
    if pa.types.is_floating(kind):
        column = column.cast(pa.float32()) if pa.types.is_float16(kind) else column
        column = pc.if_else(pc.is_finite(column), column, None)
    try:
        if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
            column = column.cast(pa.string())
        return column.to_pylist()
    except (ValueError, OverflowError, NotImplementedError):
        # A cell that is no text is a fault only in a column that the layout needs.
        if len(column) == 1:
            return [b""]
        return [_cells(column.slice(index, 1))[0] for index in range(len(column))]


def _cleaner(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """Undoes what a schema does to JSON: it gives every object all keys, or stores it as text."""
    clean: Callable[[Any], Any]
    if isinstance(kind, pa.JsonType):
        clean = parse_json
    elif pa.types.is_struct(kind):
        inner = {field.name: _cleaner(field.type) for field in kind}

        def clean(value: Any) -> Any:
            return {k: c(v) if (c := inner[k]) else v for k, v in value.items() if v is not None}
    elif isinstance(kind, pa.ListType | pa.LargeListType) and (each := _cleaner(kind.value_type)):

        def clean(value: Any) -> Any:
            return list(map(each, value))
    else:
        return None
    return lambda value: value if value in (None, b"") else clean(value)

"""Read Parquet files, and the Arrow files that `datasets` writes."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from finetune.data.io.cells import parse_json
from finetune.data.io.layouts import distinct_names
from finetune.data.io.records import MAX_CHARACTERS, TOO_LARGE, ReadContext, Record
from finetune.utils.errors import BadRecord

BATCH_ROWS = 256
_LISTS = (pa.ListType, pa.LargeListType)


def read_parquet(reading: ReadContext) -> Iterator[Record]:
    with reading.file.open() as file:
        table = pq.ParquetFile(_seekable(file), buffer_size=2**20, pre_buffer=False)
        yield from _records(table.iter_batches(BATCH_ROWS, use_threads=False), reading)


def read_arrow(reading: ReadContext) -> Iterator[Record]:
    with reading.file.open() as file:
        is_stream = file.read(6) != b"ARROW1"
    with reading.file.open() as file:
        if is_stream:
            yield from _records(pa.ipc.open_stream(file), reading)
        else:
            table = pa.ipc.open_file(_seekable(file))
            yield from _records(map(table.get_batch, range(table.num_record_batches)), reading)


def _seekable(file: BinaryIO) -> BinaryIO:
    return file if isinstance(file, io.BufferedReader) else io.BytesIO(file.read())


def _records(batches: Iterable[pa.RecordBatch], reading: ReadContext) -> Iterator[Record]:
    number = 0
    for stored in batches:
        restorers = [_json_restorer(field.type) for field in stored.schema]
        keys = distinct_names(stored.schema.names)
        for start in range(0, stored.num_rows, BATCH_ROWS):
            batch = stored.slice(start, BATCH_ROWS)
            size = batch.nbytes
            columns = [_cells(column, reading.keeps_types) for column in batch.columns]
            for cells in zip(*columns, strict=True):
                number += 1
                try:
                    if size > MAX_CHARACTERS and _characters(cells) > MAX_CHARACTERS:
                        raise BadRecord(TOO_LARGE)
                    values = (r(v) if r else v for r, v in zip(restorers, cells, strict=True))
                    yield Record(number, dict(zip(keys, values, strict=True)), size // len(batch))
                except BadRecord as error:
                    yield Record(number, error)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _cells(column: pa.Array, keeps_types: bool) -> list[Any]:
    """Return a column's values. As text, a number keeps its digits: float32 0.1 becomes "0.1"."""
    dtype = column.type
    if pa.types.is_floating(dtype) and not keeps_types:
        column = column.cast(pa.float32()) if pa.types.is_float16(dtype) else column
        column = pc.if_else(pc.is_finite(column), column, None)
    try:
        if not keeps_types and (pa.types.is_primitive(dtype) or pa.types.is_decimal(dtype)):
            column = column.cast(pa.string())
        return column.to_pylist()
    except (ValueError, OverflowError, NotImplementedError):
        # An unreadable cell becomes bytes, which is an error only if the layout uses its column.
        if len(column) == 1:
            return [b""]
        return [_cells(column.slice(index, 1), keeps_types)[0] for index in range(len(column))]


def _json_restorer(dtype: pa.DataType) -> Callable[[Any], Any] | None:
    """Return a function that drops the null keys a struct adds, and parses JSON stored as text."""
    restore: Callable[[Any], Any]
    if isinstance(dtype, pa.JsonType):
        restore = parse_json
    elif pa.types.is_struct(dtype):
        fields = {field.name: _json_restorer(field.type) for field in dtype}

        def restore(value: Any) -> Any:
            return {k: r(v) if (r := fields[k]) else v for k, v in value.items() if v is not None}
    elif isinstance(dtype, _LISTS) and (restore_item := _json_restorer(dtype.value_type)):

        def restore(value: Any) -> Any:
            return list(map(restore_item, value))
    else:
        return None
    return lambda value: value if value in (None, b"") else restore(value)

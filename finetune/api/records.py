"""Write a list of records, a `datasets.Dataset` or a pandas DataFrame as JSON Lines.

Record N is line N + 1. Arrow would need one type for each column, and `DataFrame.to_json` rounds
numbers and turns dates into milliseconds, so the values are converted here. A library is only
looked up among the imported modules, as the caller cannot hold its objects otherwise.
"""

import datetime
import hashlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, BinaryIO
from uuid import UUID

from finetune.utils.errors import BadRecord, InputError, first_line
from finetune.utils.text import printable, quote_short


def is_instance(value: Any, module: str, name: str) -> bool:
    """Return True if `value` is a `module.name`, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_table(value: Any) -> bool:
    return is_instance(value, "datasets", "Dataset") or is_instance(value, "pandas", "DataFrame")


def write_records(data: Any, name: str, file: BinaryIO) -> str:
    """Write `data`, and return the SHA-256 of what was written. Errors call it `name`."""
    digest, index = hashlib.sha256(), -1
    for index, record in enumerate(_records(data, name)):
        try:
            text = json.dumps(_plain_record(record), ensure_ascii=False)
        except BadRecord as error:
            raise InputError(f"{name}[{index}]: {error}") from None
        except (RecursionError, ValueError) as error:  # Python limits an integer's digits.
            reason = "it holds itself" if isinstance(error, RecursionError) else first_line(error)
            raise InputError(f"{name}[{index}] cannot be saved ({reason}). Mend it.") from None
        line = f"{text}\n".encode(errors="backslashreplace")  # JSON's escape of a lone surrogate
        digest.update(line)
        file.write(line)
    if index < 0:
        raise InputError(f"{name} holds no records. Add some.")
    return digest.hexdigest()


def _records(data: Any, name: str) -> Iterable[Any]:
    if is_instance(data, "pandas", "DataFrame"):
        return _frame_records(data, name)
    return _dataset_records(data, name) if is_table(data) else data


def _frame_records(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    """Read column by column, as pandas would give a row's integers and floats one type.

    The index counts as columns, unless it only numbers the rows or repeats a column.
    """
    columns = [(label, frame.iloc[:, place]) for place, label in enumerate(frame.columns)]
    for level, label in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        is_numbering = label is None and values.inferred_type in ("integer", "empty")
        if not is_numbering and not any(
            label == other and list(values) == list(column) for other, column in columns
        ):
            unnamed = "index" if frame.index.nlevels == 1 else f"level_{level}"
            columns.append((unnamed if label is None else label, values))
    try:
        keys = _distinct_keys(label for label, _ in columns)
    except BadRecord as error:
        raise InputError(f"{name}: {error}") from None
    for cells in zip(*(_cells(column) for _, column in columns), strict=True):
        yield dict(zip(keys, cells, strict=True))


def _cells(column: Any) -> Iterator[Any]:
    """Yield a column's values, and None for each that pandas counts as missing."""
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    is_float = getattr(dtype, "kind", "") == "f" and is_instance(dtype, "numpy", "dtype")
    for value, is_missing in zip(column, column.isna(), strict=True):
        yield None if is_missing else dtype.type(value) if is_float else value


def _dataset_records(dataset: Any, name: str) -> Iterator[Any]:
    style = dataset.format
    if style["type"] == "custom":  # `with_transform` decides what the records are.
        yield from dataset
        return
    features, shown = dataset.features, style["columns"]
    for column in shown:
        if is_instance(features[column], "datasets", "ClassLabel"):
            note = f"{name}: {column!r} is a ClassLabel, so its names are used, not its numbers"
            print(printable(note), file=sys.stderr)
    for row in dataset.with_format(None, shown, style["output_all_columns"]):
        yield {column: _as_given(value, features[column]) for column, value in row.items()}


def _as_given(value: Any, feature: Any) -> Any:
    """Undo how a Dataset stores a value: class numbers, float32, and a struct's null keys."""
    if value is None:
        return None
    if isinstance(feature, dict):
        return {k: _as_given(v, feature[k]) for k, v in value.items() if v is not None}
    if hasattr(feature, "feature"):
        return [_as_given(item, feature.feature) for item in value]
    if is_instance(feature, "datasets", "ClassLabel"):
        return feature.int2str(value) if value >= 0 else None  # -1 marks an unlabelled record.
    if (dtype := getattr(feature, "dtype", None)) in ("float16", "float32"):
        return sys.modules["numpy"].asarray(value, dtype)
    return value


def _plain_record(record: Any) -> dict[str, Any]:
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        record = {"messages": record}
    if not isinstance(record, Mapping) and not _is_named_tuple(record):
        raise BadRecord(
            f"it is of type {type(record).__name__}. Give a dict, such as {{'text': '...'}}."
        )
    return _plain(record, None)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_asdict")


def _plain(value: Any, column: str | None) -> Any:
    """Return `value` in JSON's types, or refuse what has no faithful spelling there."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        pairs = zip(_distinct_keys(value), value.values(), strict=True)
        return {key: _plain(item, key if column is None else column) for key, item in pairs}
    if _is_named_tuple(value):
        return _plain(value._asdict(), column)
    if isinstance(value, list | tuple):
        return [_plain(item, column) for item in value]
    if isinstance(value, Enum):
        return _plain(value.value, column)
    if is_instance(value, "numpy", "ndarray"):
        return _plain(list(value) if value.ndim else value[()], column)
    if is_instance(value, "numpy", "generic"):
        return _plain(_from_numpy(value), column)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal) and not value.is_finite():
        return math.nan if value.is_nan() else float(value)
    if isinstance(value, Decimal | datetime.timedelta | UUID | PurePath):
        return str(value)
    raise BadRecord(
        f"{quote_short(column or '')} holds a value of type {type(value).__name__}. Make it text, "
        "a number, a list or a dict, or drop the column."
    )


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind in "mM":  # `item` would give nanoseconds as an integer.
        return None if value != value else str(value)
    if value.dtype.kind == "f":  # `item` would turn a float32 0.1 into 0.10000000149011612.
        return float(str(value))
    return complex(value) if value.dtype.kind == "c" else value.item()


def _distinct_keys(labels: Iterable[Any]) -> list[str]:
    """Return the labels as text. The parts of a MultiIndex label are joined by dots."""
    keys: dict[str, None] = {}
    for label in labels:
        parts = label if isinstance(label, tuple) else (label,)
        key = ".".join(str.__str__(p) if isinstance(p, str) else str(p) for p in parts if p != "")
        if key in keys:
            raise BadRecord(f"the name {quote_short(key)} occurs twice. Rename one.")
        keys[key] = None
    return list(keys)

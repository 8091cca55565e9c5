"""Read CSV and TSV. Every cell is text, and the header is the row that names a layout's columns.

pyarrow's reader would count rows rather than lines, and accept a quote that is never closed.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from finetune.data.io.layouts import distinct_names, normalize_name
from finetune.data.io.records import MAX_CHARACTERS, NOT_TEXT, TOO_LARGE, ReadContext, Record
from finetune.utils.errors import BadRecord
from finetune.utils.files import find_undecoded

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # for a single column, whose cells may hold any delimiter unquoted
MAX_TITLE_LINES = 30
SAMPLE_LINES = 50


class Header(NamedTuple):
    line: int
    names: list[str]
    dialect: dict[str, Any]


def read_table(reading: ReadContext) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    head = list(islice(_lines(reading), MAX_TITLE_LINES + SAMPLE_LINES))
    if not "".join(head).strip():
        return
    header = _find_header(head, reading)
    if header.dialect["delimiter"] == "\t" and not _parses_cleanly(reading, header):
        # Most programs write TSV without quoting, so a cell may start with a quotation mark.
        unquoted = header._replace(dialect=header.dialect | {"quoting": csv.QUOTE_NONE})
        if _parses_cleanly(reading, unquoted):
            header = unquoted
    yield from _records(reading, header)


def header_delimiter(line: str, reading: ReadContext) -> str | None:
    """Return the delimiter if `line` names a prompt column and an answer column."""
    for delimiter in DELIMITERS:
        layouts = reading.detector.matching_layouts(tuple(_split(line, delimiter)))
        if any(layout.prompt or layout.rejected for layout in layouts):
            return delimiter
    return None


def _lines(reading: ReadContext) -> Iterator[str]:
    for number, line in reading.lines():
        if line is None:
            raise reading.error(number, TOO_LARGE)
        yield line.removeprefix("\ufeff")  # concatenated files keep their BOMs


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _count_nonblank(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _find_header(head: list[str], reading: ReadContext) -> Header:
    """Find the row and delimiter that match a layout, preferring several columns, then the top."""
    matches = []
    for index, line in enumerate(head[:MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            names = _split(line, delimiter)
            # Below a row of several cells, a lone name such as "text" may be a data cell.
            widths = [_count_nonblank(_split(title, delimiter)) for title in head[:index]]
            layouts = reading.detector.matching_layouts(tuple(names))
            several = any(layout.prompt or layout.rejected or layout.label for layout in layouts)
            if layouts and (max(widths, default=0) <= 1 or several):
                matches.append((len(names) == 1, index, -len(names), delimiter))
    if not matches:
        raise _no_header(head, reading)
    single, index, _, delimiter = min(matches)
    if titles := [title.strip() for title in head[:index] if title.strip(DELIMITERS + " \n")]:
        reading.notes.append(
            f"the header is on line {index + 1}, so {titles[0][:60]!r} was taken for a title"
        )
    spaced = _is_spaced(head[index:], delimiter, reading)
    dialect = {"delimiter": NO_DELIMITER if single else delimiter, "skipinitialspace": spaced}
    return Header(index + 1, _split(head[index], delimiter), dialect)


def _is_spaced(lines: list[str], delimiter: str, reading: ReadContext) -> bool:
    """Return True if a space follows every delimiter, in the header and the sampled rows."""
    if f"{delimiter} " not in lines[0]:
        return False
    header, _, rows = re.sub(r'"[^"]*"', '""', "".join(lines)).partition("\n")
    if not re.search(re.escape(delimiter) + r"[^ \n]", f"{header}\n{rows}"):
        reading.notes.append(
            f"every {delimiter!r} has a space after it, which was removed. Quote a cell to keep it"
        )
        return True
    if f"{delimiter} " in rows:
        reading.notes.append(
            f"only some cells have a space after the {delimiter!r}, so it was kept as their text"
        )
    return False


def _no_header(head: list[str], reading: ReadContext) -> Exception:
    for number, line in enumerate(head[:MAX_TITLE_LINES], 1):
        if find_undecoded(line) >= 0:
            return reading.error(number, NOT_TEXT)
    rows = [
        (number, max((_split(line, delimiter) for delimiter in DELIMITERS), key=len))
        for number, line in enumerate(head[:MAX_TITLE_LINES], 1)
        if line.strip()
    ]
    number, names = next(
        (row for row in rows if _count_nonblank(row[1]) > 1), rows[0] if rows else (1, [])
    )
    mismatch = reading.detector.explain_mismatch(tuple(names))
    is_header = "train.objective" in mismatch  # Its names are known, but suit another objective.
    return reading.error(
        number, mismatch if is_header else f"{mismatch} A table needs a header row."
    )


def _parses_cleanly(reading: ReadContext, header: Header) -> bool:
    return not any(isinstance(record.content, BadRecord) for record in _records(reading, header))


def _records(reading: ReadContext, header: Header) -> Iterator[Record]:
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    keys = distinct_names(names)
    normal_names, header_size = list(map(normalize_name, names)), len("".join(names))
    rows = csv.reader(islice(_lines(reading), header.line, None), strict=True, **header.dialect)
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield Record(line, _bad_quotes(error, line, header.line + rows.line_num))
            continue
        if not (text := "".join(cells)).strip():
            continue
        may_be_header = len(keys) > 1 and len(text) < 2 * header_size
        if len(text) > MAX_CHARACTERS:
            yield Record(line, BadRecord(TOO_LARGE))
        elif find_undecoded(text) >= 0:
            yield Record(line, BadRecord(NOT_TEXT))
        elif len(cells) < len(keys) or _count_nonblank(cells[len(keys) :]):
            fault = BadRecord(
                f"the row has {len(cells)} cells, but the header has {len(keys)}. Put quotes "
                f"around a cell that holds {header.dialect['delimiter']!r} or a line break."
            )
            yield Record(line, fault)
        elif may_be_header and list(map(normalize_name, cells)) == normal_names:
            reading.notes.append(f"line {line} repeats the header, and was passed over")
        else:
            yield Record(line, dict(zip(keys, cells, strict=False)), len(text))


def _bad_quotes(error: csv.Error, first: int, last: int) -> BadRecord:
    if "field limit" in str(error):
        return BadRecord(f"a quote is never closed, or {TOO_LARGE}")
    span = f", which takes in the lines up to {last}" if last > first else ""
    return BadRecord(
        f"a quoted cell is not closed properly{span}. Double each quotation mark inside a cell."
    )

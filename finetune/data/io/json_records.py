"""JSON records: one a line, in an array, or one after another. No file is held whole."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from finetune.data.io.cells import TOO_DEEP, describe_error
from finetune.data.io.records import (
    MAX_CHARACTERS,
    NOT_TEXT,
    TOO_LARGE,
    Reading,
    Record,
    bounded_lines,
)
from finetune.utils.errors import BadRecord
from finetune.utils.files import find_undecoded

BUFFER_CHARACTERS = 2**20
_SKIMMER = json.JSONDecoder(parse_int=str, parse_float=str)
_BLANK = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_STRING = r'"(?:[^"\\]|\\.)*+"'
_SIDE_KEY = rf"{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)"
# {"version": 2, "data": [{...}, ...], "count": 10}
_WRAPPER_START = re.compile(
    rf'\{{\s*(?:{_SIDE_KEY}\s*,\s*)*+"(?:data|examples|items|records|rows|train)"\s*:\s*(?=\[\s*\{{)'
)
_WRAPPER_END = re.compile(rf"(?:,\s*{_SIDE_KEY}\s*)*+\}}")


def read_json(reading: Reading) -> Iterator[Record]:
    with reading.text() as file:
        head = file.read(BUFFER_CHARACTERS).lstrip()
    with reading.text() as file:
        if _is_lines(head, reading.file.kind):
            yield from _lines(file)
        else:
            yield from _Values(file, reading).records()


def _is_lines(head: str, kind: str) -> bool:
    """Files are often saved under the other ending, so the content has the first word."""
    first, _, rest = head.partition("\n")
    try:
        json.loads(first, parse_int=str)
    except (ValueError, RecursionError):
        opens_a_value = first.startswith("[") or first.strip() == "{"
        return kind != ".json" and not opens_a_value
    return bool(rest.strip()) or (kind != ".json" and not first.startswith("["))


def _record(line: int, text: str) -> Record:
    return Record(line, text if find_undecoded(text) < 0 else BadRecord(NOT_TEXT), len(text))


def _lines(file: TextIO) -> Iterator[Record]:
    for number, line in bounded_lines(file):
        if line is None:
            yield Record(number, BadRecord(TOO_LARGE))
        elif text := line.lstrip("\ufeff").strip():
            yield _record(number, text)


class _Values:
    """Finds where each record starts and ends, with a buffer that holds at least one."""

    def __init__(self, file: TextIO, reading: Reading) -> None:
        self.file, self.reading = file, reading
        self.buffer, self.place, self.line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while self._peek():
            if self._take(_WRAPPER_START):
                yield from self._array()
                self._fill()
                if not (self._peek() and self._take(_WRAPPER_END)):
                    raise self._error("more follows the list of records. Keep only that list.")
            elif self._peek() == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[Record]:
        self._advance(self.place + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self.place + 1)
            elif self._peek() != "]":
                raise self._error("not valid JSON (expected a comma or a closing ]). Mend it.")
        self._advance(self.place + 1)

    def _value(self) -> Record:
        while True:
            try:
                end = _SKIMMER.raw_decode(self.buffer, self.place)[1]
                break
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated"):
                    if len(self.buffer) - self.place > MAX_CHARACTERS:
                        raise self._error(TOO_LARGE) from None
                    if self._fill():
                        continue
                self._advance(error.pos)
                raise self._error(f"{describe_error(error)} Mend it.") from None
        record = _record(self.line, self.buffer[self.place : end])
        self._advance(end)
        return (
            record if record.size <= MAX_CHARACTERS else Record(record.line, BadRecord(TOO_LARGE))
        )

    def _peek(self) -> str:
        """The next character that is not blank, or none at the end."""
        while self._take(_BLANK) and self.place == len(self.buffer) and self._fill():
            pass
        return self.buffer[self.place : self.place + 1]

    def _take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self.buffer, self.place):
            self._advance(match.end())
        return bool(match)

    def _advance(self, place: int) -> None:
        self.line += self.buffer.count("\n", self.place, place)
        self.place = place

    def _fill(self) -> bool:
        more = self.file.read(max(BUFFER_CHARACTERS, len(self.buffer) - self.place))
        self.buffer, self.place = self.buffer[self.place :] + more, 0
        return bool(more)

    def _error(self, message: str) -> Exception:
        return self.reading.error(self.line, message)

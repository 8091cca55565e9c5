"""Stream the records of JSON Lines, a JSON array, or concatenated JSON values.

Records stay text, for the tokenizer workers to parse. ijson would give no line numbers, respell
numbers such as 1e3, and reject the NaN that json.dumps writes.
"""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from finetune.data.io.cells import TOO_DEEP, describe_error
from finetune.data.io.records import MAX_CHARACTERS, NOT_TEXT, TOO_LARGE, ReadContext, Record
from finetune.utils.errors import BadRecord
from finetune.utils.files import find_undecoded

BUFFER_CHARACTERS = 2**20
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
_BLANK = re.compile(r"[\s\ufeff]*")  # concatenated files keep their BOMs
_STRING = r'"(?:[^"\\]|\\.)*+"'
_SCALAR_FIELD = rf"{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)"
# The array may be wrapped in an object: {"version": 2, "data": [{...}, ...], "count": 10}
_WRAPPER_START = re.compile(
    rf'\{{\s*(?:{_SCALAR_FIELD}\s*,\s*)*+"(?:data|examples|items|records|rows|train)"\s*:\s*(?=\[\s*\{{)'
)
_WRAPPER_END = re.compile(rf"(?:,\s*{_SCALAR_FIELD}\s*)*+\}}")


def read_json(reading: ReadContext) -> Iterator[Record]:
    with reading.text() as file:
        head = file.read(BUFFER_CHARACTERS).lstrip()
    if not _is_json_lines(head, reading.file.kind):
        with reading.text() as file:
            yield from _Scanner(file, reading).records()
        return
    for number, line in reading.lines():
        if line is None:
            yield Record(number, BadRecord(TOO_LARGE))
        elif text := line.lstrip("\ufeff").strip():
            yield _record(number, text)


def _is_json_lines(head: str, suffix: str) -> bool:
    """Decide by content before suffix, since .json and .jsonl are often mixed up."""
    first, _, rest = head.partition("\n")
    try:
        json.loads(first, parse_int=str)
    except (ValueError, RecursionError):
        opens_a_value = first.startswith("[") or first.strip() == "{"
        return suffix != ".json" and not opens_a_value
    return bool(rest.strip()) or (suffix != ".json" and not first.startswith("["))


def _record(line: int, text: str) -> Record:
    if len(text) > MAX_CHARACTERS:
        return Record(line, BadRecord(TOO_LARGE))
    return Record(line, text if find_undecoded(text) < 0 else BadRecord(NOT_TEXT), len(text))


class _Scanner:
    """Finds where each record starts and ends, in a buffer that grows to hold a whole record."""

    def __init__(self, file: TextIO, reading: ReadContext) -> None:
        self.file, self.reading = file, reading
        self.buffer, self.offset, self.line = "", 0, 1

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
        self._advance(self.offset + 1)
        while self._peek() != "]":
            yield self._value()
            if self._peek() == ",":
                self._advance(self.offset + 1)
            elif self._peek() != "]":
                raise self._error("not valid JSON (expected a comma or a closing ]). Mend it.")
        self._advance(self.offset + 1)

    def _value(self) -> Record:
        while True:
            try:
                end = _DECODER.raw_decode(self.buffer, self.offset)[1]
                break
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # An error at the buffer's end may only mean that the record is not all read yet.
                if error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated"):
                    if len(self.buffer) - self.offset > MAX_CHARACTERS:
                        raise self._error(TOO_LARGE) from None
                    if self._fill():
                        continue
                self._advance(error.pos)
                raise self._error(f"{describe_error(error)} Mend it.") from None
        record = _record(self.line, self.buffer[self.offset : end])
        self._advance(end)
        return record

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while self._take(_BLANK) and self.offset == len(self.buffer) and self._fill():
            pass
        return self.buffer[self.offset : self.offset + 1]

    def _take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self.buffer, self.offset):
            self._advance(match.end())
        return bool(match)

    def _advance(self, offset: int) -> None:
        self.line += self.buffer.count("\n", self.offset, offset)
        self.offset = offset

    def _fill(self) -> bool:
        more = self.file.read(max(BUFFER_CHARACTERS, len(self.buffer) - self.offset))
        self.buffer, self.offset = self.buffer[self.offset :] + more, 0
        return bool(more)

    def _error(self, message: str) -> Exception:
        return self.reading.error(self.line, message)

"""The types that every reader shares: it takes a `ReadContext` and yields each `Record`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from finetune.data.io.files import File
from finetune.data.io.layouts import LayoutDetector
from finetune.utils.errors import BadRecord, InputError
from finetune.utils.files import GUESSES, find_encoding

MAX_CHARACTERS = 2**25  # per record; a text file has no limit
TOO_LARGE = (
    f"the record is larger than the limit of {MAX_CHARACTERS:,} characters. "
    "Split it, or save it as a .txt file."
)
NOT_TEXT = (
    "not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8, or set data.encoding, as in "
    "cp1252, cp1251 or utf-16-le."
)


class TextPart(NamedTuple):
    """A part of a text file. The next part starts exactly where this one ends."""

    text: str
    last: bool
    context: str = ""  # the end of the previous part, which `ChunkReader` adds for the tokenizer


class Record(NamedTuple):
    line: int  # the record's first line, or its row number in Parquet and Arrow
    content: dict[str, Any] | str | TextPart | BadRecord  # a string is JSON, for a worker to parse
    size: int = 0  # approximate, in characters


@dataclass
class ReadContext:
    """A file that is being read, with its source's settings."""

    file: File
    detector: LayoutDetector
    named_encoding: str | None = None
    notes: list[str] = field(default_factory=list)  # warnings about guesses made on the way
    keeps_types: bool = False  # If False, Parquet and Arrow give numbers and dates as text.

    @cached_property
    def encoding(self) -> str:
        with self.file.open() as file:
            encoding = find_encoding(file, self.named_encoding)
        if not self.named_encoding and (guess := GUESSES.get(encoding)):
            self.notes.append(
                f"not UTF-8, so it was read as {guess}. If it is not, set data.encoding"
            )
        return encoding

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        """Open the file with LF line endings. Check what is read with `find_undecoded`."""
        encoding = self.encoding
        try:
            with self.file.open() as file:
                yield io.TextIOWrapper(file, encoding, "surrogateescape")
        except UnicodeError:
            raise InputError(
                f"{self.file.name}: broken {encoding} text. Save it as UTF-8."
            ) from None

    def lines(self) -> Iterator[tuple[int, str | None]]:
        """Yield each line with its number. An overlong line is None, and is never held whole."""
        with self.text() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                    yield number, None
                    while line and not line.endswith("\n"):
                        line = file.readline(MAX_CHARACTERS)
                else:
                    yield number, line

    def error(self, line: int, message: str) -> InputError:
        """Return an error that `data.on_error=skip` cannot skip, unlike a `BadRecord`."""
        return InputError(f"{self.file.name}:{line}: {message}")

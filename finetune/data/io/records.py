"""What a reader gets, and what it yields."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TextIO

from finetune.data.io.files import File
from finetune.data.io.layouts import Detector
from finetune.utils.errors import BadRecord, InputError
from finetune.utils.files import find_encoding

MAX_CHARACTERS = 2**25  # in one record; a text file has no limit
TOO_LARGE = (
    f"the record is larger than the limit of {MAX_CHARACTERS:,} characters. "
    "Split it, or save it as a .txt file."
)
NOT_TEXT = (
    "not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8, or set data.encoding, as in "
    "cp1252 or cp1251."
)


class Passage(NamedTuple):
    """A part of a text file. The next part goes on where it ends."""

    text: str
    last: bool


class Record(NamedTuple):
    line: int  # where it starts; in a file without lines, the number of its row
    content: dict[str, Any] | str | Passage | BadRecord  # a string is JSON, for a worker to parse
    size: int = 0  # roughly, in characters


@dataclass
class Reading:
    file: File
    detector: Detector
    named_encoding: str | None = None
    notes: list[str] = field(default_factory=list)  # guesses that the user should know of

    @cached_property
    def encoding(self) -> str:
        with self.file.open() as file:
            encoding = find_encoding(file, self.named_encoding)
        if encoding == "cp1252" and not self.named_encoding:
            self.notes.append(
                "not UTF-8, so it was read as Windows-1252. If it is not, set data.encoding"
            )
        return encoding

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        """Open the file with LF line endings. Check what is read with `find_undecoded`."""
        encoding = self.encoding
        try:
            with (
                self.file.open() as file,
                io.TextIOWrapper(file, encoding, "surrogateescape") as text,
            ):
                yield text
        except UnicodeError:
            raise InputError(
                f"{self.file.name}: broken {encoding} text. Save it as UTF-8."
            ) from None

    def error(self, line: int, message: str) -> InputError:
        """For a fault after which the next record cannot be found, and so cannot be skipped."""
        return InputError(f"{self.file.name}:{line}: {message}")


def bounded_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """Each line with its number. One past the limit is None, and is never held whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
            yield number, None
            while line and not line.endswith("\n"):
                line = file.readline(MAX_CHARACTERS)
        else:
            yield number, line

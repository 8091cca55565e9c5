"""Reading users' text files, and writing text for a terminal."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from finetune.errors import InputError

# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# A NUL means binary data, or UTF-16 without a mark. Lone surrogates are undecodable bytes.
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a Unicode file, without a byte-order mark, each ending in a plain newline."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(4)
            encoding = next((name for m, name in _ENCODINGS if start.startswith(m)), "utf-8-sig")
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as lines:
                for number, line in enumerate(lines, 1):
                    if _NOT_TEXT.search(line):
                        raise InputError(f"{path}:{number}: not UTF-8 text. Save it as UTF-8.")
                    yield line
    except UnicodeError:
        raise InputError(f"{path}: broken {encoding} text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

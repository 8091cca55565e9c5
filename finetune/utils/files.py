"""Paths that a user typed."""

import codecs
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from finetune.utils.errors import InputError


def expand_path(path: str | os.PathLike[str], name: str) -> Path:
    """Expand a leading `~`. `name` is the option or argument that gave the path.

    A file whose own name starts with a tilde is taken as it is named, and made absolute.
    """
    given = Path(path)
    if "\0" in str(given):
        raise InputError(f"{name}: a path cannot hold a NUL character. Remove it.")
    try:
        return given.expanduser()
    except RuntimeError:
        if os.path.lexists(given.parts[0]):
            return given.absolute()
        raise InputError(
            f"{name}: {given} starts with {given.parts[0]}, and there is no such user. Write ~/ "
            "for your home folder, or give the whole path."
        ) from None


def expand_model_name(name: str, option: str) -> str:
    """Return a local model's absolute path, and a Hub name unchanged."""
    path = expand_path(name, option)
    return str(path.absolute()) if name.startswith("~") or os.path.isdir(path) else name  # noqa: PTH112


CACHE_VARIABLE = "FINETUNE_CACHE"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "finetune")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser()


def shipped_folder() -> Path:
    """The one that holds configs/ and data/: inside an installed wheel, else the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "shipped" if (package / "shipped").is_dir() else package.parent


Opener = Callable[[], AbstractContextManager[BinaryIO]]

UTF8 = "utf-8-sig"
WESTERN = "Windows-1252"
BLOCK_BYTES = 2**20
# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), UTF8),
)
# Lone surrogates stand for bytes that could not be decoded, and a NUL for binary data.
_UNDECODED = re.compile("[\x00\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# What other code pages look like in Windows-1252: bytes that it lacks, whole words of accented
# letters, and signs inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\xa1-\xff]{6}|[a-z][\xa3\xa5\xaf\xb1\xb3\xb6\xb9-\xbf][a-z]"
)


def find_encoding(opener: Opener, named: str | None = None) -> str:
    """A byte-order mark decides. A file that is not UTF-8 is in the `named` encoding or, if all
    of it reads as Western text, in Windows-1252. Anything else is broken UTF-8.

    A file of ASCII bytes is in the `named` encoding too, which may be one of seven bits.
    """
    with opener() as file:
        block = file.read(BLOCK_BYTES)
        if marked := [name for marks, name in _MARKS if block.startswith(marks)]:
            return marked[0]
        even, odd = block[::2].count(0), block[1::2].count(0)
        if max(even, odd) > len(block) / 8 + 10 * min(even, odd):
            return "utf-16-le" if odd > even else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        found, is_ascii = UTF8, True
        while block:
            following = file.read(BLOCK_BYTES)
            text = decoder.decode(block, final=not following)
            if not text.isascii():
                is_ascii = False
                if named and find_undecoded(text) >= 0:
                    return named
                if not named and (_DECODED.search(text) or _NOT_WESTERN.search(block)):
                    return UTF8
                found = UTF8 if named else WESTERN
            block = following
        return named if named and is_ascii and _extends_ascii(named) else found


def _extends_ascii(encoding: str) -> bool:
    return b"{a, 1}\n".decode(encoding, "replace") == "{a, 1}\n"


@contextmanager
def open_text(opener: Opener, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Every line ends in a plain newline. Check what is read with `find_undecoded`."""
    with opener() as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        yield text


def find_undecoded(text: str) -> int:
    """Where `text` holds a byte that is no text, or -1."""
    if text.isascii():
        return text.find("\x00")
    try:
        text.encode()  # many times faster than the search
        return text.find("\x00")
    except UnicodeEncodeError:
        return match.start() if (match := _UNDECODED.search(text)) else -1


def read_text(path: Path, max_bytes: int = -1) -> str:
    """A small file, whole. It may be a pipe."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes)
            if file.read(1):
                raise InputError(
                    f"{path}: larger than the limit of {max_bytes // 1024} KiB. "
                    "Check that this is the file you meant."
                )
        encoding = find_encoding(lambda: io.BytesIO(content))
        with open_text(lambda: io.BytesIO(content), encoding) as lines:
            text = lines.read()
    except UnicodeError:
        raise InputError(f"{path}: broken {encoding} text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    if (place := find_undecoded(text)) >= 0:
        line = text.count("\n", 0, place) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save it as UTF-8.")
    return text

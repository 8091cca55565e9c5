"""Resolve the user's paths and the package's folders, and decode text files."""

import codecs
import io
import logging
import math
import os
import re
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

CACHE_VARIABLE = "FINETUNE_CACHE"
SAMPLE_BYTES = 2**20
# The encodings that can only be guessed, with the names that warnings give them.
GUESSES = {"cp1252": "Windows-1252", "utf-16-le": "UTF-16LE", "utf-16-be": "UTF-16BE"}
MAX_CHAOS = 0.1  # at the library's 0.2, twice as many damaged UTF-8 files pass for Windows-1252
# Two ASCII bytes that end on a multiple of four end a character in every UTF. Text that has none
# is cut after UTF-8's continuation bytes.
_CHARACTER_END = re.compile(rb"(?s)(?:.{4})*?..[\x00-\x7f]{2}|[\x80-\xbf]*")
# `surrogateescape` turns an undecodable byte into a lone surrogate, and a NUL means binary data.
_UNDECODED = re.compile("[\x00\udc80-\udcff]")


def expand_path(path: str | os.PathLike[str], name: str) -> Path:
    """Expand a leading `~`. Errors cite `name`, the option or argument that gave the path.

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


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "finetune")
    return Path(os.environ.get(CACHE_VARIABLE) or default).expanduser()


def shipped_folder() -> Path:
    """Return the folder that holds configs/ and data/, in an installed wheel or a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "shipped" if (package / "shipped").is_dir() else package.parent


def find_encoding(file: BinaryIO, named: str | None = None) -> str:
    """Return the encoding that charset-normalizer finds, or without a match `named` or UTF-8.

    Allowed every encoding, it misreads short Western texts, so its candidates are limited. Its
    threshold would reject symbol-heavy UTF-8, so only the guesses are held to one.
    """
    matches = charset_normalizer.from_bytes(
        _read_sample(file),
        cp_isolation=["ascii", "utf_8", "utf_16", "utf_32", *([] if named else GUESSES)],
        threshold=math.inf,
        preemptive_behaviour=False,  # the text may mention a charset that is not its own
    )
    # UTF-16 without a BOM can be valid UTF-8 too, but then it is full of NULs.
    usable = [m for m in matches if m.bom or (m.encoding in ("ascii", "utf_8") and 0 not in m.raw)]
    if not usable and not named:  # 8-bit text that passes for UTF-16 has no Basic Latin there
        usable = [m for m in matches if m.chaos < MAX_CHAOS and "Basic Latin" in m.alphabets]
    encoding = usable[0].encoding if usable else named or "utf_8"
    if encoding == "ascii":  # it may be a 7-bit encoding, such as ISO-2022-JP
        encoding = named if named and "\n".encode(named) == b"\n" else "utf_8"
    encoding = codecs.lookup(encoding).name
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _read_sample(file: BinaryIO) -> bytes:
    """Return the first block that is not ASCII, or else the first, ending on a whole character."""
    first = block = file.read(SAMPLE_BYTES)
    while block and block.isascii():
        block = file.read(SAMPLE_BYTES)
    tail = file.read(SAMPLE_BYTES // 2)
    end = _CHARACTER_END.match(tail) if file.read(1) else None
    return block + (end[0] if end else tail) if block else first


def find_undecoded(text: str) -> int:
    """Return the index of the first NUL or undecodable byte in `text`, or -1."""
    try:
        text.encode()  # many times faster than the regex
        return text.find("\x00")
    except UnicodeEncodeError:
        return match.start() if (match := _UNDECODED.search(text)) else -1


def read_text(path: Path, max_bytes: int = -1) -> str:
    """Read a small file or a pipe whole, with its line endings normalized to LF."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes)
            if file.read(1):
                raise InputError(
                    f"{path}: larger than the limit of {max_bytes // 1024} KiB. "
                    "Check that this is the file you meant."
                )
        encoding = find_encoding(io.BytesIO(content))
        text = io.TextIOWrapper(io.BytesIO(content), encoding, "surrogateescape").read()
    except UnicodeError:
        raise InputError(f"{path}: broken {encoding} text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    if (index := find_undecoded(text)) >= 0:
        line = text.count("\n", 0, index) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save it as UTF-8.")
    if guess := GUESSES.get(encoding):
        log.warning("%s: not UTF-8, so it was read as %s. Save it as UTF-8", path, guess)
    return text

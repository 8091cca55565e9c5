"""Resolve the user's paths and the package's folders, and decode text files."""

import codecs
import io
import os
import re
from pathlib import Path
from typing import BinaryIO

import charset_normalizer

from finetune.utils.errors import InputError

CACHE_VARIABLE = "FINETUNE_CACHE"
SAMPLE_BYTES = 2**20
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

    Allowed every encoding, it misreads short Western texts, takes symbol-heavy UTF-8 for UTF-16,
    and takes UTF-8 with one damaged byte for Windows-1252. So its candidates are limited.
    """
    sample, candidates = _read_sample(file), ["utf_8", "utf_16", "utf_32"]
    if not sample and named and b"{a, 1}\n".decode(named, "replace") == "{a, 1}\n":
        return named  # ASCII bytes may be a 7-bit encoding, such as ISO-2022-JP
    if sample.count(0) > len(sample) / 8:
        candidates = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
    elif not named and sample.decode("utf-8", "ignore").isascii():
        candidates.append("cp1252")
    match = charset_normalizer.from_bytes(sample, cp_isolation=candidates).best()
    encoding = codecs.lookup(match.encoding if match else named or "utf-8").name
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _read_sample(file: BinaryIO) -> bytes:
    """Return the first block that is not plain ASCII, ending on a whole character."""
    while (block := file.read(SAMPLE_BYTES)) and block.isascii() and 0 not in block:
        pass
    if 0 not in block:  # add the continuation bytes of a UTF-8 character
        return block + re.split(rb"[^\x80-\xbf]", file.read(3))[0]
    end = len(block) // 4 * 4
    while any(0xD8 <= byte < 0xDC for byte in block[end - 2 : end]):  # half a UTF-16 surrogate pair
        end -= 4
    return block[:end]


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
    return text

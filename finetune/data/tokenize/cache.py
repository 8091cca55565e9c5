"""The token cache: one file a source, mapped into memory.

A file holds the tokens, the table of sequences, a JSON footer, the footer's length and a checksum
of all before it. One that fails the checksum is built again.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from finetune.data.tokenize.encode import SEQUENCES
from finetune.utils.durable import DISK_FULL
from finetune.utils.errors import InputError, RunError
from finetune.utils.files import CACHE_VARIABLE

FORMAT_VERSION = 1
_UINT32 = struct.Struct("<I")


class TokenizedSource(NamedTuple):
    tokens: NDArray[np.int32]  # marked
    sequences: NDArray[np.void]
    metadata: dict[str, Any]


def read_cache(path: Path) -> TokenizedSource | None:
    """None if there is no whole file of this version."""
    try:
        with path.open("rb") as file:
            end = file.seek(-2 * _UINT32.size, os.SEEK_END)
            footer_bytes, expected = struct.unpack("<II", file.read())
            file.seek(0)
            checksum, left = 0, end + _UINT32.size
            while left and (block := file.read(min(left, 2**20))):
                checksum, left = zlib.crc32(block, checksum), left - len(block)
            if checksum != expected:
                return None
            file.seek(end - footer_bytes)
            footer = json.loads(file.read(footer_bytes))
            whole = np.asarray(np.memmap(file, np.uint8, "r"))
    except (OSError, ValueError):
        return None
    if footer["version"] != FORMAT_VERSION:
        return None
    tokens, sequences = np.split(whole[: end - footer_bytes], [footer["token_bytes"]])
    return TokenizedSource(tokens.view(np.int32), sequences.view(SEQUENCES), footer["facts"])


class CacheWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum = file, 0

    def add(self, content: NDArray[Any] | bytes) -> None:
        view = content if isinstance(content, bytes) else content.view(np.uint8).data
        self._checksum = zlib.crc32(view, self._checksum)
        self._file.write(view)

    def finish(self, sequences: NDArray[np.void], metadata: dict[str, Any]) -> None:
        footer = {"version": FORMAT_VERSION, "token_bytes": self._file.tell(), "facts": metadata}
        encoded = json.dumps(footer, default=str).encode()
        self.add(sequences)
        self.add(encoded + _UINT32.pack(len(encoded)))
        self.add(_UINT32.pack(self._checksum))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Of runs that start together, one builds the file and the others wait for it."""
    fix = f"Set {CACHE_VARIABLE} to another folder."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            yield
    except OSError as error:
        error_type = RunError if error.errno in DISK_FULL else InputError
        raise error_type(
            f"{path.parent}: cannot write the token cache: {error.strerror}. {fix}"
        ) from None


@contextmanager
def write_cache(path: Path) -> Iterator[CacheWriter]:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield CacheWriter(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

"""List the files of a folder, glob or zip archive, and open them with decompression."""

import bz2
import glob
import gzip
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import pyarrow as pa

from finetune.utils.errors import InputError, first_line
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
# Keyed by magic bytes, not by suffix, since browsers decompress a download and keep its name.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_IO_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_DOC_FILE = re.compile(r"(readme|licen[cs]e|notice|changelog)(\.(md|txt|rst))?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Archive:
    """A zip archive, compared by identity so that each new listing opens the file again."""

    path: Path


@lru_cache(maxsize=1)
def _open_zip(archive: _Archive) -> zipfile.ZipFile:
    """Open an archive and keep the latest one open, since opening reads its whole index."""
    return zipfile.ZipFile(archive.path)


@dataclass
class File:
    name: str  # for messages; its suffix selects the reader
    path: Path
    size: int  # in bytes
    member: str | None = None  # its name inside the zip archive at `path`
    archive: _Archive | None = None
    _raw: Any = field(default=None, repr=False)

    @property
    def kind(self) -> str:
        return format_suffix(self.name)

    @property
    def position(self) -> int:
        """Return how many of the `size` bytes have been read, for the progress bar."""
        return self._raw.tell() if self._raw else self.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with ExitStack() as stack:
                self._raw = raw = stack.enter_context(self._open_raw())
                head = raw.peek(10)
                openers = [o for magic, o in _DECOMPRESSORS.items() if re.match(magic, head)]
                yield stack.enter_context(openers[0](raw)) if openers else raw
        except _IO_ERRORS as error:
            raise unreadable(self.name, error) from None
        finally:
            self._raw = None

    def _open_raw(self) -> Any:
        if self.archive is None or self.member is None:
            return self.path.open("rb")
        archive = _open_zip(self.archive)
        try:
            return archive.open(self.member)
        except RuntimeError:  # a password, or an unknown compression method
            raise InputError(f"{self.name}: cannot unpack it. Unzip {self.path} first.") from None


def unreadable(name: str, error: Exception) -> InputError:
    if reason := getattr(error, "strerror", None):
        return InputError(f"{name}: cannot read it: {reason}.")
    return InputError(
        f"{name}: damaged, cut short or of another kind ({first_line(error)}). Copy it again."
    )


def format_suffix(name: str) -> str:
    """Return the suffix that tells a file's format: `.jsonl` for `a.JSONL.gz`."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def files_at(path: Path, name: str | None = None) -> list[File]:
    """Return the file at `path`, or its members if it is a zip archive."""
    name = name or str(path)
    try:
        if not name.lower().endswith(".zip"):
            return [File(name, path, path.stat().st_size)]
        archive = _Archive(path)
        sizes = {i.filename: i.file_size for i in _open_zip(archive).infolist() if not i.is_dir()}
    except _IO_ERRORS as error:
        raise unreadable(name, error) from None
    members = [member for member in sorted(sizes) if not re.search(r"(^|/)(\.|__MACOSX/)", member)]
    return [File(f"{name}/{m}", path, sizes[m], m, archive) for m in _without_docs(members, name)]


def find_files(source: Path) -> list[File]:
    """Return the files that a file path, folder or glob names, sorted by name."""
    if source.is_file():
        return files_at(source)
    # The part of the path that exists is escaped, even if it looks like a pattern.
    folder = next(path for path in (source, *source.parents) if path.is_dir())
    rest = "**" if folder == source else source.relative_to(folder)
    pattern = Path(glob.escape(str(folder)), rest)
    # Unlike Path.glob, glob.glob takes absolute patterns and skips hidden files.
    names = sorted(set(glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    names = [name for name in names if not Path(name).is_dir()]
    if source.is_dir():
        names = _without_docs(names, str(source))
    return [file for name in names for file in files_at(Path(name))]


def _without_docs(names: list[str], folder: str) -> list[str]:
    if docs := {name for name in names if _DOC_FILE.match(PurePath(name).name)}:
        log.info("%s: passing over %s", folder, join_names(sorted(docs)))
    return [name for name in names if name not in docs]

"""Find the files behind a path, and open them whatever they are packed in."""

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
from typing import Any, BinaryIO, cast

import pyarrow as pa

from finetune.utils.errors import InputError, first_line
from finetune.utils.text import listing

log = logging.getLogger(__name__)

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
# By a file's first bytes, since browsers unpack a download and keep its name.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.input_stream, compression="lz4"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|changelog)(\.(md|txt|rst))?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _Archive:
    """One listing of a zip archive, which its members share."""

    path: Path


@lru_cache(maxsize=1)
def _opened(archive: _Archive) -> zipfile.ZipFile:
    """Opening reads the whole list of members, so the archive in use stays open."""
    return zipfile.ZipFile(archive.path)


@dataclass
class File:
    name: str  # for messages; its ending says how to read it
    path: Path
    size: int  # in bytes
    member: str | None = None  # of the zip archive at `path`
    archive: _Archive | None = None
    _raw: Any = field(default=None, repr=False)

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def position(self) -> int:
        """How much of `size` has been read."""
        return self._raw.tell() if self._raw else self.size

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with ExitStack() as stack:
                self._raw = raw = stack.enter_context(self._open_raw())
                head = raw.peek(10)
                unpack = next((u for mark, u in _UNPACKERS.items() if re.match(mark, head)), None)
                yield cast(BinaryIO, stack.enter_context(unpack(raw)) if unpack else raw)
        except _DAMAGE as error:
            raise unreadable(self.name, error) from None
        finally:
            self._raw = None

    def _open_raw(self) -> Any:
        if self.archive is None or self.member is None:
            return self.path.open("rb")
        archive = _opened(self.archive)
        try:
            return archive.open(self.member)
        except RuntimeError:  # a password, or an unknown method
            raise InputError(f"{self.name}: cannot unpack it. Unzip {self.path} first.") from None


def unreadable(name: str, error: Exception) -> InputError:
    if reason := getattr(error, "strerror", None):
        return InputError(f"{name}: cannot read it: {reason}.")
    return InputError(
        f"{name}: damaged, cut short or of another kind ({first_line(error)}). Copy it again."
    )


def kind_of(name: str) -> str:
    """The ending that tells a file's format: `.jsonl` for `a.JSONL.gz`."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def file_at(path: Path, name: str | None = None) -> list[File]:
    """The file, or the files in it if it is a zip archive."""
    name = name or str(path)
    try:
        if not name.lower().endswith(".zip"):
            return [File(name, path, path.stat().st_size)]
        archive = _Archive(path)
        sizes = {i.filename: i.file_size for i in _opened(archive).infolist() if not i.is_dir()}
    except _DAMAGE as error:
        raise unreadable(name, error) from None
    shown = [member for member in sorted(sizes) if not re.search(r"(^|/)(\.|__MACOSX/)", member)]
    return [
        File(f"{name}/{m}", path, sizes[m], m, archive) for m in _without_paperwork(shown, name)
    ]


def find_files(source: Path) -> list[File]:
    """The files behind a file, a folder or a glob, in a stable order."""
    if source.is_file():
        return file_at(source)
    # A folder that exists is taken as it is named, even if the name looks like a pattern.
    folder = next(path for path in (source, *source.parents) if path.is_dir())
    pattern = str(
        Path(glob.escape(str(folder)), "**" if folder == source else source.relative_to(folder))
    )
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    names = sorted(set(glob.glob(pattern, recursive=True)))  # noqa: PTH207
    names = [name for name in names if not Path(name).is_dir()]
    if source.is_dir():
        names = _without_paperwork(names, str(source))
    return [file for name in names for file in file_at(Path(name))]


def _without_paperwork(names: list[str], folder: str) -> list[str]:
    passed_over = {name for name in names if _PAPERWORK.match(PurePath(name).name)}
    if passed_over:
        log.info("%s: passing over %s", folder, listing(sorted(passed_over)))
    return [name for name in names if name not in passed_over]

"""Find the data files, and read their records."""

import glob
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from finetune.errors import InputError
from finetune.text import read_lines


class Record(NamedTuple):
    origin: str  # "file.jsonl:12", for error messages
    content: dict[str, Any] | str  # columns, or a whole document


def _read_jsonl(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        origin = f"{path}:{number}"
        try:
            # Numbers keep their spelling: an answer of 1.50 trains "1.50".
            content = json.loads(line, parse_int=str, parse_float=str, object_pairs_hook=_columns)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{origin}: not valid JSON ({reason}). Each line must be one whole JSON object."
            ) from None
        if not isinstance(content, dict):
            raise InputError(f'{origin}: each line must be one object, like {{"text": "..."}}.')
        yield Record(origin, content)


def _columns(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, value in pairs:
        if name in columns:
            raise ValueError(f"the key {name!r} occurs twice")
        columns[name] = value
    return columns


def _read_document(path: Path) -> Iterator[Record]:
    yield Record(str(path), "".join(read_lines(path)))


READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".txt": _read_document,
    ".md": _read_document,
}


def find_files(sources: Sequence[str], key: str) -> list[Path]:
    """The files behind files, folders and globs, in a stable order. `key` names them in errors."""
    files = [path for source in sources for path in _expand(Path(source).expanduser(), key)]
    for path in files:
        if path.suffix.lower() not in READERS:
            raise InputError(
                f"{key}: cannot read {path}. Give files that end in {', '.join(READERS)}; "
                "a glob such as 'folder/*.jsonl' leaves the others out."
            )
    return files


def _expand(source: Path, key: str) -> list[Path]:
    if source.is_file():
        return [source]
    pattern = f"{glob.escape(str(source))}/**" if source.is_dir() else str(source)
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    found = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    if files := sorted(path for path in found if path.is_file()):
        return files
    raise InputError(f"{key}: no file at {source.absolute()}. Give a file, a folder or a glob.")


def read_records(path: Path) -> Iterator[Record]:
    return READERS[path.suffix.lower()](path)

"""Find the files of a Hub dataset, or of a folder that `save_to_disk` wrote.

`datasets` locates and downloads the files. It is imported only when needed, as that takes seconds.
"""

import hashlib
import json
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from finetune.data.io.files import File, files_at
from finetune.data.pins import Pins
from finetune.utils.durable import replace_text
from finetune.utils.errors import InputError, RunError, first_line
from finetune.utils.files import cache_folder
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

_DEFAULT_SPLITS = {
    "data.train": ("train",),
    "data.eval": ("validation", "valid", "val", "dev", "eval", "test"),
}
Paths = list[tuple[str, str]]  # each file's name for messages, and its path
SPLIT_KEYS = {"data.train": "data.split", "data.eval": "data.eval_split"}


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def saved_files(path: Path, split: str | None, key: str) -> list[File]:
    import datasets

    try:
        saved = datasets.load_from_disk(path, keep_in_memory=False)
    except Exception as error:  # JSON, Arrow and the file system share no base class
        raise InputError(
            f"{key}: cannot open {path} ({first_line(error)}). Write it again with save_to_disk."
        ) from None
    if isinstance(saved, datasets.DatasetDict):
        saved = saved[_choose_split(list(saved), split, str(path), key)]
    elif split:
        raise InputError(f"{key}: {path} has no splits. Unset {SPLIT_KEYS[key]}.")
    return [file for part in saved.cache_files for file in files_at(Path(part["filename"]))]


class HubSource(NamedTuple):
    name: str
    subset: str | None
    split: str | None
    key: str  # data.train or data.eval, which decides the default split


def hub_files(source: HubSource, revision: str | None, pins: Pins) -> list[File]:
    """Return the files at the pinned commit, or else at `revision`, whose commit is then pinned.

    The paths of a downloaded commit are cached, so a later run finds them offline.
    """
    pin = f"{source.name}@{revision or 'main'}"
    commit = pins.revisions.get(pin, revision)
    if not (commit and (paths := _cached_paths(source, commit))):
        paths, commit = _download(source, commit)
        if commit:
            with suppress(OSError, RunError):  # the token cache reports an unwritable cache folder
                (index := _index_path(source, commit)).parent.mkdir(parents=True, exist_ok=True)
                replace_text(index, json.dumps(paths))
    if commit:
        pins.revisions[pin] = commit
        log.info("%s: %s at commit %s", source.key, source.name, commit)
    return [file for name, path in paths for file in files_at(Path(path), name)]


def _index_path(source: HubSource, commit: str) -> Path:
    digest = hashlib.sha256(json.dumps([source, commit]).encode()).hexdigest()
    return cache_folder() / "hub" / f"{digest[:40]}.json"


def _cached_paths(source: HubSource, commit: str) -> Paths | None:
    try:
        paths = [(n, p) for n, p in json.loads(_index_path(source, commit).read_bytes())]
    except (OSError, ValueError, TypeError):
        return None
    return paths if all(Path(path).is_file() for _, path in paths) else None


def _download(source: HubSource, revision: str | None) -> tuple[Paths, str | None]:
    """Return the files and their commit, which is None if `datasets` works offline."""
    import datasets

    name, subset, split, key = source
    try:
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        data_files = builder.config.data_files
        split = _choose_split(list(map(str, data_files or builder.info.splits)), split, name, key)
        urls = list(data_files[split]) if data_files else []
        commit = match[1] if urls and (match := re.search(r"@([0-9a-f]{40})/", urls[0])) else None
        if urls and builder.name in ("csv", "json"):
            # Take the raw files: datasets would retype cells such as 007, NA and 2024-01-01.
            paths = datasets.DownloadManager().download(urls)
            names = [f"{name}/{url.rpartition('@')[2].partition('/')[2]}" for url in urls]
        else:
            loaded = datasets.load_dataset(name, subset, split=split, revision=commit or revision)
            paths = [part["filename"] for part in loaded.cache_files]
            names = [f"{name}/{Path(path).name}" for path in paths]
    except InputError:
        raise
    except Exception as error:  # the Hub, its HTTP client and datasets share no base class
        if isinstance(error, ValueError) and "config" in str(error).lower():
            reason = " ".join(str(error).partition("Example of usage")[0].split())[:500]
            raise InputError(f"{key}: {name}: {reason} Set data.subset.") from None
        raise InputError(
            f"{key}: {name} is no file or folder here, and cannot be loaded from the Hub "
            f"({first_line(error)})\nCheck the name. A private data set needs HF_TOKEN."
        ) from None
    return list(zip(names, map(str, paths), strict=True)), commit


def _choose_split(splits: Collection[str], wanted: str | None, name: str, key: str) -> str:
    for split in (wanted,) if wanted else _DEFAULT_SPLITS[key]:
        if split in splits:
            return split
    raise InputError(
        f"{key}: {name} has no split {wanted or _DEFAULT_SPLITS[key][0]!r}. "
        f"Set {SPLIT_KEYS[key]} to one of: {join_names(splits)}."
    )

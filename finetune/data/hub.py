"""The files of a Hub data set, or of a folder that `save_to_disk` wrote.

`datasets` finds and fetches them, and our readers read them. It is imported only when needed, as
that takes seconds.
"""

from collections.abc import Collection
from pathlib import Path

from finetune.data.files import File, file_at
from finetune.errors import InputError, first_line
from finetune.text import listing

_USUAL_SPLITS = {
    "data.train": ("train",),
    "data.eval": ("validation", "valid", "val", "dev", "eval", "test"),
}
SPLIT_KEYS = {"data.train": "data.split", "data.eval": "data.eval_split"}


def is_saved_data_set(path: Path) -> bool:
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
    return [file for part in saved.cache_files for file in file_at(Path(part["filename"]))]


def hub_files(name: str, subset: str | None, split: str | None, key: str) -> list[File]:
    try:
        return _fetch(name, subset, split, key)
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


def _fetch(name: str, subset: str | None, split: str | None, key: str) -> list[File]:
    import datasets

    builder = datasets.load_dataset_builder(name, subset)
    sources = builder.config.data_files
    split = _choose_split(list(map(str, sources or builder.info.splits)), split, name, key)
    if sources and builder.name in ("csv", "json"):
        # As they were uploaded: datasets would retype cells such as 007, NA and 2024-01-01.
        urls = list(sources[split])
        paths = datasets.DownloadManager().download(urls)
        names = [f"{name}/{url.rpartition('@')[2].partition('/')[2]}" for url in urls]
    else:
        paths = [
            p["filename"] for p in datasets.load_dataset(name, subset, split=split).cache_files
        ]
        names = [f"{name}/{Path(path).name}" for path in paths]
    return [f for path, shown in zip(paths, names, strict=True) for f in file_at(Path(path), shown)]


def _choose_split(splits: Collection[str], wanted: str | None, name: str, key: str) -> str:
    for split in (wanted,) if wanted else _USUAL_SPLITS[key]:
        if split in splits:
            return split
    raise InputError(
        f"{key}: {name} has no split {wanted or _USUAL_SPLITS[key][0]!r}. "
        f"Set {SPLIT_KEYS[key]} to one of: {listing(splits)}."
    )

"""Translate data sets: where they are, which part of each is used, and what is held out."""

import glob
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat

from finetune.config.foreign.ledger import Block, Translation

_SLICED_SPLIT = re.compile(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|te?xt|md|zip)(\.\w+)?$", re.I)
# The words by which `datasets.load_dataset` assigns a folder's files to splits.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NEEDS_SIZE = "it depends on the number of records, for which the data must be read"

Key = tuple[Block, str]  # a key of the other trainer's file


@dataclass
class Dataset:
    """A source, with the settings that the other trainer has for it."""

    path: str
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    format: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    bounds: tuple[str | None, str | None] = (None, None)  # of a slice, as in train[10%:500]
    sliced_by: list[Key] = field(default_factory=list)
    limit: int | None = None  # the most records that are taken from that slice
    limited_by: list[Key] = field(default_factory=list)

    @property
    def is_chat(self) -> bool:
        return self.format in ("chat", "alpaca")

    def used(self, size: int) -> int:
        """Return how many of the split's `size` records the other trainer takes."""
        start, stop = (
            None if not b else round(float(b[:-1]) * size / 100) if "%" in b else int(b)
            for b in self.bounds
        )
        return len(range(size)[start:stop][: self.limit])

    @property
    def most(self) -> int | None:
        """The number of records taken from a split that is large enough, if that has a limit."""
        counts = {self.used(10**12), self.used(10**13)}
        return counts.pop() if len(counts) == 1 else None


def locate(entry: Block, path: str, key: str, split: Key, default_split: str) -> list[Dataset]:
    """Return the sources that `datasets.load_dataset` would read for a path and a split.

    `key` is data.train or data.eval. `entry` may have `data_files`, and the caller accounts for
    the path. The result is empty for a held-out split that a local path does not have.
    """
    block, name = split
    text = block.get(name, str, default_split)
    matches = [_SLICED_SPLIT.fullmatch(part.strip()) for part in text.split("+")]
    if not all(matches):
        block.fail(name, "Expected: a split such as train, train[:10%] or train+validation.")
    if name in block:
        block.feeds(name, [key])
    found = []
    for match in filter(None, matches):
        dataset = Dataset(path, split=match[1], bounds=(match[2], match[3]))
        dataset.sliced_by = [split] if any(dataset.bounds) else []
        found += _files_of(entry, dataset, key)
    return found


def _files_of(entry: Block, dataset: Dataset, key: str) -> list[Dataset]:
    path, split = nearby(entry.translation, dataset.path), dataset.split or "train"
    names = entry.get("data_files", str | list[str] | dict[str, str | list[str]])
    if isinstance(names, dict):
        names = names.get(split)
    if names and is_on_hub(path):
        entry.drop("data_files", "a Hub data set is read by split; download these files instead")
    elif names:
        entry.feeds("data_files", [key])
        paths = [names] if isinstance(names, str) else names
        paths = [nearby(entry.translation, name, path) for name in paths]
        return [replace(dataset, path=name, split=None) for name in paths]
    if is_on_hub(path) or os.path.isfile(Path(path, "dataset_dict.json")):  # noqa: PTH113
        return [replace(dataset, path=path)]
    files = _files_by_split(path)
    if any(files.values()):
        whole = [] if key == "data.eval" else [path]
        return [replace(dataset, path=name, split=None) for name in files.get(split) or whole]
    return [replace(dataset, path=path, split=None)]


def _files_by_split(folder: str) -> dict[str, list[str]]:
    if not os.path.isdir(folder):  # noqa: PTH112  (False for an impossible path)
        return {}
    names = sorted(filter(_DATA_FILE.search, glob.glob("**", root_dir=folder, recursive=True)))  # noqa: PTH207
    return {
        split: [
            str(Path(folder, n)) for n in names if re.search(f"(?<![a-z])({words})(?![a-z])", n)
        ]
        for split, words in _SPLIT_WORDS.items()
    }


def has_splits(path: str) -> bool:
    is_saved = os.path.isfile(Path(path, "dataset_dict.json"))  # noqa: PTH113
    return is_on_hub(path) or is_saved or any(_files_by_split(path).values())


def is_on_hub(path: str) -> bool:
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path))
        and not _DATA_FILE.search(path)
        and not os.path.lexists(path.partition("/")[0])
    )


def nearby(translation: Translation, path: str, *folders: str) -> str:
    """Return where a relative path exists: here, in one of `folders`, or beside the config."""
    if "\0" in path:  # `glob` would raise. Loading the data reports it.
        return path
    for folder in ("", *folders, str(translation.path.parent)):
        candidate = os.path.join(folder, path)  # noqa: PTH118  (Path would rewrite the user's ./)
        if os.path.lexists(candidate) or next(glob.iglob(candidate), None):  # noqa: PTH207
            return candidate
    return path


def on_hub(entry: Block, datasets: list[Dataset], key: str, **names: str) -> None:
    """Carry over a Hub data set's `subset` and `revision`, given the keys that hold them."""
    for attribute, name in names.items():
        value = entry.get(name, str)
        for dataset in datasets:
            if value and is_on_hub(dataset.path):
                setattr(dataset, attribute, value)
                entry.feeds(name, [key])
        entry.ignore(name, "the data is not on the Hub")


def write(
    file: Block, train: list[Dataset], held_out: list[Dataset], share: Key, default: float = 0
) -> None:
    """Set `data.train` and what is held out. `share` is the key that splits held-out data off."""
    translation = file.translation
    replaced = "data.train" in translation.user
    if not train and not replaced:
        return
    # A slice of the training split cannot be a source, as it would then be trained on as well.
    places = [(dataset.path, dataset.subset, dataset.split) for dataset in train]
    carved = [d for d in held_out if (d.path, d.subset, d.split) in places and any(d.bounds)]
    held_out = [dataset for dataset in held_out if dataset not in carved]
    if translation.is_overridden("data.eval"):
        held_out, carved = [], []
    _write_datasets(translation, train, held_out)
    for block, name in (
        key for dataset in held_out for key in dataset.sliced_by + dataset.limited_by
    ):
        block.drop(name, "all of the held-out data is evaluated", changes_result=False)

    sizes = translation.facts.records
    if replaced:  # A slice belongs to the data that it was written for, but a limit to the run.
        unsliced = replace(train[0], bounds=(None, None), sliced_by=[]) if train else Dataset("")
        train, carved = [unsliced] * len(sizes or [0]), []
    held = _hold_out(share, default, bool(held_out or carved), sum(sizes or ()))
    for dataset in carved:
        size = sizes[places.index((dataset.path, dataset.subset, dataset.split))] if sizes else None
        _hold_out_slice(dataset, size, sum(sizes or ()))
    _sample(translation, train, held)


def _write_datasets(
    translation: Translation, train: list[Dataset], held_out: list[Dataset]
) -> None:
    """Write the sources. A layout that they share goes to `data`, where it can be overridden."""
    layouts = [(dataset.format, dataset.columns) for dataset in train + held_out]
    is_shared = all(layout == layouts[0] for layout in layouts)
    # The command line's data is taken to be laid out as the data that it replaces, if that agrees.
    is_replaced = "data.train" in translation.user
    agrees = all(layout == layouts[0] for layout in layouts[: len(train)])
    if train and (is_shared or (is_replaced and agrees)):
        _write_layout(translation, train[0])
    elif train and is_replaced:
        translation.notes.append("The layout of the command line's data is found from its columns.")
    for key, datasets in (("data.train", train), ("data.eval", held_out)):
        if datasets:
            _write_sources(translation, key, datasets, with_layout=not is_shared)


def _write_layout(translation: Translation, dataset: Dataset) -> None:
    present = translation.facts.columns
    named = [n for c in dataset.columns.values() for n in ([c] if isinstance(c, str) else c)]
    if "data.train" in translation.user and present and not set(named) <= set(present):
        dataset = replace(dataset, format="chat" if dataset.is_chat else None, columns={})
        reason = "the command line's data has other columns"
        translation.notes.append(f"As {reason}, its layout is found from those.")
        translation.entries[:] = [
            entry._replace(status="overridden", to=[], reason=reason)
            if entry.to and all(key.startswith("data.columns.") for key in entry.to)
            else entry
            for entry in translation.entries
        ]
    comment = f"as {translation.trainer} reads the data"
    if dataset.format:
        translation.put("data.format", dataset.format, comment)
    for name, column in dataset.columns.items():
        translation.put(f"data.columns.{name}", column, comment)


def _write_sources(
    translation: Translation, key: str, datasets: list[Dataset], with_layout: bool
) -> None:
    sources = []
    split_key = "data.split" if key == "data.train" else "data.eval_split"
    for dataset in datasets:
        source: dict[str, Any] = {"path": dataset.path}
        if "data.subset" not in translation.user:
            source["subset"] = dataset.subset
        if split_key not in translation.user:
            source["split"] = dataset.split
        source["revision"] = dataset.revision
        if with_layout:
            source |= {"format": dataset.format or "auto", "columns": dataset.columns}
        sources.append({name: value for name, value in source.items() if value})
    translation.put(key, sources, "`finetune data` shows which of its tokens are trained")


def _hold_out(share: Key, default: float, has_source: bool, records: int) -> float:
    """Carry over how much is held out, and return that: a share below 1, or else a number."""
    block, name = share
    translation = block.translation
    size = block.get(name, NonNegativeFloat, default)
    if has_source or translation["data.eval"]:
        block.ignore(name, "the held-out data is a data set of its own")
        return 0
    if size < 1 or "data.eval_fraction" in translation.user:
        block.carry(name, {"data.eval_fraction": size if size < 1 else 0})
        return float(translation["data.eval_fraction"])
    if records:
        block.carry(name, {"data.eval_fraction": _share(size, records)}, f"of {records:,} records")
    else:
        block.drop(name, f"{_NEEDS_SIZE}; 5% are held out", changes_result=False)
    return float(size)


def _hold_out_slice(dataset: Dataset, size: int | None, total: int) -> None:
    block, name = dataset.sliced_by[0]
    if size or any("%" in (bound or "") for bound in dataset.bounds):
        fraction = _share(dataset.used(size or 10**6), total or 10**6)
        block.carry(name, {"data.eval_fraction": fraction}, "a seeded sample of the slice's size")
    else:
        block.drop(name, f"{_NEEDS_SIZE}; 5% are held out", changes_result=False)


def _share(count: float, total: int) -> float:
    return float(f"{count / total:.6g}")


def _sample(translation: Translation, train: list[Dataset], held_out: float) -> None:
    """Turn slices and limits into `data.max_examples`, which samples all sources together.

    The other trainer splits off `held_out`, a share or a number, from what it has sampled.
    """
    sizes = translation.facts.records or ()
    counts = [d.used(size) for d, size in zip(train, sizes, strict=False)]
    counts_or_most: list[int | None] = [*counts] or [dataset.most for dataset in train]
    shares = [count / max(size, 1) for count, size in zip(counts, sizes, strict=True)]
    for block, name in dict.fromkeys(key for d in train for key in d.sliced_by + d.limited_by):
        if "data.max_examples" in translation.user:
            block.overridden(name, "data.max_examples")
        elif sizes and sum(counts) == sum(sizes):
            block.ignore(name, "the data has no more records than this")
        elif None in counts_or_most:
            block.drop(name, f"{_NEEDS_SIZE}; all are trained on, unless data.max_examples is set")
        else:
            total = sum(filter(None, counts_or_most))
            examples = max(total - round(held_out * total if held_out < 1 else held_out), 1)
            block.carry(
                name, {"data.max_examples": examples}, "a seeded sample, not the first ones"
            )
            if len(train) > 1 and (not shares or max(shares) > 1.05 * min(shares)):
                block.drop(
                    name,
                    f"data.max_examples samples {examples:,} from all sources together, so each "
                    "has a share that follows its size",
                )

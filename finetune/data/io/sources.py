"""Resolve the entries of `data.train` or `data.eval` to files."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from finetune.config.schema import DataConfig, Source
from finetune.data.io import hub
from finetune.data.io.files import File, find_files, format_suffix
from finetune.data.io.readers import READERS
from finetune.data.pins import Pins
from finetune.utils.errors import InputError, first_line
from finetune.utils.text import join_names

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|eval|dev|val|valid|validation)(?![a-z])")


def is_hub_name(path: str) -> bool:
    """Return True for OWNER/NAME, unless it looks like a mistyped local path."""
    return (
        bool(_HUB_NAME.fullmatch(path))
        and format_suffix(path) not in (*READERS, ".zip")
        and not os.path.lexists(path.partition("/")[0])
    )


def locate(sources: Sequence[Source], config: DataConfig, key: str, pins: Pins) -> list[list[File]]:
    """Return the files of each source of `key` (data.train or data.eval), pinning Hub commits."""
    split = config.split if key == "data.train" else config.eval_split
    if config.subset and not any(is_hub_name(s.path) for s in config.train + (config.eval or [])):
        raise InputError("data.subset: no source is a Hub data set. Unset it.")
    try:
        if split and not any(map(_has_splits, sources)):
            raise InputError(
                f"{hub.SPLIT_KEYS[key]}: {key} names no Hub data set or save_to_disk folder. "
                "Name one, or unset it."
            )
        return [_check_kinds(_files(s, config.subset, split, key, pins), key) for s in sources]
    except (OSError, RuntimeError, ValueError) as error:  # too long a name, ~nobody, a NUL
        raise InputError(f"{key}: cannot use that path ({first_line(error)}).") from None


def _has_splits(source: Source) -> bool:
    return is_hub_name(source.path) or hub.is_saved_dataset(Path(source.path).expanduser())


def _files(
    source: Source, subset: str | None, split: str | None, key: str, pins: Pins
) -> list[File]:
    if is_hub_name(source.path):
        dataset = hub.HubSource(source.path, source.subset or subset, source.split or split, key)
        return hub.hub_files(dataset, source.revision, pins)
    path = Path(source.path).expanduser()
    if source.subset or source.revision:
        field = "subset" if source.subset else "revision"
        raise InputError(f"{key}: {path} is no Hub data set, so it has no {field}. Remove that.")
    if hub.is_saved_dataset(path):
        return hub.saved_files(path, source.split or split, key)
    if source.split:
        raise InputError(f"{key}: {path} has no splits. Name the split's files instead.")
    if not (files := find_files(path)):
        raise InputError(
            f"{key}: no file at {path.absolute()}. Give a file, a folder, a glob, or a Hub data "
            "set as OWNER/NAME."
        )
    if key == "data.train":
        _warn_of_held_out_files(files)
    return files


def _warn_of_held_out_files(files: list[File]) -> None:
    prefix = len(os.path.commonpath([file.name for file in files]))
    names = [file.name[prefix:].lower() for file in files]
    suspects = [f.name for f, name in zip(files, names, strict=True) if _HELD_OUT_NAME.search(name)]
    if suspects and any("train" in name for name in names):
        log.warning(
            "data.train takes in %s. If that is held-out data, name the training files with a glob",
            join_names(suspects, 3),
        )


def _check_kinds(files: list[File], key: str) -> list[File]:
    for file in files:
        if file.kind not in READERS:
            is_sheet = file.kind in (".xlsx", ".xls", ".ods")
            fix = "Save it as CSV" if is_sheet else f"Give files that end in {', '.join(READERS)}"
            raise InputError(
                f"{key}: cannot read {file.name}. {fix}; a glob such as 'folder/*.jsonl' leaves "
                "the others out."
            )
    return files

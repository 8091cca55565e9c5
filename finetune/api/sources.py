"""Find the data in memory among a call's sources, and save it where the command can read it."""

import filecmp
import glob
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from finetune.api.arguments import paths_to_text
from finetune.api.records import is_instance, is_table, write_records
from finetune.config.schema import Source
from finetune.utils import durable
from finetune.utils.errors import InputError
from finetune.utils.text import join_names, quote_short

SOURCE_KEYS = ("data.train", "data.eval")
FOLDER = "records"  # in a run's folder
DIGEST_CHARACTERS = 12
MAX_TEXTS_TRIED = 20


class InMemory(NamedTuple):
    key: str  # such as `data.train`
    place: int  # among the sources of that key
    name: str  # for messages, such as `data.train` or `data.train[1]`
    data: Any

    def file_name(self, digest: str = "0" * DIGEST_CHARACTERS) -> str:
        return f"{self.key.rpartition('.')[2]}-{digest[:DIGEST_CHARACTERS]}.jsonl"


Saved = list[tuple[InMemory, Path]]


def separate_all(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], list[InMemory]]:
    """Return the overrides as a config takes them, and the data in memory that they held."""
    values, in_memory = {}, []
    for key, value in overrides.items():
        values[key], found = (
            separate(value, key) if key in SOURCE_KEYS else (paths_to_text(value), [])
        )
        in_memory += found
    return values, in_memory


def separate(value: Any, key: str) -> tuple[Any, list[InMemory]]:
    """Return the sources with a placeholder path for each that is in memory, and those sources.

    A list holds sources if its first item is one, and records otherwise. Anything that is neither
    is left for the config's validation to refuse.
    """
    is_many = isinstance(value, list | tuple) and not _holds_records(value)
    if is_many:
        _refuse_texts(value, key)
    sources, found = [], []
    for place, source in enumerate(value if is_many else [value]):
        name = f"{key}[{place}]" if is_many else key
        _refuse_other_containers(source, name)
        fields = source if isinstance(source, Mapping) else {"path": source}
        if is_table(data := fields.get("path")) or _holds_records(data):
            found.append(InMemory(key, place, name, data))
            path = found[-1].file_name()
        else:
            _refuse_other_containers(data, name)
            path = paths_to_text(data)
        sources.append(path if fields is not source else dict(source) | {"path": path})
    return sources if is_many else sources[0], found


def _holds_records(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    if isinstance(first := value[0], Mapping):
        return not first.keys() <= Source.model_fields.keys()
    return not (isinstance(first, str | os.PathLike | Source) or is_table(first))


def _refuse_texts(sources: Sequence[Any], key: str) -> None:
    """Refuse a list of strings that are texts to train on, rather than paths."""
    for text in sources[:MAX_TEXTS_TRIED]:
        is_prose = isinstance(text, str) and len(text.split()) > 1 and os.sep not in text
        if is_prose and not os.path.lexists(text) and not glob.glob(text):  # noqa: PTH207
            raise InputError(
                f"{key}: a list of strings names files, and there is no {quote_short(text)}. To "
                "train on texts, give [{'text': text} for text in texts]."
            )


def _refuse_other_containers(value: Any, name: str) -> None:
    kind = type(value).__name__
    if any(is_instance(value, "datasets", each) for each in ("DatasetDict", "IterableDatasetDict")):
        fix = f"Give one split, as in data[{quote_short(str(next(iter(value), 'train')))}]."
    elif is_instance(value, "datasets", "IterableDataset"):
        fix = "It may have no end, so give list(data), or list(data.take(N))."
    elif isinstance(value, Iterator):
        fix = "A resume could not read it again, so give list(data)."
    elif isinstance(value, Mapping) and not _is_source(value):
        kind = f"dict with the keys {join_names(map(str, value), 5)}"
        fix = "For columns give pandas.DataFrame(data), and for one record [data]."
    elif hasattr(value, "shape") and not is_table(value):
        kind = f"{type(value).__module__.partition('.')[0]}.{kind}"
        fix = "Give a list of dicts, a datasets.Dataset or a pandas DataFrame."
    else:
        return
    raise InputError(f"{name} cannot be {'an' if kind[0] in 'AEIOUaeiou' else 'a'} {kind}. {fix}")


def _is_source(mapping: Mapping[Any, Any]) -> bool:
    path = mapping.get("path")
    has_path = isinstance(path, str | os.PathLike) or is_table(path)
    return has_path or mapping.keys() <= Source.model_fields.keys()


def with_files(values: Mapping[str, Any], files: Saved) -> dict[str, Any]:
    """Return a copy of `values` in which the saved files replace their placeholder paths."""
    values = dict(values)
    for source, file in files:
        if source.key in values:
            is_many = isinstance(given := values[source.key], list)
            listed = list(given) if is_many else [given]
            old = listed[source.place]
            listed[source.place] = old | {"path": str(file)} if isinstance(old, dict) else str(file)
            values[source.key] = listed if is_many else listed[0]
    return values


@contextmanager
def saved_in(output: Path, sources: Sequence[InMemory]) -> Iterator[Saved]:
    """Save each source under `output`, and yield the files for the body to start a command.

    A file is named by its content, so new data never replaces a run's own. Afterwards a new file
    stays only if the run in `output` names it, so a call that is refused leaves nothing behind.
    """
    folder = output / FOLDER
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    added: list[Path] = []
    try:
        yield [(source, _save(source, folder, added)) for source in sources]
    finally:
        for path in added:
            with suppress(OSError):
                if not _is_named_by_run(path, output):
                    path.unlink()
        for path in new_folders if sources else ():
            with suppress(OSError):
                path.rmdir()


def _save(source: InMemory, folder: Path, added: list[Path]) -> Path:
    """Return the file of these records, and append it to `added` if it is new."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"output: cannot make {folder} ({error.strerror}). Choose another output."
        ) from None
    draft = durable.partial_path(folder / secrets.token_hex(8))
    with durable.writing(folder):
        try:
            with draft.open("xb") as file:
                path = folder / source.file_name(write_records(source.data, source.name, file))
            if not os.path.lexists(path):
                added.append(path)
                durable.sync(draft)
                durable.sync(draft.replace(path).parent)
            elif not filecmp.cmp(draft, path, shallow=False):
                raise InputError(f"output: {path} was changed after it was saved. Move it away.")
        finally:
            draft.unlink(missing_ok=True)
    return path


def _is_named_by_run(file: Path, output: Path) -> bool:
    record = output / "run.json"
    return record.is_file() and file.name.encode() in record.read_bytes()

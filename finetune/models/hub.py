"""Find a model's files at one revision of the Hub, downloading those that are not cached."""

from functools import partial
from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files


def current_commit(source: str, revision: str | None) -> str | None:
    """Return the commit that `revision` names, or offline the one that it named when last seen.

    Return None for a local folder, and for a repository without a config.json.
    """
    if Path(source).is_dir():
        return None
    path = cached_file(source, CONFIG_NAME, revision=revision)
    return Path(path).parent.name if path else None  # The cache has a folder for each commit.


def record_commit(model: PreTrainedModel, commit: str | None) -> None:
    """Have `hf_compat.hub_commit` return `commit`, which transformers 5.27 no longer records."""
    model.config._commit_hash = commit


def safetensors_files(source: str, revision: str | None) -> list[str]:
    """Return the paths of a model's safetensors files, downloading them. It may have none."""
    find = partial(
        cached_file, source, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    if path := find(SAFE_WEIGHTS_NAME):
        return [path]
    index = find(SAFE_WEIGHTS_INDEX_NAME)
    return get_checkpoint_shard_files(source, index, revision=revision)[0] if index else []

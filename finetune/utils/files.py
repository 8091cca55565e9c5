"""Paths that a user typed."""

import os
from pathlib import Path

from finetune.utils.errors import InputError


def expand_path(path: str | os.PathLike[str], name: str) -> Path:
    """Expand a leading `~`. `name` is the option or argument that gave the path.

    A file whose own name starts with a tilde is taken as it is named, and made absolute.
    """
    given = Path(path)
    if "\0" in str(given):
        raise InputError(f"{name}: a path cannot hold a NUL character. Remove it.")
    try:
        return given.expanduser()
    except RuntimeError:
        if os.path.lexists(given.parts[0]):
            return given.absolute()
        raise InputError(
            f"{name}: {given} starts with {given.parts[0]}, and there is no such user. Write ~/ "
            "for your home folder, or give the whole path."
        ) from None


def expand_model_name(name: str, option: str) -> str:
    """Return a local model's absolute path, and a Hub name unchanged."""
    path = expand_path(name, option)
    return str(path.absolute()) if name.startswith("~") or os.path.isdir(path) else name  # noqa: PTH112

"""Check the types of the Python API's arguments, and turn them into a command's."""

import json
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.config.document import from_python
from finetune.utils.errors import InputError
from finetune.utils.files import expand_path

StrPath = str | os.PathLike[str]

_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxlevel = 2


def require(value: Any, kind: Any, name: str, expected: str) -> Any:
    """Return `value` if it is a `kind`. True and False do not count as numbers."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise InputError(f"{name} cannot be {_SHORT_REPR.repr(value)}. Give {expected}.")
    return value


def as_path(value: Any, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return expand_path(require(text, str, name, "a string or a Path"), name)


def as_settings(overrides: Any) -> dict[str, Any]:
    """Return a copy of `overrides`, which maps dotted config keys to values."""
    require(overrides, Mapping | None, "overrides", "a dict such as {'train.lr': 2e-5}")
    items = (overrides or {}).items()
    return {require(key, str, "a key of overrides", "a string"): value for key, value in items}


def paths_to_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [paths_to_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Spell each option as a flag. One that is None or False is left out."""
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options.items()
        if value is not None and value is not False
    ]


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_as_text(value, key)}" for key, value in settings.items()]


def _as_text(value: Any, name: str) -> str:
    """Spell a config value as the command line does. JSON is YAML too."""
    value = from_python(value, name, "overrides")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

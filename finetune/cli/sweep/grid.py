"""Turn the `--grid` options into a validated config for each combination."""

import math
import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config import Config, load_config
from finetune.config.document import mapping_of
from finetune.config.schema import dotted_keys, dotted_values, split_user_metric
from finetune.data.io.files import find_files
from finetune.data.io.sources import is_hub_name
from finetune.utils.errors import InputError
from finetune.utils.text import quote_short, to_json

MAX_RUNS = 1000
DEFAULT_OUTPUT = "runs/{}-sweep"
_SHARED_KEYS = ("output", "wandb.group", "wandb.project")
# A quote opens a string only where a value starts, so that an apostrophe stays a character.
_TOKEN = re.compile(r"""(?:^|(?<=[\[{,:]))\s*(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


class Combination(NamedTuple):
    settings: dict[str, Any]  # the grid's keys, with their values as the config has them
    config: Config  # whose `output` is still the sweep's folder


def expand_grid(config: str, options: Sequence[str], overrides: Sequence[str]) -> list[Combination]:
    """Return the combinations, in which the last option's values change fastest."""
    grid = _parse(options, {override.partition("=")[0] for override in overrides})
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"--grid: {count:,} combinations pass the limit of {MAX_RUNS:,}.")
    combinations: dict[str, Combination] = {}
    for values in product(*grid.values()):
        chosen = [f"{key}={value}" for key, value in zip(grid, values, strict=True)]
        try:
            loaded = load_config(config, [*overrides, *chosen], DEFAULT_OUTPUT)
            _require_runnable(loaded)
        except InputError as error:
            label = quote_short(" ".join(chosen), 200)
            raise InputError(
                f"{error}\nThat is in the run with {label}. None was started."
            ) from None
        settings = {key: _value_of(loaded, key) for key in grid}
        if (identity := to_json(settings)) in combinations:
            raise InputError(f"--grid: {' '.join(chosen)} comes twice. Remove the repeated value.")
        combinations[identity] = Combination(settings, loaded)
    return list(combinations.values())


def _parse(options: Sequence[str], overridden: set[str]) -> dict[str, list[str]]:
    grid = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not equals:
            raise InputError(
                f"--grid {quote_short(option)}: write KEY=A,B, as in train.lr=1e-5,1e-4."
            )
        if key in grid:
            raise InputError(f"--grid: {key} is given twice. List its values in one: {key}=A,B.")
        if key in overridden:
            raise InputError(f"--grid: {key} is also set as {key}=VALUE. Keep one.")
        if key in _SHARED_KEYS:
            raise InputError(f"--grid: all runs of a sweep share {key}. Pass it as {key}=VALUE.")
        if inner := next((name for name in dotted_keys() if name.startswith(f"{key}.")), None):
            raise InputError(f"--grid: {key} is a section. Name a key in it, such as {inner}.")
        grid[key] = split_values(key, text)
    return grid


def split_values(key: str, text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if depth:
        raise InputError(f"--grid: the brackets of {key} do not match. Write {key}=[A,B],[C].")
    if not all(values := [value.strip() for value in values]):
        raise InputError(
            f"--grid: {key} has an empty value. Write {key}=A,B without spaces, and null for none."
        )
    if mapping_of(key):  # The config's loader reads these values' quotes itself.
        return values
    return [re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", value) for value in values]


def _value_of(config: Config, key: str) -> Any:
    section = mapping_of(key) or key
    value = dotted_values(config)[section]
    for name in key.removeprefix(section).split(".")[1:]:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _require_runnable(config: Config) -> None:
    """Refuse what can be seen to fail without loading a model."""
    if not (config.data.eval or config.data.eval_fraction):
        raise InputError(
            "a sweep needs held-out data to name the best run. Set data.eval or data.eval_fraction."
        )
    for key, sources in (("data.train", config.data.train), ("data.eval", config.data.eval or [])):
        for source in sources:
            path = Path(source.path).expanduser()
            if not (is_hub_name(source.path) or os.path.exists(path) or _matches_files(path)):  # noqa: PTH110
                raise InputError(f"{key}: no file at {path.absolute()}. Mend the path.")
    if (file := metric_file(config)) and not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"eval.metric: no file at {os.path.abspath(file)}. Mend the path.")  # noqa: PTH100


def _matches_files(pattern: Path) -> bool:
    try:
        return bool(find_files(pattern))
    except (OSError, ValueError):  # too long a name, or a NUL
        return False


def metric_file(config: Config) -> str | None:
    file_and_function = split_user_metric(config.eval.metric or "")
    return os.path.expanduser(file_and_function[0]) if file_and_function else None  # noqa: PTH111

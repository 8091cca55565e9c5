"""From a YAML file and KEY=VALUE overrides to a validated Config.

Scalars stay text until the schema reads them by the key's type. YAML's own guesses would
make `1e-5` a string, and a column named `no` a boolean.
"""

import difflib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from finetune.config.schema import Config, dotted_keys
from finetune.errors import InputError
from finetune.text import read_lines

_KEYS = dotted_keys()
_SECTIONS = {key[:end] for key in _KEYS for end, letter in enumerate(key) if letter == "."}
_NULL = "tag:yaml.org,2002:null"


class Setting(NamedTuple):
    value: Any
    origin: str  # "neox.yaml:12" or "command line", for error messages


Settings = dict[str, Setting]


def load_config(
    name: str, overrides: Sequence[str] = (), default_output: str = "runs/{}"
) -> Config:
    """Read the config at a path, else under configs/, else among those shipped.

    `default_output` is filled in with the file's name.
    """
    path = _find(name)
    settings: Settings = {}
    root = _compose("".join(read_lines(path)), str(path))
    for key, setting in _walk(root, "", str(path)) if root else ():
        if key in settings:
            raise InputError(f"{setting.origin}: {key} is set twice. Keep one.")
        settings[key] = setting
    if path.resolve().parent == _shipped() / "configs":
        _anchor_sample_data(settings)
    settings.setdefault("output", Setting(default_output.format(path.stem), str(path)))
    return _validate(settings | _parse_overrides(overrides), str(path))


def apply_overrides(values: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    """A config from values under dotted keys, with KEY=VALUE overrides on top."""
    settings = {_known(key, "config"): Setting(value, "config") for key, value in values.items()}
    return _validate(settings | _parse_overrides(overrides), "config")


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """`config` with other values under some dotted keys."""
    return apply_overrides({key: attrgetter(key)(config) for key in _KEYS} | values)


def _shipped() -> Path:
    """The folder that holds configs/ and data/: inside an installed wheel, else the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "shipped" if (package / "shipped").is_dir() else package.parent


def _find(name: str) -> Path:
    for folder in (Path(), Path("configs"), _shipped() / "configs"):
        for path in (folder / Path(name).expanduser(), folder / f"{name}.yaml"):
            if path.exists() and not path.is_dir():
                return path
    shipped = ", ".join(sorted(path.name for path in (_shipped() / "configs").glob("*.yaml")))
    raise InputError(f"--config {name}: no such file. Give a path, or one of: {shipped}.")


def _anchor_sample_data(settings: Settings) -> None:
    """Let a shipped config find the shipped data from any working directory."""
    value, origin = settings.get("data.train", Setting(None, ""))
    if isinstance(value, str) and (_shipped() / value).is_file():
        settings["data.train"] = Setting(str(_shipped() / value), origin)


def _compose(text: str, source: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{source}:{line}: not valid YAML: {error.problem}. Check the indentation "
            "(spaces, not tabs) and the quotes."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{source}: not valid YAML. Write it as `key: value` lines.") from None


def _walk(node: yaml.Node, section: str, source: str) -> Iterator[tuple[str, Setting]]:
    if not isinstance(node, yaml.MappingNode):
        raise InputError(
            f"{source}:{node.start_mark.line + 1}: {section or 'a config'} holds `key: value` "
            f"lines, such as `{_first_key(section)}: ...`."
        )
    for name, child in node.value:
        origin = f"{source}:{name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise InputError(f"{origin}: a key must be a plain name.")
        key = f"{section}.{name.value}" if section else name.value
        if key not in _SECTIONS:
            yield _known(key, origin), Setting(_value(child, key, origin), origin)
        elif child.tag != _NULL:
            yield from _walk(child, key, source)


def _first_key(section: str) -> str:
    return next(key for key in _KEYS if key.startswith(section))


def _value(node: yaml.Node, key: str, origin: str) -> Any:
    is_list = isinstance(node, yaml.SequenceNode)
    items = node.value if is_list else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise InputError(f"{origin}: {key} takes a value or a flat list, not nested keys.")
    values = [None if item.tag == _NULL else item.value for item in items]
    return values if is_list else values[0]


def _known(key: str, origin: str) -> str:
    if key in _KEYS:
        return key
    if key in _SECTIONS:
        raise InputError(f"{origin}: {key} is a section. Set a key in it: {_first_key(key)}.")
    same_name = [known for known in _KEYS if known.endswith("." + key.rpartition(".")[2])]
    nearest = difflib.get_close_matches(key, same_name or [*_KEYS, *_SECTIONS], 1, cutoff=0)
    raise InputError(f"{origin}: unknown key {key}. The nearest is {nearest[0]}.")


def _parse_overrides(overrides: Sequence[str]) -> Settings:
    origin = "command line"
    settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{origin}: {override!r} is not KEY=VALUE, as in train.lr=2e-5.")
        value = None if text in ("", "null") else text
        if text.startswith("[") and (node := _compose(text, f"{origin}, {key}")):
            value = _value(node, key, origin)
        settings[_known(key, origin)] = Setting(value, origin)
    return settings


def _validate(settings: Settings, source: str) -> Config:
    tree: dict[str, Any] = {"model": {}, "data": {}}
    for key, setting in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = setting.value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(error, settings, source)) from None


def _explain(error: ValidationError, settings: Settings, source: str) -> str:
    """One line a key. A key of several types has one complaint a type."""
    complaints: dict[str, list[str]] = {}
    for detail in error.errors():
        place = ".".join(map(str, detail["loc"])) + "."
        key = next(key for key in _KEYS if place.startswith(key + "."))
        wanted = detail["msg"].removeprefix("Input should be ").partition(", unable")[0]
        complaints.setdefault(key, []).append(wanted)
    return "\n".join(
        f"{settings[key].origin}: {key} cannot be {settings[key].value!r}. "
        f"Expected: {', or '.join(wanted)}."
        if key in settings
        else f"{source}: {key} is required. Add it, or pass {key}=VALUE."
        for key, wanted in complaints.items()
    )

"""Build a validated Config from a YAML file and KEY=VALUE overrides.

Scalars stay text until the schema reads them by the key's type. YAML's own guesses would
make `1e-5` a string, and a column named `no` a boolean.
"""

import json
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel, ValidationError

from finetune.config import document
from finetune.config.document import MAX_BYTES, NULL, compose, entries
from finetune.config.objectives import require_consistent_objective
from finetune.config.schema import Columns, Config, Source, dotted_keys
from finetune.config.suggest import suggest
from finetune.utils.errors import InputError
from finetune.utils.files import read_text, shipped_folder
from finetune.utils.text import redact

MAX_ERROR_CHARACTERS = 2000
MAX_VALUE_CHARACTERS = 200  # of a value that an error quotes
MAX_EXPECTATIONS = 5
_KEYS = dotted_keys()
_SECTIONS = {key[:end] for key in _KEYS for end, letter in enumerate(key) if letter == "."}
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = 100
_SOURCE_LISTS = ("data.train", "data.eval")


class Setting(NamedTuple):
    value: Any
    origin: str  # "neox.yaml:12" or "command line", for error messages


Settings = dict[str, Setting]
Values = Mapping[str, Any]  # by dotted key, such as "train.lr"


@contextmanager
def _shortening_errors() -> Iterator[None]:
    """Cut the middle out of an overlong error, which keeps the place at its start and the fix."""
    try:
        yield
    except InputError as error:
        error.args = (_shorten(str(error), MAX_ERROR_CHARACTERS),)
        raise


def _shorten(text: str, limit: int) -> str:
    kept = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:kept]}...{text[-kept:]}"


@_shortening_errors()
def load_config(
    name: str,
    overrides: Sequence[str] = (),
    default_output: str = "runs/{}",
    values: Values | None = None,
    defaults: Values | None = None,
) -> Config:
    """Load the config file `name`: a path, a file under configs/, or a shipped config.

    `overrides` win over `values`, and those over the file, whose stem fills `default_output`.
    `defaults` apply to the keys that none of them sets.
    """
    path = _find_config(name)
    settings: Settings = {}
    root = compose(read_text(path, MAX_BYTES), str(path))
    for key, setting in _flatten(root, "", str(path)) if root else ():
        if key in settings:
            raise InputError(f"{setting.origin}: {key} is set twice. Keep one.")
        settings[key] = setting
    if path.resolve().parent == shipped_folder() / "configs":
        _locate_sample_data(settings)
    settings.setdefault("output", Setting(default_output.format(path.stem), str(path)))
    settings = _from_values(defaults or {}) | settings
    merged = _merge(settings, _from_values(values or {}), parse_overrides(overrides))
    return _resolve(merged, str(path))


@_shortening_errors()
def apply_overrides(values: Values, overrides: Sequence[str] = ()) -> Config:
    """Build a config from values under dotted keys, with KEY=VALUE overrides on top."""
    return _resolve(_merge(_from_values(values), parse_overrides(overrides)), "config")


def _resolve(settings: Settings, source: str) -> Config:
    """Validate the settings, and fill in those that the environment decides."""
    output = _output_folder(_validate(settings, source).output)
    settings = settings | {"output": Setting(output, source)}
    if project := _default_project(output):
        settings.setdefault("wandb.project", Setting(project, "WANDB_PROJECT"))
    config = _validate(settings, source)
    require_consistent_objective(config)
    _require_one_warmup(config, settings)
    _require_hub_model_for_revision(config, settings)
    return config


def _require_one_warmup(config: Config, settings: Settings) -> None:
    if config.train.warmup_ratio is not None and config.train.warmup_steps:
        ratio, steps = (settings[f"train.warmup_{name}"].origin for name in ("ratio", "steps"))
        raise InputError(
            f"{ratio}: train.warmup_ratio takes the place of train.warmup_steps, which is "
            f"{config.train.warmup_steps} ({steps}). Set train.warmup_steps=0, or "
            "train.warmup_ratio=null."
        )


def _require_hub_model_for_revision(config: Config, settings: Settings) -> None:
    name = config.model.name
    if config.model.revision and os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112
        raise InputError(
            f"{settings['model.revision'].origin}: model.revision is for a model on the Hub, and "
            f"{name} is a local folder. Set model.revision=null."
        )


def _from_values(values: Values) -> Settings:
    origin, settings = "config", {}
    for key, value in values.items():
        if document.mapping_of(key):
            value = document.from_python(value, key, origin)
        settings[_require_known(key, origin)] = Setting(value, origin)
    return settings


def _merge(*layers: Settings) -> Settings:
    """Merge so that later layers win. A whole mapping replaces one, and an entry updates it."""
    merged: Settings = {}
    for layer in layers:
        for key, (value, origin) in sorted(layer.items(), key=lambda item: item[0].count(".")):
            mapping = document.mapping_of(key)
            if mapping == key and value is None:
                value = {}
            elif mapping and mapping != key:
                earlier = merged[mapping].value if mapping in merged else None
                key, value = mapping, document.with_entry(earlier, key, value, origin)
            merged[key] = Setting(value, origin)
    return merged


@_shortening_errors()
def with_values(config: Config, values: dict[str, Any]) -> Config:
    """Return a validated copy of `config` with `values` set under their dotted keys."""
    current = {key: attrgetter(key)(config) for key in _KEYS}
    return _validate(_merge(_from_values(current), _from_values(values)), "config")


def _find_config(name: str) -> Path:
    expanded = os.path.expanduser(name)  # noqa: PTH111  (Path's own raises for an unknown user)
    for folder in (Path(), Path("configs"), shipped_folder() / "configs"):
        for path in (folder / expanded, folder / f"{expanded}.yaml"):
            if os.path.exists(path) and not path.is_dir():  # noqa: PTH110  (False if too long)
                return path
    shipped = ", ".join(sorted(path.name for path in (shipped_folder() / "configs").glob("*.yaml")))
    raise InputError(f"--config {name}: no such file. Give a path, or one of: {shipped}.")


def _locate_sample_data(settings: Settings) -> None:
    """Let a shipped config find the shipped data from any working directory."""
    value, origin = settings.get("data.train", Setting(None, ""))
    if isinstance(value, str) and (shipped_folder() / value).is_file():
        settings["data.train"] = Setting(str(shipped_folder() / value), origin)


def _flatten(node: yaml.Node, section: str, source: str) -> Iterator[tuple[str, Setting]]:
    if not isinstance(node, yaml.MappingNode):
        raise InputError(
            f"{source}:{node.start_mark.line + 1}: {section or 'a config'} holds `key: value` "
            f"lines, such as `{_first_key(section)}: ...`."
        )
    for name, child, origin in entries(node, source):
        key = f"{section}.{name}" if section else name
        if document.mapping_of(key):
            yield key, Setting(document.from_node(child, key, source), origin)
        elif key not in _SECTIONS:
            yield _require_known(key, origin), Setting(_read_value(child, key, origin), origin)
        elif child.tag != NULL:
            yield from _flatten(child, key, source)


def _first_key(section: str) -> str:
    return next(key for key in _KEYS if key.startswith(section))


def _read_value(node: yaml.Node, key: str, origin: str) -> Any:
    is_list = isinstance(node, yaml.SequenceNode)
    items = node.value if is_list else [node]
    values = []
    for item in items:
        if isinstance(item, yaml.ScalarNode):
            values.append(None if item.tag == NULL else item.value)
        elif isinstance(item, yaml.MappingNode) and key in _SOURCE_LISTS:
            values.append(_read_fields(item, Source, key, origin.rpartition(":")[0] or origin))
        else:
            raise InputError(f"{origin}: {key} takes a value or a flat list, not nested keys.")
    return values if is_list else values[0]


def _read_fields(node: yaml.MappingNode, kind: type[BaseModel], key: str, source: str) -> Values:
    """Read the settings of one data source, or of its `columns`."""
    fields: dict[str, Any] = {}
    for name, child, origin in entries(node, source):
        if name not in kind.model_fields:
            known = ", ".join(kind.model_fields)
            raise InputError(f"{origin}: unknown key {name} in {key}. It takes {known}.")
        if name in fields:
            raise InputError(f"{origin}: {name} is set twice in {key}. Keep one.")
        if name == "columns" and isinstance(child, yaml.MappingNode):
            fields[name] = _read_fields(child, Columns, f"the columns of {key}", source)
        else:
            fields[name] = _read_value(child, f"{name} in {key}", origin)
    return fields


def _require_known(key: str, origin: str) -> str:
    if (document.mapping_of(key) or key) in _KEYS:
        return key
    if key in _SECTIONS:
        raise InputError(f"{origin}: {key} is a section. Set a key in it: {_first_key(key)}.")
    raise InputError(f"{origin}: unknown key {key}. {suggest(key)}")


def parse_overrides(overrides: Sequence[str]) -> Settings:
    origin = "command line"
    settings: Settings = {}
    # A W&B agent writes each value as Python prints it, and a nested parameter as a dict.
    nulls = ("", "null", "None") if sweep_run_id() else ("", "null")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{origin}: {override!r} is not KEY=VALUE, as in train.lr=2e-5.")
        if key in _SECTIONS and text.startswith("{") and (node := compose(text, origin)):
            for inner, (given, _) in _flatten(node, key, origin):
                settings[inner] = Setting(None if given in nulls[2:] else given, origin)
            continue
        value: Any = None if text in nulls else text
        nested = text.startswith("[") or (text.startswith("{") and key in _SOURCE_LISTS)
        if document.mapping_of(key):
            value = document.from_text(text, key, origin)
        elif nested and (node := compose(text, f"{origin}, {key}")):
            value = _read_value(node, key, origin)
        settings[_require_known(key, origin)] = Setting(value, origin)
    return settings


def _validate(settings: Settings, source: str) -> Config:
    tree: dict[str, Any] = {"model": {}, "data": {}}
    for key, setting in settings.items():
        if redact(text := str(setting.value)) != text:
            raise InputError(
                f"{setting.origin}: {key} holds a key or a login, and a config gets saved and "
                "uploaded. Put keys in HF_TOKEN and WANDB_API_KEY."
            )
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = setting.value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise InputError(_describe_errors(error, settings, source)) from None


def _describe_errors(error: ValidationError, settings: Settings, source: str) -> str:
    """Return one line for each invalid key, joining pydantic's errors for a union's types."""
    expectations: dict[str, list[str]] = {}  # Each item of a list may repeat the same ones.
    for detail in error.errors():
        place = ".".join(map(str, detail["loc"])) + "."
        key = next(key for key in _KEYS if place.startswith(key + "."))
        expected = detail["msg"].removeprefix("Input should be ").partition(", unable")[0]
        expected = expected.removeprefix("Value error, ")
        if detail["type"] == "dict_type":
            expected = "a mapping, such as {enable_thinking: false}"
        if key in _SOURCE_LISTS and len(detail["loc"]) > 3:
            field = detail["loc"][3]
            expected = "a path" if detail["type"] == "missing" else f"{field}: {expected}"
        listed = expectations.setdefault(key, [])
        if expected not in listed and len(listed) < MAX_EXPECTATIONS:
            listed.append(expected)
    return "\n".join(
        f"{settings[key].origin}: {key} cannot be "
        f"{_shorten(_SHORT_REPR.repr(settings[key].value), MAX_VALUE_CHARACTERS)}. "
        f"Expected: {', or '.join(expected)}."
        if key in settings
        else f"{source}: {key} is required. Add it, or pass {key}=VALUE."
        for key, expected in expectations.items()
    )


def sweep_run_id() -> str | None:
    """Return the run's id if `wandb agent` started this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _output_folder(output: str) -> str:
    """Return the run's folder. An agent's runs share one `output`, so each gets a subfolder."""
    run_id = sweep_run_id()
    if not run_id or Path(output).name == run_id:  # the Python API loads a config twice
        return output
    if "/" in run_id or run_id in (".", ".."):
        raise InputError(f"WANDB_RUN_ID is {run_id!r}, which cannot name a folder. Unset it.")
    return str(Path(output, run_id))


def _default_project(output: str) -> str | None:
    """Return the W&B project of the run that resumes in `output`, or else WANDB_PROJECT.

    A resumed run must stay in its project, as W&B knows its id only there.
    """
    # A damaged run.json is reported when the run opens its folder.
    with suppress(OSError, ValueError, LookupError, TypeError, RuntimeError):
        folder = Path(output).expanduser()
        earlier = json.loads((folder / "run.json").read_bytes())["config"]["wandb"]
        if any(folder.glob("checkpoints/step-*")) and earlier["mode"] != "disabled":
            return str(earlier["project"])
    return os.environ.get("WANDB_PROJECT") or None

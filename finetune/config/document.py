"""Read and write a config's YAML, within limits on its size and depth.

The schema gives most values their type. Those under `MAPPING_KEYS`, such as the chat template's
variables, are free-form, and get the type that JSON would give them.
"""

import json
import math
import re
from collections.abc import Iterator
from datetime import date
from typing import Any

import yaml

from finetune.utils.errors import InputError, first_line

MAX_BYTES = 256 * 1024
MAX_NESTING = 20
MAX_VALUES = 50_000  # counted with every alias expanded
MAPPING_KEYS = ("data.template_kwargs",)
NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
# Web pages leave these where YAML needs a space: in the indentation, or after a dash or a key.
_NO_BREAK_SPACE = re.compile(r"^ *+(- )?(-|[\w.]++:)? *+\xa0", re.MULTILINE)
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]+)?\Z")
_CONSTANTS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("null", "Null", "NULL", "~", "")),
}


def compose(text: str, source: str) -> yaml.Node | None:
    """Parse YAML into a tree of nodes. No object is constructed, so no tag can run code."""
    if match := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise InputError(f"{source}:{line}: a no-break space. Type a plain space in its place.")
    try:
        _require_within_limits(text, source)
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{source}:{line}: not valid YAML: {error.problem}. Check the indentation "
            "(spaces, not tabs) and the quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{source}:{line}: not valid YAML: it holds the control character "
            f"U+{error.character:04X}. Remove it."
        ) from None


def _require_within_limits(text: str, source: str) -> None:
    values = deepest = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # each anchor's number of values and depth
    unclosed: list[tuple[str | None, int, int]] = []  # anchor, and both counts when it opened
    for event in yaml.parse(text, yaml.SafeLoader):
        origin = f"{source}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, deepest))
            values, deepest = values + 1, len(unclosed)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, deepest_before = unclosed.pop()
            anchors[anchor] = values - values_before, deepest - len(unclosed)
            deepest = max(deepest, deepest_before)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in unclosed):
                raise InputError(f"{origin}: the alias *{event.anchor} holds itself. Remove it.")
            size, depth = anchors.get(event.anchor, (1, 0))
            values, deepest = values + size, max(deepest, len(unclosed) + depth)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if deepest > MAX_NESTING:
            raise InputError(
                f"{origin}: nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
            )
        if values > MAX_VALUES:
            raise InputError(
                f"{origin}: with its aliases written out, this passes the limit of "
                f"{MAX_VALUES:,} values. Use fewer aliases."
            )


def entries(node: yaml.MappingNode, source: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """Yield each key, its value and its "file:line". Explicit keys win over those from `<<`."""
    merged: list[yaml.Node] = []
    seen = set()
    for name, child in node.value:
        origin = f"{source}:{name.start_mark.line + 1}"
        if name.tag == _MERGE:
            merged += child.value if isinstance(child, yaml.SequenceNode) else [child]
        elif isinstance(name, yaml.ScalarNode):
            seen.add(name.value)
            yield name.value, child, origin
        else:
            raise InputError(f"{origin}: a key must be a plain name.")
    for other in merged:
        if not isinstance(other, yaml.MappingNode):
            raise InputError(f"{source}:{other.start_mark.line + 1}: << takes `key: value` lines.")
        for entry in entries(other, source):
            if entry[0] not in seen:
                seen.add(entry[0])
                yield entry


def mapping_of(key: str) -> str | None:
    """Return the one of `MAPPING_KEYS` that the dotted `key` is or lies under, if any."""
    return next((name for name in MAPPING_KEYS if f"{key}.".startswith(f"{name}.")), None)


def from_node(node: yaml.Node, key: str, source: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [from_node(item, key, source) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = {}
        for name, child, origin in entries(node, source):
            if name in mapping:
                raise InputError(f"{origin}: {name} is set twice in {key}. Keep one.")
            mapping[name] = from_node(child, key, source)
        return mapping
    # A scalar whose tag differs from the implicit one was tagged, as by !!str, and stays text.
    implicit_tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
    is_quoted = isinstance(node, yaml.ScalarNode) and node.style
    return node.value if is_quoted or node.tag != implicit_tag else _parse_scalar(node.value)


def from_text(text: str, key: str, origin: str) -> Any:
    """Read a command-line value. It is YAML only if it opens with a bracket or a quote."""
    source = f"{origin}, {key}"
    if text.startswith(tuple("[{'\"")) and (node := compose(text, source)):
        return from_node(node, key, source)
    return _parse_scalar(text)


def from_python(value: Any, key: str, origin: str) -> Any:
    """Return `value` as the run's stored config will hold it. A date becomes text."""

    def encode(other: Any) -> str:
        if isinstance(other, date):
            return other.isoformat()
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        return json.loads(json.dumps(value, allow_nan=False, default=encode))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"{origin}: {key} cannot be stored as JSON ({first_line(error)}). Use text, finite "
            "numbers, booleans, None, lists and dicts."
        ) from None


def with_entry(mapping: Any, key: str, value: Any, origin: str) -> dict[str, Any]:
    """Return a copy of `mapping` with the entry that the dotted `key` names set to `value`."""
    path = key.removeprefix(f"{mapping_of(key)}.").split(".")
    if not all(path) or len(path) > MAX_NESTING // 2:
        raise InputError(f"{origin}: {key} names no variable. Write {mapping_of(key)}.NAME=VALUE.")

    def put(branch: Any, name: str, *rest: str) -> dict[str, Any]:
        if not isinstance(branch, dict | None):
            raise InputError(f"{origin}: {key} is inside a value that is not a mapping.")
        branch = branch or {}
        return branch | {name: put(branch.get(name), *rest) if rest else value}

    return put(mapping, *path)


def _parse_scalar(text: str) -> Any:
    if _NUMBER.match(text) and math.isfinite(number := json.loads(text)):
        return number
    return _CONSTANTS.get(text, text)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes text such as "1e5", a number in JSON but not in PyYAML's YAML 1.1."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", _NUMBER, list("-0123456789"))


def to_yaml(values: dict[str, Any]) -> str:
    """Write a config's values so that loading them gives the same config."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def to_inline_yaml(value: Any) -> str:
    """Write one value on one line, so that loading it gives the same value."""
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-").removesuffix(".0")
    options: Any = {"default_flow_style": True, "allow_unicode": True, "width": math.inf}
    text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, **options)
    if len(text.splitlines()) > 1:
        text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, default_style='"', **options)
    return text.strip()[1:-1]

"""Parse a config's YAML, within limits that keep a mistaken file from taking time or memory."""

import re
from collections.abc import Iterator

import yaml

from finetune.utils.errors import InputError

MOST_BYTES = 256 * 1024
MOST_NESTING = 20
MOST_VALUES = 50_000  # with every alias written out
NULL = "tag:yaml.org,2002:null"
# Web pages leave these where YAML needs a space: in the indentation, or after a dash or a key.
_HARD_SPACE = re.compile(r"^ *+(- )?(-|[\w.]++:)? *+\xa0", re.MULTILINE)
_MERGE = "tag:yaml.org,2002:merge"


def compose(text: str, source: str) -> yaml.Node | None:
    """The tree of nodes. Nothing is constructed from it, so no tag can run code."""
    if match := _HARD_SPACE.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise InputError(f"{source}:{line}: a no-break space. Type a plain space in its place.")
    try:
        _require_bounded(text, source)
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


def _require_bounded(text: str, source: str) -> None:
    values = deepest = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # the values and the levels that each holds
    unclosed: list[tuple[str | None, int, int]] = []  # an anchor, and both counts at its start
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
            held, levels = anchors.get(event.anchor, (1, 0))
            values, deepest = values + held, max(deepest, len(unclosed) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        if deepest > MOST_NESTING:
            raise InputError(
                f"{origin}: nested deeper than the limit of {MOST_NESTING} levels. Flatten it."
            )
        if values > MOST_VALUES:
            raise InputError(
                f"{origin}: with its aliases written out, this passes the limit of "
                f"{MOST_VALUES:,} values. Use fewer aliases."
            )


def entries(node: yaml.MappingNode, source: str) -> Iterator[tuple[str, yaml.Node, str]]:
    """Each key, its value and its place. Keys that `<<` brings in give way to the others."""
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

"""Write some of a config's keys as YAML, each with a comment."""

import textwrap
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from finetune.config.document import to_inline_yaml
from finetune.config.schema import Config, dotted_values

WIDTH = 100


def commented_yaml(config: Config, comments: dict[str, str]) -> str:
    """Format the keys that are in `comments` as YAML, in the schema's order."""
    values = {key: value for key, value in dotted_values(config).items() if key in comments}
    lines = []
    for section, keys in groupby(values, lambda key: key.partition(".")[0]):
        lines += [""] if section in values else ["", f"{section}:"]
        for key in keys:
            name = key if key == section else f"  {key.partition('.')[2]}"
            value, items = values[key], []
            if key in ("data.train", "data.eval") and value:
                value, items = (value[0], []) if len(value) == 1 else (None, value)
            line = f"{name}:" if items else f"{name}: {to_inline_yaml(value)}"
            lines.append(f"{line:30}  # {_one_line(comments[key])}" if comments[key] else line)
            lines += [f"    - {to_inline_yaml(item)}" for item in items]
    return "\n".join(lines) + "\n"


def comment_lines(paragraphs: Iterable[str]) -> str:
    """Format text as YAML comments. A paragraph's further lines are indented below its first."""
    lines = []
    for text in map(_one_line, paragraphs):
        indent = " " * (len(text) - len(text.lstrip()) + 2)
        options: Any = {"break_long_words": False, "break_on_hyphens": False}
        lines += textwrap.wrap(text, WIDTH - 2, subsequent_indent=indent, **options) or [""]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _one_line(text: str) -> str:
    """Escape whatever would end a comment, or is not allowed in YAML."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

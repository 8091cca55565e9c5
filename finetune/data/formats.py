"""Turn a file's records into prompts and completions. Plain text is a bare completion."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from finetune.config.schema import DataConfig
from finetune.data.read import Record
from finetune.errors import InputError


class Pair(NamedTuple):
    origin: str
    prompt: str | None  # None for plain text
    completion: str


class Layout(NamedTuple):
    """The columns that a file keeps its examples in."""

    prompt: str | None
    completion: str

    @property
    def format(self) -> str:
        return "text" if self.prompt is None else "completion"

    @property
    def columns(self) -> list[str]:
        return [name for name in self if name is not None]


USUAL_LAYOUTS = (
    Layout(None, "text"),
    Layout("prompt", "completion"),
    Layout("prompt", "response"),
    Layout("prompt", "generation"),
    Layout("question", "answer"),
)
_CURE = "Set data.columns.text, or data.columns.prompt and data.columns.completion."


def format_records(records: Iterable[Record], config: DataConfig) -> Iterator[Pair]:
    """The examples of one file. Its first record decides the layout of all."""
    layout = None
    for origin, content in records:
        if isinstance(content, str):
            if config.format == "completion":
                raise InputError(f"{origin}: a text file has no prompts. Set data.format=text.")
            yield Pair(origin, None, content)
            continue
        layout = layout or _detect(content, origin, config)
        prompt = None if layout.prompt is None else _cell(content, layout.prompt, origin)
        yield Pair(origin, prompt, _cell(content, layout.completion, origin))


def _candidates(config: DataConfig) -> list[Layout]:
    named = config.columns
    layouts: list[Layout] = []
    if named.text:
        layouts.append(Layout(None, named.text))
    if named.prompt or named.completion:
        layouts += (
            Layout(named.prompt or usual.prompt, named.completion or usual.completion)
            for usual in USUAL_LAYOUTS
            if usual.prompt
        )
    unique = dict.fromkeys(layouts or USUAL_LAYOUTS)
    return [layout for layout in unique if config.format in ("auto", layout.format)]


def _detect(content: dict[str, Any], origin: str, config: DataConfig) -> Layout:
    candidates = _candidates(config)
    if not candidates:
        raise InputError(f"data.columns names no column for data.format={config.format}. {_CURE}")
    fitting = [layout for layout in candidates if set(layout.columns) <= content.keys()]
    if len(fitting) == 1:
        return fitting[0]
    options = " or ".join("+".join(layout.columns) for layout in fitting or candidates)
    problem = f"it could be read as {options}" if fitting else f"expected {options}"
    raise InputError(f"{origin}: the columns are {list(content)}; {problem}. {_CURE}")


def _cell(content: dict[str, Any], column: str, origin: str) -> str:
    if column not in content:
        raise InputError(
            f"{origin}: no column {column!r}, only {list(content)}. Add it, or remove the line."
        )
    value = content[column]
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        kind = {list: "a list", dict: "an object", float: "NaN or infinite"}.get(type(value))
        raise InputError(
            f"{origin}: {column!r} is {kind or 'null'}. Make it text, or remove the line."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{origin}: {column!r} holds half of a \\u surrogate pair. Mend or remove it."
        ) from None
    return value

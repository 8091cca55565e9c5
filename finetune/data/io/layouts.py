"""Detect a file's layout, which is its format and the columns to read, from its column names."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from finetune.config.schema import Columns
from finetune.utils.errors import BadRecord
from finetune.utils.text import join_names

Names = tuple[str, ...]

PROMPTS = ("prompt", "question", "input", "query", "problem")
ANSWERS = ("completion", "response", "generation", "answer", "output", "target", "solution")
MESSAGES = ("messages", "conversations", "conversation")
INSTANCES = "instances"
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
ALPACA_INPUT = ("input", "context")
HISTORY = ("history",)
VARIABLES = ("chat_template_kwargs", "template_kwargs")
PAIR = ("chosen", "rejected")
LABELS = ("label", "kto_tag")
PAIR_FIX = (
    "To train on the pairs, set train.objective=dpo. To train on the preferred answers alone, set "
    "data.columns.completion={chosen}, and name the prompt's column as data.columns.prompt"
)


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def distinct_names(names: list[str]) -> list[str]:
    """Append a space to each repeated name, so that `find_name` raises only if it is used."""
    seen: set[str] = set()
    distinct = []
    for name in names:
        distinct.append(f"{name} " if name in seen else name)
        seen.add(name)
    return distinct


@lru_cache(maxsize=4096)
def find_name(names: Names, wanted: Names) -> str | None:
    """Return the column that matches the earliest name in `wanted`, ignoring case and spaces."""
    for target in wanted:
        matches = [name for name in names if normalize_name(name) == normalize_name(target)]
        if len(matches) == 1:
            return matches[0]
        if target in matches and f"{target} " not in matches:
            return target
        if matches:
            raise BadRecord(f"two columns are named {target!r}. Rename one.")
    return None


def find_pair(names: Names, columns: Columns) -> tuple[str, str] | None:
    """Return the names of a preference pair's columns, chosen first, if both are among `names`."""
    present = set(map(normalize_name, names))
    for suffix in ("", "_response"):
        pair = columns.chosen or f"chosen{suffix}", columns.rejected or f"rejected{suffix}"
        if present.issuperset(map(normalize_name, pair)):
            return pair
    return None


def describe_pair(chosen: str, rejected: str) -> str:
    """Name a pair that supervised training cannot use, and the keys that would use it."""
    return f"a preference pair, {chosen!r} and {rejected!r}. {PAIR_FIX.format(chosen=chosen)}."


class Layout(NamedTuple):
    format: str
    prompt: Names  # empty for plain text, and for a chat whose messages are all in one column
    answer: str  # in a preference pair, the chosen side
    reasoning: str | None = None
    rejected: str | None = None  # the other side of a preference pair
    label: str | None = None  # for KTO, the column that calls the answer good or bad

    def __str__(self) -> str:
        names = (*self.prompt, self.answer, *filter(None, (self.rejected, self.label)))
        return f"{self.format} ({' + '.join(names)})"

    @property
    def columns(self) -> set[str]:
        """Return the normalized names of all columns that this layout reads."""
        others = filter(None, (self.reasoning, self.rejected, self.label))
        used = {*map(normalize_name, (*self.prompt, self.answer, *others))}
        if self.format in ("alpaca", "chat"):
            used |= {*SYSTEM, *TOOLS, *VARIABLES}
        if self.format == "alpaca":
            used |= {*ALPACA_INPUT, *HISTORY}
        return used


@dataclass(frozen=True)
class LayoutDetector:
    """Matches column names to layouts, within one source's `format` and `columns` settings."""

    format: str
    columns: Columns

    @property
    def text_refusal(self) -> str | None:
        """The reason why plain text cannot be trained on, or None if it can."""
        return None

    def detect(self, names: Names) -> Layout:
        if len(fitting := self.matching_layouts(names)) != 1:
            raise BadRecord(self.explain_mismatch(names))
        return fitting[0]

    @lru_cache(maxsize=4096)  # noqa: B019 (a detector is small, and there is one per source)
    def matching_layouts(self, names: Names) -> list[Layout]:
        """Return every layout whose columns are all among `names`."""
        present = set(map(normalize_name, names))
        layouts = [
            layout
            for layout in self._candidates()
            if present.issuperset(map(normalize_name, (*layout.prompt, layout.answer)))
        ]
        if any(layout[:2] == ("alpaca", ("instruction",)) for layout in layouts):
            layouts = [layout for layout in layouts if layout.prompt != ("input",)]
        if self.format == "chat":
            return [layout for layout in layouts if not layout.prompt] or layouts
        return layouts

    def explain_mismatch(self, names: Names) -> str:
        """Explain why `names` match no layout or several, and which key to set."""
        start = f"the columns are [{join_names(map(repr, names), 30)}]"
        if fitting := self.matching_layouts(names):
            formats = [layout.format for layout in fitting]
            key = "data.format"
            if len(set(formats)) < len(formats):
                key = "data.columns.prompt and data.columns.completion"
                key = key if fitting[-1].prompt else "data.columns.messages"
            return f"{start}, which could be read as {' or '.join(map(str, fitting))}. Set {key}."
        if not self._named.keys() - {"prompt"} and (pair := find_pair(names, self.columns)):
            return f"{start}, which hold {describe_pair(*pair)}"
        kind = "layout" if self.format == "auto" else f"{self.format} layout"
        named = ", ".join(f"data.columns.{key}={value!r}" for key, value in self._named.items())
        return (
            f"{start}, which make no {kind} {f'with {named}' if named else 'that is known'}. Set "
            "data.columns.text, or data.columns.prompt and data.columns.completion, or "
            "data.columns.messages."
        )

    @property
    def _named(self) -> dict[str, Any]:
        """Return the user's `data.columns` settings that decide a layout."""
        deciding = {"text", "prompt", "completion", "messages"}
        return self.columns.model_dump(include=deciding, exclude_none=True)

    def _candidates(self) -> list[Layout]:
        """List the allowed layouts. Columns that the user names replace the default names."""
        named, wanted = self.columns, self.format
        use_defaults = not self._named
        layouts = []
        if named.text or use_defaults:
            layouts.append(Layout("text", (), named.text or "text"))
        if named.prompt or named.completion or use_defaults:
            answers = [named.completion] if named.completion else ANSWERS
            # `format: chat` or `alpaca` puts any prompt and answer into the chat template.
            kind = wanted if wanted in ("chat", "alpaca") else "completion"
            kind = "chat" if named.reasoning and wanted == "auto" else kind
            if named.prompt:
                prompt = (named.prompt,) if isinstance(named.prompt, str) else named.prompt
                layouts += [Layout(kind, prompt, answer) for answer in answers]
            else:
                nested = [] if named.completion else [INSTANCES]
                layouts += [Layout(kind, (p,), answer) for p, answer in product(PROMPTS, answers)]
                layouts += [Layout("alpaca", ("instruction",), a) for a in (*answers, *nested)]
                if wanted == "completion":
                    layouts += [Layout(kind, ("instruction",), answer) for answer in answers]
        if named.messages or use_defaults:
            columns = [named.messages] if named.messages else MESSAGES
            layouts += [Layout("chat", (), column) for column in columns]
        allowed = ("chat", "alpaca") if wanted == "chat" else (wanted,)
        return [
            layout._replace(reasoning=named.reasoning)
            for layout in layouts
            if wanted == "auto" or layout.format in allowed
            if layout.format in ("chat", "alpaca") or not named.reasoning
        ]

"""Tell from the names of a file's columns what its records hold."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from finetune.config.schema import Columns
from finetune.utils.errors import BadRecord
from finetune.utils.text import listing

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
PREFERENCE_PAIR = (
    "a preference pair, 'chosen' and 'rejected'. To train on the preferred answers, set "
    "data.columns.completion=chosen, and name the prompt's column as data.columns.prompt."
)


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def distinct_names(names: list[str]) -> list[str]:
    """A repeated name gets a space, so that `find_name` objects only if a layout needs it."""
    seen: set[str] = set()
    distinct = []
    for name in names:
        distinct.append(f"{name} " if name in seen else name)
        seen.add(name)
    return distinct


@lru_cache(maxsize=4096)
def find_name(names: Names, wanted: Names) -> str | None:
    """The first of `wanted` that is among `names`, whatever its case and spaces."""
    for one in wanted:
        found = [name for name in names if normal_name(name) == normal_name(one)]
        if len(found) == 1:
            return found[0]
        if one in found and f"{one} " not in found:
            return one
        if found:
            raise BadRecord(f"two columns are named {one!r}. Rename one.")
    return None


class Layout(NamedTuple):
    format: str
    prompt: Names  # none in text, and in a chat that one column holds whole
    answer: str
    reasoning: str | None = None

    def __str__(self) -> str:
        return f"{self.format} ({' + '.join((*self.prompt, self.answer))})"

    @property
    def columns(self) -> set[str]:
        """The normal names of all columns that this layout reads."""
        used = {*map(normal_name, (*self.prompt, self.answer, self.reasoning or self.answer))}
        if self.format in ("alpaca", "chat"):
            used |= {*SYSTEM, *TOOLS, *VARIABLES}
        if self.format == "alpaca":
            used |= {*ALPACA_INPUT, *HISTORY}
        return used


@dataclass(frozen=True)
class Detector:
    """One source's `format` and `columns`."""

    format: str
    columns: Columns

    def detect(self, names: Names) -> Layout:
        if len(fitting := self.fitting(names)) != 1:
            raise BadRecord(self.complaint(names))
        return fitting[0]

    def fitting(self, names: Names) -> list[Layout]:
        return _fitting(self, names)

    def complaint(self, names: Names) -> str:
        found = f"the columns are [{listing(map(repr, names), 30)}]"
        if fitting := self.fitting(names):
            formats = [layout.format for layout in fitting]
            key = "data.format"
            if len(set(formats)) < len(formats):
                key = "data.columns.prompt and data.columns.completion"
                key = key if fitting[-1].prompt else "data.columns.messages"
            return f"{found}, which could be read as {' or '.join(map(str, fitting))}. Set {key}."
        if not self._named and set(PAIR) <= set(map(normal_name, names)):
            return f"{found}, which hold {PREFERENCE_PAIR}"
        if named := self._named:
            asked = ", ".join(f"data.columns.{key}={value!r}" for key, value in named.items())
            found += f", which make no {self._kind} with {asked}"
        else:
            found += f", which make no {self._kind} that is known"
        return (
            f"{found}. Set data.columns.text, or data.columns.prompt and data.columns.completion, "
            "or data.columns.messages."
        )

    @property
    def _named(self) -> dict[str, Any]:
        """The user's names for the columns that decide a layout."""
        deciding = {"text", "prompt", "completion", "messages"}
        return self.columns.model_dump(include=deciding, exclude_none=True)

    @property
    def _kind(self) -> str:
        return "layout" if self.format == "auto" else f"{self.format} layout"

    def candidates(self) -> list[Layout]:
        """The user's columns replace the usual ones."""
        named, wanted = self.columns, self.format
        usual = not self._named
        layouts = []
        if named.text or usual:
            layouts.append(Layout("text", (), named.text or "text"))
        if named.prompt or named.completion or usual:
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
        if named.messages or usual:
            layouts += [
                Layout("chat", (), m) for m in ([named.messages] if named.messages else MESSAGES)
            ]
        allowed = ("chat", "alpaca") if wanted == "chat" else (wanted,)
        return [
            layout._replace(reasoning=named.reasoning)
            for layout in layouts
            if wanted == "auto" or layout.format in allowed
            if layout.format in ("chat", "alpaca") or not named.reasoning
        ]


@lru_cache(maxsize=4096)
def _fitting(detector: Detector, names: Names) -> list[Layout]:
    present = set(map(normal_name, names))
    fitting = [
        layout
        for layout in detector.candidates()
        if present.issuperset(map(normal_name, (*layout.prompt, layout.answer)))
    ]
    if any(layout[:2] == ("alpaca", ("instruction",)) for layout in fitting):
        fitting = [layout for layout in fitting if layout.prompt != ("input",)]
    if detector.format == "chat":
        return [layout for layout in fitting if not layout.prompt] or fitting
    return fitting

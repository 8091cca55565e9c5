"""Detect the layouts of preference data: pairs of answers, and answers with a label."""

from dataclasses import dataclass
from functools import lru_cache

from finetune.config.schema import (
    PAIRED_OBJECTIVES,
    PREFERENCE_OBJECTIVES,
    Columns,
    DataConfig,
    ObjectiveName,
    Source,
)
from finetune.data.io import layouts
from finetune.data.io.layouts import Layout, LayoutDetector, Names, find_pair, normalize_name
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

_NAME_THE_PAIR = "name the pair's columns as data.columns.chosen and data.columns.rejected"


def detector_for(source: Source, config: DataConfig, objective: ObjectiveName) -> LayoutDetector:
    """Return a source's layout detector. If it sets format or columns, it inherits neither."""
    format, columns = config.format, config.columns
    if source.format or source.columns:
        format, columns = source.format or "auto", source.columns or Columns()
    if objective not in PREFERENCE_OBJECTIVES:
        return LayoutDetector(format, columns)
    _require_usable(columns, objective)
    return (LabelDetector if objective == "kto" else PairDetector)(format, columns, objective)


def _require_usable(columns: Columns, objective: ObjectiveName) -> None:
    """Refuse the names of columns that the objective would not read."""
    names_pair = columns.chosen or columns.rejected
    reads_pairs = objective in PAIRED_OBJECTIVES or names_pair
    for key in ("text", "completion", "reasoning", "label") if reads_pairs else ("text",):
        if getattr(columns, key):
            what = "pairs" if reads_pairs else "labelled answers"
            other = "kto" if key == "label" and not names_pair else "sft"
            raise InputError(
                f"data.columns.{key}: {objective} reads {what}, which have no such column. Unset "
                f"it, or set train.objective={other}."
            )
    if reads_pairs and columns.prompt and columns.messages:
        raise InputError("data.columns.messages: data.columns.prompt names the prompt. Unset one.")
    chosen, rejected = columns.chosen or "chosen", columns.rejected or "rejected"
    if normalize_name(chosen) == normalize_name(rejected):
        raise InputError("data.columns.rejected: that is the chosen column too. Name another.")


@dataclass(frozen=True)
class PairDetector(LayoutDetector):
    """Matches column names to a chosen and a rejected answer, with or without a prompt column."""

    objective: ObjectiveName

    @property
    def text_refusal(self) -> str:
        return (
            f"train.objective is {self.objective}, and plain text says nothing of good and bad "
            "answers. Set train.objective=sft."
        )

    @lru_cache(maxsize=4096)  # noqa: B019 (a detector is small, and there is one per source)
    def matching_layouts(self, names: Names) -> list[Layout]:
        return self._pair_layouts(names)

    def explain_mismatch(self, names: Names) -> str:
        start = f"the columns are [{join_names(map(repr, names), 30)}]"
        if self.format == "text":
            return f"data.format is text, which {self.objective} cannot train on. Unset it."
        if fitting := self.matching_layouts(names):
            if not fitting[0].rejected:
                return super().explain_mismatch(names)
            readings = " or ".join(map(str, fitting))
            return f"{start}, which could be read as {readings}. Set data.columns.prompt."
        present = set(map(normalize_name, names))
        for key, value in self.columns.model_dump(exclude={"ignore"}, exclude_none=True).items():
            for name in (value,) if isinstance(value, str) else value:
                if normalize_name(name) not in present:
                    return f"{start}, without the {name!r} of data.columns.{key}. Correct that key."
        return f"{start}, which hold {self._what_is_missing(names)}."

    def _what_is_missing(self, names: Names) -> str:
        other = "kto, as they have a label" if self._label(names) else "sft"
        return (
            f"no 'chosen' and 'rejected' for {self.objective}. Set train.objective={other}, or "
            + _NAME_THE_PAIR
        )

    def _present(self, names: Names) -> set[str]:
        """Return the normalized names, without those in `data.columns.ignore`."""
        return {*map(normalize_name, names)} - {*map(normalize_name, self.columns.ignore or ())}

    def _label(self, names: Names) -> str | None:
        wanted = (self.columns.label,) if self.columns.label else layouts.LABELS
        return next((name for name in wanted if normalize_name(name) in self._present(names)), None)

    def _pair_layouts(self, names: Names) -> list[Layout]:
        if self.format == "text" or not (pair := find_pair(names, self.columns)):
            return []
        present = self._present(names) - set(map(normalize_name, pair))
        # Bare text has no place for a system prompt or tools, so such columns make it a chat.
        needs_chat = not present.isdisjoint((*layouts.SYSTEM, *layouts.TOOLS))
        found = []
        for format, prompt in self._prompts(present):
            if self.format == "auto":
                format = "chat" if format == "completion" and needs_chat and prompt else format
            elif (self.format, format) != ("chat", "alpaca") and prompt[:1] not in self._histories:
                format = self.format
            found.append(Layout(format, prompt, pair[0], rejected=pair[1]))
        return found

    @property
    def _histories(self) -> list[Names]:
        """The columns that may hold the conversation before a pair."""
        named = self.columns.messages
        return [(name,) for name in ((named,) if named else layouts.MESSAGES)]

    def _prompts(self, present: set[str]) -> list[tuple[str, Names]]:
        """List the columns that may be the prompt, each with its format under `auto`."""
        if named := self.columns.prompt:
            prompt = (named,) if isinstance(named, str) else named
            is_there = present.issuperset(map(normalize_name, prompt))
            return [("completion", prompt)] if is_there else []
        histories = [("chat", h) for h in self._histories if normalize_name(h[0]) in present]
        if self.columns.messages:
            return histories
        prompts: list[tuple[str, Names]]
        prompts = [("completion", (name,)) for name in layouts.PROMPTS if name in present]
        if "instruction" in present:
            prompts = [("alpaca", ("instruction",)), *(p for p in prompts if p[1] != ("input",))]
        # Beside a prompt column, `messages` is usually a copy of the chosen conversation.
        return prompts or histories or [("completion", ())]


@dataclass(frozen=True)
class LabelDetector(PairDetector):
    """Matches column names to a supervised layout with a label, or else to a pair."""

    @lru_cache(maxsize=4096)  # noqa: B019 (a detector is small, and there is one per source)
    def matching_layouts(self, names: Names) -> list[Layout]:
        named = self.columns
        if not (named.chosen or named.rejected) and (label := self._label(names)):
            labelled = [layout._replace(label=label) for layout in self._answer_layouts(names)]
            # A conversation with a pair beside it is that pair's prompt, and has no answer.
            if labelled and (named.label or labelled[0].prompt or not find_pair(names, named)):
                return labelled
        names_one_answer = named.completion or named.reasoning or named.label
        return [] if names_one_answer else self._pair_layouts(names)

    def _answer_layouts(self, names: Names) -> list[Layout]:
        supervised = LayoutDetector(self.format, self.columns).matching_layouts(names)
        return [layout for layout in supervised if layout.format != "text"]

    def _what_is_missing(self, names: Names) -> str:
        if self._label(names) and not (self.columns.chosen or self.columns.rejected):
            return (
                "a label, but no prompt with its answer. Set data.columns.prompt and "
                "data.columns.completion, or data.columns.messages, or train.objective=sft"
            )
        return (
            "no label and no pair for kto. Set train.objective=sft, or name the label's column as "
            f"data.columns.label, or {_NAME_THE_PAIR}"
        )

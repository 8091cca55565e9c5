"""Findings: things in the records that training ignores or changes, counted and warned of."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from finetune.data.io.layouts import PAIR_FIX
from finetune.utils.text import quote_short

MAX_SUBJECTS = 12  # for each kind of finding; any further subjects are counted together
_OTHERS = "\0others"

# For each kind of finding: the noun that is counted, the text that follows it, and the fix.
_MESSAGES = {
    "unused_column": (
        "record",
        "whose layout leaves out the column {subject}",
        "To use it, add it to the list data.columns.prompt, or name it as data.columns.reasoning; "
        "to leave it out without this warning, add it to data.columns.ignore",
    ),
    "preference_pair": (
        "record",
        "with a preference pair, 'chosen' and 'rejected', which is left out",
        PAIR_FIX.format(chosen="chosen"),
    ),
    "repeated_prompt": (
        "pair",
        "whose two texts both start with the whole prompt, which is taken off them",
        "",
    ),
    "label_beside_pair": (
        "pair",
        "with a false value in the column {subject}, and trained all the same",
        "Remove those records, or add the column to data.columns.ignore",
    ),
    "unknown_key": ("message", "with the unknown key {subject}, which is ignored", ""),
    "prompt_marked_trained": (
        "message",
        "marked for training but not the assistant's, and so not trained",
        "data.train_on=all trains every token",
    ),
    "mask_overridden": (
        "answer",
        "marked as not to be trained, and trained all the same, as data.train_on is all",
        "",
    ),
    "answer_without_prompt": (
        "conversation",
        "opening with an answer, which has no prompt and is not trained",
        "Put a system or user message before it",
    ),
    "no_place_for_reasoning": (
        "answer",
        "trained without the reasoning, for which the chat template has no place",
        "data.reasoning=inline trains it in <think> tags before the answer, and "
        "data.reasoning=drop leaves it out without this warning",
    ),
    "thinking_is_off": (
        "answer",
        "trained without the reasoning, as the chat template's prompt turns thinking off",
        "{switch}",
    ),
    "reasoning_after_closed_block": (
        "answer",
        "with reasoning in the text, trained after a prompt that turns thinking off",
        "{switch}",
    ),
    "marker_as_text": (
        "occurrence",
        "of the turn marker {subject} inside a message, trained as text and not as that token",
        "",
    ),
    "unread_variable": (
        "record",
        "with {subject} in chat_template_kwargs, a variable that the chat template does not read",
        "",
    ),
    "bare_prompt": (
        "record",
        "trained as bare text, although this model has a chat template",
        "Set data.format=chat to use the template, or data.format=completion to keep bare text",
    ),
    "lost_characters": (
        "record",
        "from which the tokenizer drops or changes the character {subject}",
        "Replace it in the data, or use a model whose tokenizer has it",
    ),
}
REASONING_LEFT_OUT = ("no_place_for_reasoning", "thinking_is_off")


class Finding(NamedTuple):
    kind: str
    subject: str = ""  # a column, a key, a token or a variable


@dataclass
class Findings:
    """How often each finding was made, and in which file and line first."""

    counts: dict[Finding, int] = field(default_factory=dict)
    first: dict[Finding, tuple[int, int]] = field(default_factory=dict)

    def add(self, finding: Finding, file: int, line: int, count: int = 1) -> None:
        if finding not in self.counts:
            if sum(known.kind == finding.kind for known in self.counts) >= MAX_SUBJECTS:
                finding = finding._replace(subject=_OTHERS)
            self.first.setdefault(finding, (file, line))
        self.counts[finding] = self.counts.get(finding, 0) + count

    def update(self, later: "Findings") -> None:
        for finding, count in later.counts.items():
            self.add(finding, *later.first[finding], count)

    def as_json(self) -> list[list[Any]]:
        """Return each finding as its kind, subject, count, file and line."""
        return [[*finding, count, *self.first[finding]] for finding, count in self.counts.items()]


def describe_finding(kind: str, subject: str, count: int, first: str) -> str:
    """Return the warning for a finding. `first` is the file and line of its first occurrence."""
    unit, what, fix = _MESSAGES[kind]
    quoted = "(various others)" if subject == _OTHERS else quote_short(subject, 60)
    switch = "Set the template's variable for thinking in data.template_kwargs"
    if subject:
        switch = f"Set data.template_kwargs.{subject}=true, and no record's to false"
    counted = f"{count:,} {unit}{'s' * (count != 1)} {what.format(subject=quoted)}"
    return f"{counted} (first at {first})" + (f". {fix.format(switch=switch)}" if fix else "")

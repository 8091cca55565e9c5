"""A translation in progress: our settings, and what became of each of the other trainer's."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from pydantic import ConfigDict, TypeAdapter, ValidationError

from finetune.config.foreign import unmatched
from finetune.config.load import apply_overrides, with_values
from finetune.config.schema import dotted_values
from finetune.utils.errors import InputError
from finetune.utils.text import HIDDEN, redact

Status = Literal["carried", "overridden", "no_effect", "not_carried"]

MAX_SHOWN = 60  # characters of a value
_SECRET_NAME = re.compile(r"(hub|hf|auth|access)_token$|api_?key|secret|password|webhook|^token$")
BLANK = apply_overrides({"model.name": "model", "data.train": "data"})
_OUR_DEFAULTS = dotted_values(BLANK)
# The user's key on the left would have no effect beside a translated key on the right.
_DISPLACED = {
    "train.epochs": "train.steps",
    "train.warmup_steps": "train.warmup_ratio",
    "train.warmup_ratio": "train.warmup_steps",
    "data.eval_fraction": "data.eval",
}


class Refusal(InputError):
    """The file asks for a method that finetune does not have, so no config is written."""


class Packing(NamedTuple):
    """Packed rows that give a step about as many examples as the other trainer's batch has."""

    rows: int
    max_length: int
    examples_per_step: float


class Facts(NamedTuple):
    """What a translation depends on beyond the file. None means that it could not be found out."""

    gpus: int = 1
    default_lora_targets: list[str] | None = None  # PEFT's, for this kind of model
    linear_layers: tuple[str, ...] | None = None  # the paths of those that can have an adapter
    has_experts: bool = False
    chat_template: str | None = None  # the tokenizer's, or "" if it has none
    special_tokens: Mapping[str, Any] | None = None  # the tokenizer's `special_tokens_map`
    data_objective: str | None = None  # the objective that the data's columns suit
    columns: tuple[str, ...] | None = None  # those of the first training record
    conversational: bool | None = None  # whether that record holds a list of messages
    records: tuple[int, ...] | None = None  # the size of each training source
    overlong: int | None = None  # the number of records that exceed `data.max_length`
    can_pack: bool = True  # False for a model that lets packed examples see each other
    packing: Packing | None = None
    steps: int | None = None
    steps_per_epoch: int | None = None


class Entry(NamedTuple):
    """What became of one setting. The fields' names are JSON keys."""

    key: str  # as in `datasets[0].type`
    value: str  # shortened, and with secrets hidden
    status: Status
    to: list[str]  # our keys that it set
    reason: str
    changes_result: bool = False  # whether the model learns something else for lack of it
    is_default: bool = False  # whether the file leaves it at its trainer's default


@dataclass
class Translation:
    trainer: str
    path: Path
    user: Mapping[str, Any]  # the keys that the command line sets, which win
    facts: Facts
    template_path: Path  # where a chat template that the file spells out will be written
    values: dict[str, Any] = field(default_factory=dict)  # by our dotted keys
    comments: dict[str, str] = field(default_factory=dict)  # where each of those comes from
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # assumptions that belong to no single key
    template_text: str | None = None
    examples_per_step: int | None = None  # the other trainer's batch, unless it counts packed rows
    devices: int = 1

    def __getitem__(self, key: str) -> Any:
        """Return the value that our `key` has so far."""
        return self.user.get(key, self.values.get(key, _OUR_DEFAULTS[key]))

    def is_overridden(self, key: str) -> bool:
        return key in self.user or any(_DISPLACED.get(given) == key for given in self.user)

    def put(self, key: str, value: Any, comment: str) -> None:
        if not self.is_overridden(key):
            self.values[key], self.comments[key] = value, comment


class Block:
    """A mapping in the other trainer's file. It records what becomes of each of its keys.

    `carry`, `ignore` and `drop` each settle a key. `close` settles the rest, so none can vanish.
    """

    def __init__(
        self, translation: Translation, values: Mapping[str, Any], origins: Any, prefix: str = ""
    ) -> None:
        """`origins` is the "file:line" of the whole block, or a mapping with that of each key."""
        self.translation, self._values, self._prefix = translation, values, prefix
        self._origins = dict.fromkeys(values, origins) if isinstance(origins, str) else origins
        self._origin = origins if isinstance(origins, str) else str(translation.path)
        self._defaults: dict[str, Any] = {}
        self._settled: set[str] = set()
        self._children: list[Block] = []

    def __contains__(self, name: str) -> bool:
        """Return True if the key is set. These trainers take a null for an unset key."""
        return self._values.get(name) is not None

    def names(self) -> list[str]:
        return [name for name in self._values if name in self]

    def first(self, *names: str) -> str:
        """Return the first of a setting's spellings that is set, or else the first."""
        found = [name for name in names if name in self]
        for other in found[1:]:
            self.ignore(other, f"{found[0]} wins over it")
        return (found or names)[0]

    def get(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        """Return the key's value as a `kind`, or the trainer's `default` if it is unset."""
        if name not in self:
            self._defaults[name] = default
            return default
        try:
            return _adapter(kind).validate_python(self._values[name])
        except ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Input should be ")
            self.fail(name, f"Expected: {expected.partition(', unable')[0]}.")

    def get_list(self, name: str, default: str = "") -> list[str]:
        """Return a list of names, which may be written as one text with commas."""
        value = self.get(name, str | list[str], default)
        items = value.split(",") if isinstance(value, str) else value
        return [item.strip() for item in items if item.strip()]

    def block(self, name: str) -> "Block":
        """Return the mapping under a key, whose own keys are then accounted for."""
        return self._adopt(name, [("", self.get(name, dict[str, Any], {}))])[0]

    def blocks(self, name: str) -> list["Block"]:
        items = self.get(name, list[dict[str, Any]], [])
        return self._adopt(name, [(f"[{index}]", item) for index, item in enumerate(items)])

    def _adopt(self, name: str, items: list[tuple[str, dict[str, Any]]]) -> list["Block"]:
        origin = self._origins.get(name, self._origin)
        children = [
            Block(self.translation, item, origin, f"{self._prefix}{name}{index}.")
            for index, item in items
        ]
        if any(item for _, item in items):
            self._settled.add(name)
        self._children += children
        return children

    def copy(self, name: str, ours: str, kind: Any, default: Any = None) -> None:
        """Carry over a setting that means the same here."""
        if (value := self.get(name, kind, default)) is not None:
            self.carry(name, {ours: value})

    def carry(self, name: str, values: dict[str, Any], note: str = "") -> None:
        """Set our keys from this one, or from its default if it is unset."""
        translation = self.translation
        source = f"from {self._prefix}{name}"
        if name not in self:
            source = f"{translation.trainer}'s default for {name}"
            # A default that is ours too goes without saying, except the rate, which gets tuned.
            values = {k: v for k, v in values.items() if v != translation[k] or k == "train.lr"}
        for key, value in values.items():
            try:
                with_values(BLANK, {key: value})
            except InputError as error:
                self.fail(name, f"Here, {str(error).removeprefix('config: ')}")
            translation.put(key, value, f"{source}; {note}" if note else source)
        if values:
            self.feeds(name, list(values), note)

    def feeds(self, name: str, ours: list[str], note: str = "") -> None:
        """Record that a key has gone into ours, whose values are set elsewhere."""
        if kept := [key for key in ours if not self.translation.is_overridden(key)]:
            self._record(name, "carried", kept, note)
        else:
            self.overridden(name, ours[0])

    def overridden(self, name: str, ours: str) -> None:
        if name in self:
            self._record(name, "overridden", [], f"the command line decides {ours}")

    def ignore(self, name: str, reason: str) -> None:
        """Record that a key has no effect on the result."""
        if name in self:
            self._record(name, "no_effect", [], reason)

    def drop(self, name: str, reason: str, changes_result: bool = True) -> None:
        """Record that a key, or its default, is not carried over, or only in part."""
        self._record(name, "not_carried", [], reason, changes_result)

    def refuse(self, name: str, method: str, fix: str = "") -> NoReturn:
        raise Refusal(
            f"{self._where(name)} asks for {method}, which finetune does not have. "
            + (fix or "It trains with sft, dpo, simpo, orpo, kto and distill.")
        )

    def fail(self, name: str, why: str) -> NoReturn:
        raise InputError(f"{self._where(name)} cannot be translated. {why}")

    def close(self) -> None:
        """Settle every key that is left, in this block and in those inside it."""
        for name, value in self._values.items():
            if name in self._settled:
                continue
            if value is None or value in ([], {}):
                self._record(name, "no_effect", [], "it is empty")
            else:
                effect, reason = unmatched.explain(name, value, self._prefix)
                status: Status = "no_effect" if effect == "none" else "not_carried"
                self._record(name, status, [], reason, effect == "result")
        for child in self._children:
            child.close()

    def _record(
        self, name: str, status: Status, to: list[str], reason: str, changes_result: bool = False
    ) -> None:
        is_default = name not in self and (name not in self._values or status != "no_effect")
        key, entries = self._prefix + name, self.translation.entries
        entry = Entry(key, self._show(name), status, to, reason, changes_result, is_default)
        if name in self._settled:  # A key has one entry, which tells the worst about it.
            for earlier in [other for other in entries if other.key == key]:
                entries.remove(earlier)
                entry = _merge(earlier, entry)
        self._settled.add(name)
        entries.append(entry)

    def _show(self, name: str) -> str:
        value = self._values[name] if name in self else self._defaults.get(name)
        return show(name, value)

    def _where(self, name: str) -> str:
        origin = self._origins.get(name, self._origin)
        return f"{origin}: {self._prefix}{name}: {self._show(name)}"


def show(name: str, value: Any) -> str:
    """Format a setting's value on one short line, with credentials hidden."""
    value = _without_secrets(name, value)
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    text = " ".join(text.split())
    return text if len(text) <= MAX_SHOWN else f"{text[: MAX_SHOWN - 3]}..."


def _without_secrets(name: str, value: Any) -> Any:
    if _SECRET_NAME.search(name.lower()) and not isinstance(value, bool | None):
        return HIDDEN
    if isinstance(value, dict):
        return {key: _without_secrets(key, item) for key, item in value.items()}
    return [_without_secrets("", item) for item in value] if isinstance(value, list) else value


def _merge(earlier: Entry, later: Entry) -> Entry:
    order = ("no_effect", "overridden", "carried", "not_carried")
    worst = max(earlier, later, key=lambda entry: order.index(entry.status))
    reasons = [entry.reason for entry in (earlier, later) if entry.status == worst.status]
    return worst._replace(
        to=list(dict.fromkeys(earlier.to + later.to)),
        reason="; ".join(dict.fromkeys(filter(None, reasons))),
        changes_result=earlier.changes_result or later.changes_result,
    )


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))

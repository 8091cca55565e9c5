"""From `data.train` and `data.eval` to examples, with an account of what became of each record."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import Columns, DataConfig, Source
from finetune.data.build import Builder
from finetune.data.cache import Cached
from finetune.data.encode import Kind
from finetune.data.examples import Examples
from finetune.data.files import File
from finetune.data.fit import Fitted, fit
from finetune.data.layouts import Detector
from finetune.data.prompt import PromptFormat
from finetune.data.sources import locate
from finetune.data.tokenizer import add_special_tokens, choose_template
from finetune.errors import InputError
from finetune.text import listing

log = logging.getLogger(__name__)

CHANGES = {
    "split": "split across rows",
    "turns_apart": "turns made examples of their own",
    "cut": "cut at the start",
    "cut_answers": "answers lost to those cuts",
    "dropped_overlong": "dropped as too long",
    "dropped_empty": "dropped as empty",
    "skipped_broken": "skipped as broken",
}
_HARMLESS = ("split", "turns_apart")


@dataclass(frozen=True)
class Loaded:
    train: Examples
    eval: Examples | None
    sources: list[dict[str, Any]]  # an account of each, the training sources first
    files: list[File]
    highest_token: int
    new_tokens: list[int]  # that the model has never seen
    end_tokens: list[int]  # with which the chat template closes an answer
    template_tokens: list[int]  # the added tokens that the chat template writes, those included
    prompt_format: PromptFormat  # `chat` if any source is one


def load_data(config: DataConfig, tokenizer: PreTrainedTokenizerBase) -> Loaded:
    """`tokenizer` gains the special tokens, and the chat template if the data used it."""
    wanted = {"data.train": config.train, "data.eval": config.eval or []}
    located = {key: locate(sources, config, key) for key, sources in wanted.items()}
    new_tokens = add_special_tokens(tokenizer, config.special_tokens)
    template, template_name = choose_template(tokenizer, config)
    builder = Builder(tokenizer, template, config)

    caches: list[Cached] = []
    examples, accounts = {}, []
    for key, sources in wanted.items():
        places = []
        for source, files in zip(sources, located[key], strict=True):
            cached, reused = builder.load(files, _detector(source, config))
            fitted = fit(cached, files, config, tokenizer.bos_token_id)
            fitted.places["source"] = len(caches)
            accounts.append(_account(key, source, files, cached, fitted) | {"cached": reused})
            _report(accounts[-1])
            places.append(fitted.places)
            caches.append(cached)
        if places:
            stores = [cached.tokens for cached in caches]
            examples[key] = Examples(stores, np.concatenate(places), config.train_on == "all")

    end_tokens, template_tokens = [], []
    has_chat = any((cached.sequences["kind"] == Kind.CHAT).any() for cached in caches)
    if has_chat:
        tokenizer.chat_template = template
        end_tokens = builder.template.end_tokens
        exchange = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        written = tokenizer.encode(builder.template.render(exchange), add_special_tokens=False)
        template_tokens = sorted(set(written) & tokenizer.added_tokens_decoder.keys())
        ending = listing(end_tokens) or "no special token, so the last one gets an EOS"
        log.info("chat: %s; an answer ends with %s", template_name, ending)
    elif config.chat_template != "auto":
        raise InputError(
            "data.chat_template: no source is a chat. Set data.format=chat to put prompts and "
            "completions into the template, or unset it."
        )
    return Loaded(
        examples["data.train"],
        examples.get("data.eval"),
        accounts,
        [file for sources in located.values() for files in sources for file in files],
        max(cached.facts["highest_token"] for cached in caches),
        new_tokens,
        tokenizer.convert_tokens_to_ids(end_tokens),
        template_tokens,
        "chat" if has_chat else "raw",
    )


def _detector(source: Source, config: DataConfig) -> Detector:
    """A source that sets its format or its columns takes neither from `data`."""
    if source.format or source.columns:
        return Detector(source.format or "auto", source.columns or Columns())
    return Detector(config.format, config.columns)


def _account(
    key: str, source: Source, files: Sequence[File], cached: Cached, fitted: Fitted
) -> dict[str, Any]:
    facts = cached.facts
    return {
        "key": key,
        "path": source.path,
        "files": len(files),
        "layouts": facts["layouts"],
        "examples": len(fitted.places),
        "tokens": int(fitted.places["length"].sum(dtype=np.int64)),
        **asdict(fitted.tally),
        "first": {name: origins for name, origins in fitted.first.items() if origins},
        "broken": [f"{files[file].name}:{line}: {why}" for file, line, why in facts["broken"]],
        "notes": [f"{files[file].name}: {note}" for file, note in facts["notes"]],
    }


def describe_changes(account: dict[str, Any], origins: bool = True) -> list[str]:
    """Such as `3 dropped as too long (a.jsonl:2, ...)`."""
    changes = []
    for name, label in CHANGES.items():
        if count := account[name]:
            first = account["first"].get(name, [])[:3] if origins and name not in _HARMLESS else []
            more = ", ..." if count > len(first) else ""
            changes.append(f"{count:,} {label}" + (f" ({listing(first)}{more})" if first else ""))
    return changes


def _report(account: dict[str, Any]) -> None:
    name, changes = "{key}: {path}".format(**account), describe_changes(account)
    for note in account["notes"]:
        log.warning("%s", note)
    for fault in account["broken"]:
        log.warning("skipped %s", fault)
    if not account["records"]:
        raise InputError(f"{name} holds no records. Add some.")
    outcome = "{examples:,} examples from {records:,} records".format(**account)
    if not account["examples"]:
        cure = "Raise data.max_length." if account["dropped_overlong"] else "Add text to train on."
        cure = "Mend the records." if account["skipped_broken"] else cure
        raise InputError(f"{name}: {outcome}; {', '.join(changes)}. {cure}")
    reused = ", from the token cache" if account["cached"] else ""
    log.info("%s: %s, read as %s%s", name, outcome, listing(account["layouts"]), reused)
    if changes:
        lost = any(account[change] for change in CHANGES if change not in _HARMLESS)
        log.log(logging.WARNING if lost else logging.INFO, "%s: %s", name, ", ".join(changes))

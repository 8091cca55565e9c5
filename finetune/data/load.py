"""From `data.train` and `data.eval` to examples, with an account of what became of each record."""

import datetime
import logging
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import Columns, DataConfig, Source
from finetune.data.account import SourceStats, describe_check, log_stats, source_stats
from finetune.data.chat.prompt import PromptFormat
from finetune.data.chat.selection import choose_template
from finetune.data.check import DataCheck
from finetune.data.examples import Examples
from finetune.data.io.files import File
from finetune.data.io.layouts import Detector
from finetune.data.io.sources import locate
from finetune.data.packing.fit import fit
from finetune.data.pins import Pins
from finetune.data.tokenize.build import TokenCache
from finetune.data.tokenize.cache import TokenizedSource
from finetune.data.tokenize.encode import Kind
from finetune.data.tokenize.legacy import LegacyTokenCache
from finetune.data.tokenizer import add_special_tokens
from finetune.utils.errors import InputError
from finetune.utils.text import listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    train: Examples
    eval: Examples | None
    sources: list[SourceStats]  # the training sources first
    files: list[File]
    highest_token: int
    new_tokens: list[int]  # that the model has never seen
    end_tokens: list[int]  # with which the chat template closes an answer
    prompt_format: PromptFormat  # `chat` if any source is one
    pins: Pins  # with which a later start gets these very examples


def load_data(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    pins: Pins | None = None,
    legacy: bool = False,
) -> Loaded:
    """`tokenizer` gains the special tokens, and the chat template if the data used it.

    `pins` are those of the run's first start. With `legacy`, the tokens are those that a run with
    format-1 checkpoints had.
    """
    pins = pins.model_copy(deep=True) if pins else Pins()
    sources_by_key = {"data.train": config.train, "data.eval": config.eval or []}
    files_by_key = {
        key: locate(sources, config, key, pins) for key, sources in sources_by_key.items()
    }
    template = choose_template(tokenizer, config)
    new_tokens = add_special_tokens(tokenizer, config.special_tokens, template.tokens)
    date = pins.template_date or datetime.date.today()
    cache = (LegacyTokenCache if legacy else TokenCache)(tokenizer, template.source, config, date)
    check = DataCheck(tokenizer, cache.template, template.source)

    tokenized: list[TokenizedSource] = []
    examples, all_stats = {}, []
    for key, sources in sources_by_key.items():
        places = []
        for source, files in zip(sources, files_by_key[key], strict=True):
            tokens, reused = cache.load(files, _detector(source, config))
            fitted = fit(tokens, files, config, tokenizer.bos_token_id)
            fitted.places["source"] = len(tokenized)
            stats = source_stats(files, tokens, fitted, check, config.train_on == "all")
            all_stats.append({"key": key, "path": source.path, **stats, "cached": reused})
            log_stats(all_stats[-1])
            places.append(fitted.places)
            tokenized.append(tokens)
        if places:
            stores = [tokens.tokens for tokens in tokenized]
            examples[key] = Examples(stores, np.concatenate(places), config.train_on == "all")

    end_tokens = []
    has_chat = any((tokens.sequences["kind"] == Kind.CHAT).any() for tokens in tokenized)
    pins.template_date = cache.date if has_chat else None
    if has_chat:
        tokenizer.chat_template = template.source
        end_tokens = cache.template.end_tokens
        ending = listing(end_tokens) or "no special token, so each gets an EOS"
        dated = f", dated {cache.date}" if cache.date else ""
        log.info("chat: %s%s; an answer ends with %s", template.name, dated, ending)
    elif config.chat_template != "auto" or config.template_kwargs:
        key = "data.template_kwargs" if config.chat_template == "auto" else "data.chat_template"
        raise InputError(
            f"{key}: no source is a chat. Set data.format=chat to put prompts and completions "
            "into the template, or unset it."
        )
    if not legacy:
        log.info("data check: %s", describe_check(all_stats))
    return Loaded(
        examples["data.train"],
        examples.get("data.eval"),
        all_stats,
        [file for sources in files_by_key.values() for files in sources for file in files],
        max(tokens.metadata["highest_token"] for tokens in tokenized),
        new_tokens,
        tokenizer.convert_tokens_to_ids(end_tokens),
        "chat" if has_chat else "raw",
        pins,
    )


def _detector(source: Source, config: DataConfig) -> Detector:
    """A source that sets its format or its columns takes neither from `data`."""
    if source.format or source.columns:
        return Detector(source.format or "auto", source.columns or Columns())
    return Detector(config.format, config.columns)

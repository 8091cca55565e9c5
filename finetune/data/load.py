"""Load `data.train` and `data.eval` as examples, with statistics on what became of the records."""

import datetime
import logging
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.config.schema import PREFERENCE_OBJECTIVES, DataConfig, ObjectiveName
from finetune.data.chat.prompt import PromptFormat
from finetune.data.chat.selection import choose_template
from finetune.data.check import DataCheck
from finetune.data.examples import Examples
from finetune.data.io.files import File
from finetune.data.io.preference_layouts import detector_for
from finetune.data.io.sources import locate
from finetune.data.origins import SourceOrigins
from finetune.data.packing.fit import fit
from finetune.data.pins import Pins
from finetune.data.stats import SourceStats, describe_check, log_stats, source_stats
from finetune.data.tokenize.cache import TokenCache, TokenizedSource
from finetune.data.tokenize.encode import Kind
from finetune.data.tokenize.legacy import LegacyTokenCache
from finetune.data.tokenize.preferences import PreferenceTokenCache
from finetune.data.tokenizer import add_special_tokens
from finetune.utils.errors import InputError
from finetune.utils.text import join_names

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedData:
    train: Examples
    eval: Examples | None
    sources: list[SourceStats]  # the training sources first
    files: list[File]
    highest_token: int  # the largest token id in the data
    new_tokens: list[int]  # the ids that were added to the tokenizer
    end_tokens: list[int]  # the ids with which the chat template ends an answer
    prompt_format: PromptFormat  # `chat` if any source holds conversations
    pins: Pins  # what a resumed run needs to get the same examples
    origins: list[SourceOrigins]  # for each source, the way from an example back to its record
    system_prompt: str | None  # set if all training examples have the same one


def load_data(
    config: DataConfig,
    tokenizer: PreTrainedTokenizerBase,
    pins: Pins | None = None,
    legacy: bool = False,
    objective: ObjectiveName = "sft",
    eval_only: bool = False,
) -> LoadedData:
    """Locate, tokenize, fit and check every source.

    This changes `tokenizer`: it gains the special tokens, and the chat template if one is used.
    A resumed run passes the `pins` of its first start. `legacy` asks for a format-1 run's tokens.
    A preference `objective` reads pairs or labels. A pair gives two examples, the chosen one first.
    With `eval_only`, `data.train` is not opened, and gives no examples.
    """
    pins = pins.model_copy(deep=True) if pins else Pins()
    splits = {} if eval_only else {"data.train": config.train}
    splits["data.eval"] = config.eval or []
    located = {key: locate(sources, config, key, pins) for key, sources in splits.items()}
    template = choose_template(tokenizer, config)
    new_tokens = add_special_tokens(tokenizer, config.special_tokens, template.tokens)
    date = pins.template_date or datetime.date.today()
    cache_class = LegacyTokenCache if legacy else TokenCache
    if objective in PREFERENCE_OBJECTIVES:
        cache_class = PreferenceTokenCache
    cache = cache_class(tokenizer, template.source, config, date)
    check = DataCheck(tokenizer, cache.template)

    tokenized: list[TokenizedSource] = []
    examples, all_stats, origins = {}, [], []
    for key, sources in splits.items():
        places = []
        for source, files in zip(sources, located[key], strict=True):
            detector = detector_for(source, config, objective)
            cached, reused = cache.load(files, detector)
            origins.append(SourceOrigins(files, cached.sequences, detector, config.encoding))
            fitted = fit(cached, files, config, tokenizer.bos_token_id)
            fitted.places["source"] = len(tokenized)
            stats = source_stats(files, cached, fitted, check, config.train_on == "all")
            all_stats.append({"key": key, "path": source.path, **stats, "cached": reused})
            log_stats(all_stats[-1])
            places.append(fitted.places)
            tokenized.append(cached)
        if places:
            stores = [cached.tokens for cached in tokenized]
            examples[key] = Examples(stores, np.concatenate(places), config.train_on == "all")

    end_tokens = []
    has_chat = any((cached.sequences["kind"] == Kind.CHAT).any() for cached in tokenized)
    pins.template_date = cache.date if has_chat else None
    if has_chat:
        tokenizer.chat_template = template.source
        end_tokens = cache.template.end_tokens
        ending = join_names(end_tokens) or "no special token, so each gets an EOS"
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
    trained = tokenized[: len(splits.get("data.train") or ())]
    system_prompts = {text for cached in trained for text in cached.metadata["system_prompts"]}
    return LoadedData(
        examples.get("data.train") or Examples.of([]),
        examples.get("data.eval"),
        all_stats,
        [file for sources in located.values() for files in sources for file in files],
        max(cached.metadata["highest_token"] for cached in tokenized),
        new_tokens,
        tokenizer.convert_tokens_to_ids(end_tokens),
        "chat" if has_chat else "raw",
        pins,
        origins,
        (system_prompts.pop() or None) if len(system_prompts) == 1 else None,
    )

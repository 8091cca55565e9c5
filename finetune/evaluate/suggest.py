"""Propose a metric and an answer length from the data's own answers."""

import json
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.config import Config
from finetune.data.load import LoadedData
from finetune.data.packing.corpus import Corpus
from finetune.evaluate.extract import NUMBER, stated_letter
from finetune.evaluate.metrics import BUILT_IN
from finetune.evaluate.questions import Exchange, sample_exchanges

SAMPLED_ANSWERS = 256  # of the training examples, beside the held-out ones
MIN_SHARE = 0.9  # of the answers, which must have a metric's form
MAX_EXACT_WORDS, MAX_EXACT_CHARACTERS = 5, 48
MIN_NEW_TOKENS = 32
HEADROOM = 1.25  # A model's answers run longer than the references.

_FENCE = re.compile(r"\A```\w*|```\Z")
_UNIT = r"[\s$%*}.]*"
_ONLY_NUMBER = re.compile(rf"[$€£¥₹]?{NUMBER.pattern}{_UNIT}")
_STATED_NUMBER = re.compile(
    rf"(?:####|\\boxed\{{|(?i:answer(?: is)?:?))[\s$€£¥₹*\\]*{NUMBER.pattern}\D{{0,24}}\Z"
)
# A sentence that ends in a number and perhaps its unit, which a line of code seldom does.
_CLOSING_NUMBER = re.compile(r"\b[a-z]+ [$€£¥₹-]?\d[\d,./]*%?(?: [a-z]+){0,2}\.?\Z")
_CODE = re.compile(r"[_;{}]|\b(?:select|return)\b", re.IGNORECASE)


def suggest_metric(
    config: Config, data: LoadedData, corpus: Corpus, tokenizer: PreTrainedTokenizerBase
) -> str | None:
    """Return a metric that suits the answers, or None for free-form text or with none held out."""
    held_out, trained = _sample(config, data, corpus, tokenizer)
    return metric_for([exchange.reference for exchange in held_out + trained]) if held_out else None


def suggest_max_new_tokens(
    config: Config, data: LoadedData, corpus: Corpus, tokenizer: PreTrainedTokenizerBase
) -> int:
    """Return a length that holds nearly all answers, or `eval.max_new_tokens` if there are none."""
    held_out, trained = _sample(config, data, corpus, tokenizer)
    return (
        max_new_tokens_for(held_out + trained) if held_out + trained else config.eval.max_new_tokens
    )


def metric_for(references: Sequence[str]) -> str | None:
    """Return the built-in metric whose form most references have, if it can score all of them."""
    forms: list[tuple[str, Callable[[str], object]]] = [
        ("json", _is_json),
        ("choice", stated_letter),
        ("number", lambda text: _ONLY_NUMBER.fullmatch(text) or _STATED_NUMBER.search(text)),
        ("exact", _is_short),
        ("number", lambda text: _CLOSING_NUMBER.search(text) and not _CODE.search(text)),
    ]
    for name, has_form in forms:
        is_usual = sum(bool(has_form(text)) for text in references) >= MIN_SHARE * len(references)
        if is_usual and all(BUILT_IN[name].read(text) is not None for text in references):
            return name
    return None


def max_new_tokens_for(exchanges: Sequence[Exchange]) -> int:
    """Return the answers' 99th percentile in tokens, with headroom, as a multiple of 16."""
    lengths = [exchange.answer_tokens for exchange in exchanges]
    longest = int(np.percentile(lengths, 99, method="higher"))
    return max(MIN_NEW_TOKENS, 16 * math.ceil(HEADROOM * longest / 16))


def _sample(
    config: Config, data: LoadedData, corpus: Corpus, tokenizer: PreTrainedTokenizerBase
) -> tuple[list[Exchange], list[Exchange]]:
    """Return the held-out answers that `eval.metric` would score, and some training answers."""
    seed = config.train.seed
    return (
        sample_exchanges(corpus.eval.examples, data, tokenizer, config.eval.max_examples, seed),
        sample_exchanges(corpus.train.examples, data, tokenizer, SAMPLED_ANSWERS, seed),
    )


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(_FENCE.sub("", text), strict=False), dict | list)
    except (ValueError, RecursionError):
        return False


def _is_short(text: str) -> bool:
    return len(text) <= MAX_EXACT_CHARACTERS and len(text.split()) <= MAX_EXACT_WORDS

"""A tokenizer's special tokens: those that it has, and those that the config adds."""

import logging
import re
from collections.abc import Iterable, Mapping

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from finetune.utils.text import listing

log = logging.getLogger(__name__)


def add_special_tokens(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], for_template: Mapping[str, bool]
) -> list[int]:
    """Make each a single token. Returns the ids that the tokenizer did not have.

    `for_template` holds the tokens that the chat template needs, and whether each is special.
    """
    known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=False) for t in tokens], True)
    if tokens:
        count = len(tokenizer) - known
        log.info("data.special_tokens: %s; %d of them are new", listing(tokens), count)
    if missing := [token for token in for_template if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens(
            [AddedToken(t, special=for_template[t], normalized=False) for t in missing]
        )
        log.info("data.chat_template: the tokenizer gains %s", listing(missing))
    return list(range(known, len(tokenizer)))


def leading_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that inference puts before a plain prompt: a BOS, or none."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: probe["special_tokens_mask"].index(0)]


def special_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return any_of([*added, *tokenizer.all_special_tokens])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `texts`, and nothing if there are none."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

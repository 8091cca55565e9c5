"""Turn examples into questions: the tokens before an example's last answer, and that answer."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.data.examples import Examples, trained_spans
from finetune.data.load import LoadedData
from finetune.data.tokenizer import leading_special_ids
from finetune.evaluate.answers import Detokenizer
from finetune.evaluate.final_answer import FinalAnswers
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

_SAMPLE_STREAM = 2  # keeps this draw apart from the others that `train.seed` starts


class Question(NamedTuple):
    prompt: list[int]  # the tokens that training puts before the answer
    reference: str  # that answer's text, after any reasoning and without its stop token
    record: dict[str, Any]  # as the user's file has it
    where: str  # FILE:LINE


class Exchange(NamedTuple):
    """An example's last answer with its prompt. Unlike a `Question`, it needs no file read."""

    source: int
    start: int  # of the example, among its source's tokens
    prompt: list[int]
    reference: str
    answer_tokens: int  # with the reasoning and the stop token


def choose_exchanges(
    examples: Examples,
    data: LoadedData,
    tokenizer: PreTrainedTokenizerBase,
    limit: int | None,
    seed: int,
    key: str,
) -> list[Exchange]:
    """Return `sample_exchanges`, warn of examples that give none, and refuse an empty result."""
    exchanges = sample_exchanges(examples, data, tokenizer, limit, seed)
    good = examples.take(examples.desirable)
    if not len(good):
        raise InputError(
            f"{key}: every example to score is labelled bad, so none has a reference answer. "
            "Hold out some good ones, with data.eval."
        )
    if not exchanges:
        raise InputError(
            f"{key}: the examples are plain text, or have no answer after a prompt, so there is "
            "nothing to score. Give prompts with completions, or chats, or go by the held-out loss."
        )
    is_sample = len(exchanges) == limit
    if left_out := len(good) - len(_without_text(good, data) if is_sample else exchanges):
        log.warning(
            "%s: %s of the %s examples are not scored, as they are plain text or have no answer "
            "after a prompt",
            *(key, f"{left_out:,}", f"{len(good):,}"),
        )
    return exchanges


def sample_exchanges(
    examples: Examples,
    data: LoadedData,
    tokenizer: PreTrainedTokenizerBase,
    limit: int | None,
    seed: int,
) -> list[Exchange]:
    """Draw up to `limit` of the examples that have a good answer. A larger draw holds a smaller."""
    examples = _without_text(examples.take(examples.desirable), data)
    in_file_order = np.lexsort((examples.places["start"], examples.places["source"]))
    drawn = np.random.default_rng([seed, _SAMPLE_STREAM]).permutation(in_file_order)
    return sorted(islice(_exchanges(examples.take(drawn), data, tokenizer), limit))


def questions_of(exchanges: Sequence[Exchange], data: LoadedData) -> list[Question]:
    """Add each exchange's record, which is read from its file again."""
    origins = [data.origins[exchange.source].origin(exchange.start) for exchange in exchanges]
    pairs = list(zip(exchanges, origins, strict=True))
    records = [
        source.read({origin for exchange, origin in pairs if exchange.source == index})
        for index, source in enumerate(data.origins)
    ]
    return [Question(e.prompt, e.reference, records[e.source][o], o.where) for e, o in pairs]


def _without_text(examples: Examples, data: LoadedData) -> Examples:
    is_text = np.zeros(len(examples), bool)
    for index, source in enumerate(data.origins):
        members = examples.places["source"] == index
        is_text[members] = source.are_plain_text(examples.places["start"][members])
    return examples.take(~is_text)


def _exchanges(
    examples: Examples, data: LoadedData, tokenizer: PreTrainedTokenizerBase
) -> Iterator[Exchange]:
    final_answers, bos_ids = FinalAnswers(tokenizer), leading_special_ids(tokenizer)
    stop_ids = {tokenizer.eos_token_id, *data.end_tokens}
    for index, place in enumerate(examples.places):
        source, start, length = (int(place[name]) for name in ("source", "start", "length"))
        # The stored loss mask marks the answers even under `data.train_on=all`. An example that
        # was cut to fit ends with a whole answer.
        if not len(spans := trained_spans(examples.stores[source][start : start + length])):
            continue
        first, end = spans[-1].tolist()
        ids = examples[index].input_ids.tolist()
        if (prompt := ids[:first]) in ([], bos_ids):
            continue
        answer = Detokenizer(tokenizer, prompt, stop_ids).finish(ids[first:end])
        if reference := final_answers.extract(prompt, answer.text):
            yield Exchange(source, start, prompt, reference, answer.tokens)

"""The whole data pipeline: from the config to packed training and evaluation rows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from datasets import Dataset, Features, Value
from transformers import PreTrainedTokenizerBase

from finetune.batch import BatchShape, Example, Row
from finetune.config.schema import Config, DataConfig
from finetune.data.formats import Pair, format_records
from finetune.data.pack import pack
from finetune.data.read import find_files, read_records
from finetune.data.tokenize import Encoder, Tally
from finetune.errors import InputError

log = logging.getLogger(__name__)

TILE = 128  # the attention kernels' block of tokens
_FEATURES = Features({column: Value("large_string") for column in Pair._fields})


@dataclass(frozen=True)
class Corpus:
    train: Sequence[Row]
    eval: Sequence[Row]
    max_length: int

    def shape(self, rows: int) -> BatchShape:
        """The smallest shape of `rows` rows that any batch of this data fits into."""
        lengths = [[len(e.input_ids) for e in row] for row in (*self.train, *self.eval)]
        longest_row = max(map(sum, lengths))
        return BatchShape(
            rows=rows,
            length=min(self.max_length, math.ceil(longest_row / TILE) * TILE),
            longest_example=max(map(max, lengths)),
            most_examples=max(map(len, lengths)),
        )


def load_examples(
    sources: Sequence[str], key: str, config: DataConfig, tokenizer: PreTrainedTokenizerBase
) -> tuple[list[Example], Tally]:
    """The tokenized examples of `sources`, in input order. `key` names them in messages."""
    pairs = [
        pair._asdict()
        for path in find_files(sources, key)
        for pair in format_records(read_records(path), config)
    ]
    if not pairs:
        raise InputError(f"{key}: {', '.join(sources)} holds no records. Add some.")
    encoder = Encoder(tokenizer, config)
    examples = list(encoder.encode(Dataset.from_list(pairs, features=_FEATURES)))
    tally = encoder.tally
    outcome = (
        f"{key}: {len(examples):,} examples from {tally.records:,} records "
        f"(split {tally.split}, prompts cut {tally.cut}, dropped as too long "
        f"{tally.dropped_overlong}, dropped as empty {tally.dropped_empty})"
    )
    if not examples:
        cure = "Raise data.max_length." if tally.dropped_overlong else "Add text to train on."
        raise InputError(f"{outcome}. {cure}")
    log.info(outcome)
    return examples, tally


def load_corpus(config: Config, tokenizer: PreTrainedTokenizerBase) -> Corpus:
    data = config.data
    train, _ = load_examples(data.train, "data.train", data, tokenizer)
    held_out = load_examples(data.eval, "data.eval", data, tokenizer)[0] if data.eval else None
    return build_corpus(train, held_out, config)


def build_corpus(train: list[Example], held_out: list[Example] | None, config: Config) -> Corpus:
    """Split off an eval set unless there is one, then shuffle and pack."""
    random = np.random.default_rng(config.train.seed)
    if held_out is None:
        train, held_out = _hold_out(train, config.data.eval_fraction, random)
    if config.train.shuffle:
        train = [train[index] for index in random.permutation(len(train))]
    data = config.data
    return Corpus(_rows(train, data), _rows(held_out, data), data.max_length)


def _hold_out(
    examples: list[Example], fraction: float, random: np.random.Generator
) -> tuple[list[Example], list[Example]]:
    if not fraction:
        return examples, []
    count = min(max(round(fraction * len(examples)), 1), len(examples) - 1)
    if not count:
        log.warning("data.eval_fraction: one example cannot be split, so there is no eval set")
    chosen = set(random.permutation(len(examples))[:count].tolist())
    kept = [example for index, example in enumerate(examples) if index not in chosen]
    return kept, [examples[index] for index in sorted(chosen)]


def _rows(examples: list[Example], config: DataConfig) -> list[Row]:
    if not config.packing:
        return [[example] for example in examples]
    lengths = [len(example.input_ids) for example in examples]
    return [[examples[index] for index in row] for row in pack(lengths, config.max_length)]

"""From examples to the rows that a run trains and evaluates on."""

import logging
import math
from array import array
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from finetune.config.schema import Config, DataConfig
from finetune.data.batch import TILE, BatchShape
from finetune.data.examples import Examples, Rows
from finetune.data.packing.mix import count_overlap, hold_out, weigh
from finetune.data.packing.pack import pack

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows
    max_length: int
    overlap: int = 0  # held-out examples that are training examples too

    def shape(self, rows: int) -> BatchShape:
        """The smallest shape of `rows` rows that any batch of this data fits into."""
        parts = [part for part in (self.train, self.eval) if part]
        longest_row = max(int(part.lengths.max()) for part in parts)
        return BatchShape(
            rows=rows,
            length=min(self.max_length, math.ceil(longest_row / TILE) * TILE),
            longest_example=max(int(part.examples.lengths.max()) for part in parts),
            most_examples=max(int(part.sizes.max()) for part in parts),
        )

    @cached_property
    def digest(self) -> str:
        """Of every token and label, in its row. Checkpoints store it, so it must stay as it is."""
        total = xxhash.xxh3_128()
        for rows in (self.train, self.eval):
            total.update(np.array([len(rows), *rows.sizes], "<i8").data)
            total.update(rows.examples.lengths.astype("<i4").data)
            for example in rows.examples:
                total.update(example.input_ids.data)
                total.update(example.labels.data)
        return total.hexdigest()


def build_corpus(train: Examples, held_out: Examples | None, config: Config) -> Corpus:
    """Split off an eval set unless there is one, then weigh, shuffle and pack."""
    data, random = config.data, np.random.default_rng(config.train.seed)
    if held_out is None:
        train, held_out = hold_out(train, data.eval_fraction, random)
    if overlap := count_overlap(train, held_out):
        log.warning(
            "%s of the %s eval examples also occur in the training set, so the held-out loss "
            "will look better than it is. Remove the duplicates",
            f"{overlap:,}",
            f"{len(held_out):,}",
        )
    train = weigh(train, data.train, random)
    if config.train.shuffle:
        train = train.take(random.permutation(len(train)))
    return Corpus(_rows(train, data), _rows(held_out, data), data.max_length, overlap)


def _rows(examples: Examples, config: DataConfig) -> Rows:
    if not config.packing:
        return Rows(examples, np.ones(len(examples), int))
    order, sizes = array("q"), array("q")
    for row in pack(array("i", examples.lengths.tobytes()), config.max_length):
        order.extend(row)
        sizes.append(len(row))
    return Rows(examples.take(np.asarray(order)), np.asarray(sizes))

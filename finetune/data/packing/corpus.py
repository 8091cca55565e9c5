"""From examples to the rows that a run trains and evaluates on."""

import logging
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from finetune.config.schema import Config, DataConfig, Source
from finetune.data.batch import TILE, BatchShape
from finetune.data.examples import Examples, Rows, unmark
from finetune.data.packing.pack import pack
from finetune.utils.errors import InputError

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
            batch_size=rows,
            seq_len=min(self.max_length, math.ceil(longest_row / TILE) * TILE),
            max_seqlen=max(int(part.examples.lengths.max()) for part in parts),
            max_examples_per_row=max(int(part.sizes.max()) for part in parts),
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


MAX_GROWTH = 100  # of an epoch, through weights
_PROBES = 8


def hold_out(
    examples: Examples, fraction: float, random: np.random.Generator
) -> tuple[Examples, Examples]:
    held = np.zeros(len(examples), bool)
    if fraction:
        count = min(max(round(fraction * len(examples)), 1), len(examples) - 1)
        if not count:
            log.warning("data.eval_fraction: one example cannot be split, so there is no eval set")
        held[random.permutation(len(examples))[:count]] = True
    return examples.take(~held), examples.take(held)


def weigh(examples: Examples, sources: Sequence[Source], random: np.random.Generator) -> Examples:
    """Repeat sources until each has its weight's share of the tokens. Nothing is left out."""
    if not sources[0].weight:
        return examples
    members = [np.flatnonzero(examples.places["source"] == index) for index in range(len(sources))]
    tokens = np.array([examples.lengths[indices].sum(dtype=np.int64) for indices in members])
    if not tokens.all():
        raise InputError(
            f"data.eval_fraction: all of {sources[int(tokens.argmin())].path} was held out, so it "
            "cannot have its weight. Set data.eval, or data.eval_fraction=0."
        )
    weights = np.array([source.weight for source in sources])
    with np.errstate(all="ignore"):
        passes = weights / tokens / (weights / tokens).min()
    if not passes @ tokens <= MAX_GROWTH * tokens.sum():
        raise InputError(
            f"data.train: these weights would repeat {sources[passes.argmax()].path} "
            f"{passes.max():,.0f} times, and make an epoch more than {MAX_GROWTH} times the data. "
            "Bring them nearer to the sources' sizes."
        )
    chosen = []
    for source, indices, times, weight in zip(sources, members, passes, weights, strict=True):
        whole, extra = divmod(round(times * len(indices)), len(indices))
        chosen += [np.tile(indices, whole), np.sort(random.permutation(indices)[:extra])]
        share = f"{weight / weights.sum():.1%}"
        log.info("%s: %s of the tokens, seen %.2f times an epoch", source.path, share, times)
    return examples.take(np.concatenate(chosen))


def count_overlap(train: Examples, held_out: Examples) -> int:
    """How many held-out examples are also training examples, token for token."""
    if not len(held_out):
        return 0
    train_marks, held_marks = _marks(train), _marks(held_out)
    suspects = held_out.take(np.isin(held_marks, train_marks))
    wanted = [hash(example.input_ids.tobytes()) for example in suspects]
    unseen = set(wanted)
    for example in train.take(np.isin(train_marks, held_marks)):
        unseen.discard(hash(example.input_ids.tobytes()))
        if not unseen:
            break
    return sum(digest not in unseen for digest in wanted)


def _marks(examples: Examples) -> NDArray[np.int64]:
    """Equal for equal examples, and seldom for others: their length and a few of their tokens."""
    marks = examples.lengths.astype(np.int64)
    for source, store in enumerate(examples.stores):
        own = examples.places["source"] == source
        starts, lengths = examples.places["start"][own], marks[own]
        mark = lengths
        for probe in range(_PROBES):
            marked = store[starts + 1 + (lengths - 1) * probe // _PROBES]
            mark = mark * 1_000_003 + unmark(marked)
        marks[own] = mark
    return marks

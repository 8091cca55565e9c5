"""Build a run's train and eval rows: hold out, mix the sources by weight, shuffle and pack."""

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
from finetune.data.examples import Examples, Rows, from_signed
from finetune.data.packing.pack import pack
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_GROWTH = 100  # the factor by which the sources' weights may lengthen an epoch
_FINGERPRINT_TOKENS = 8


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows
    max_length: int
    overlap: int = 0  # held-out examples that are training examples too

    def shape(self, batch_size: int) -> BatchShape:
        """Return the smallest shape of `batch_size` rows that fits any micro-batch of this data."""
        splits = [rows for rows in (self.train, self.eval) if rows]
        longest_row = max(int(rows.lengths.max()) for rows in splits)
        return BatchShape(
            batch_size=batch_size,
            seq_len=min(self.max_length, math.ceil(longest_row / TILE) * TILE),
            max_seqlen=max(int(rows.examples.lengths.max()) for rows in splits),
            max_examples_per_row=max(int(rows.sizes.max()) for rows in splits),
        )

    @cached_property
    def digest(self) -> str:
        """A hash of every row's tokens and labels. Checkpoints store it, so it must not change."""
        hasher = xxhash.xxh3_128()
        for rows in (self.train, self.eval):
            hasher.update(np.array([len(rows), *rows.sizes], "<i8").data)
            hasher.update(rows.examples.lengths.astype("<i4").data)
            for example in rows.examples:
                hasher.update(example.input_ids.data)
                hasher.update(example.labels.data)
        return hasher.hexdigest()


def build_corpus(train: Examples, held_out: Examples | None, config: Config) -> Corpus:
    """Build the rows. If `held_out` is None, the eval set is split off from `train`."""
    data, rng = config.data, np.random.default_rng(config.train.seed)
    if held_out is None:
        train, held_out = hold_out(train, data.eval_fraction, rng)
    if overlap := count_overlap(train, held_out):
        log.warning(
            "%s of the %s eval examples also occur in the training set, so the held-out loss "
            "will look better than it is. Remove the duplicates",
            f"{overlap:,}",
            f"{len(held_out):,}",
        )
    train = mix_sources(train, data.train, rng)
    if config.train.shuffle:
        train = train.take(rng.permutation(len(train)))
    return Corpus(_make_rows(train, data), _make_rows(held_out, data), data.max_length, overlap)


def _make_rows(examples: Examples, config: DataConfig) -> Rows:
    if not config.packing:
        return Rows(examples, np.ones(len(examples), int))
    order, sizes = array("q"), array("q")
    for row in pack(array("i", examples.lengths.tobytes()), config.max_length):
        order.extend(row)
        sizes.append(len(row))
    return Rows(examples.take(np.asarray(order)), np.asarray(sizes))


def hold_out(
    examples: Examples, fraction: float, rng: np.random.Generator
) -> tuple[Examples, Examples]:
    is_eval = np.zeros(len(examples), bool)
    if fraction:
        count = min(max(round(fraction * len(examples)), 1), len(examples) - 1)
        if not count:
            log.warning("data.eval_fraction: one example cannot be split, so there is no eval set")
        is_eval[rng.permutation(len(examples))[:count]] = True
    return examples.take(~is_eval), examples.take(is_eval)


def mix_sources(
    examples: Examples, sources: Sequence[Source], rng: np.random.Generator
) -> Examples:
    """Repeat sources until each has its weight's share of the tokens. No example is left out."""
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
        repeats = weights / tokens / (weights / tokens).min()
    if not repeats @ tokens <= MAX_GROWTH * tokens.sum():
        raise InputError(
            f"data.train: these weights would repeat {sources[repeats.argmax()].path} "
            f"{repeats.max():,.0f} times, and make an epoch more than {MAX_GROWTH} times the data. "
            "Bring them nearer to the sources' sizes."
        )
    chosen = []
    for source, indices, times, weight in zip(sources, members, repeats, weights, strict=True):
        whole, extra = divmod(round(times * len(indices)), len(indices))
        chosen += [np.tile(indices, whole), np.sort(rng.permutation(indices)[:extra])]
        share = f"{weight / weights.sum():.1%}"
        log.info("%s: %s of the tokens, seen %.2f times an epoch", source.path, share, times)
    return examples.take(np.concatenate(chosen))


def count_overlap(train: Examples, held_out: Examples) -> int:
    """Count the held-out examples that are also training examples, token for token."""
    if not len(held_out):
        return 0
    train_keys, eval_keys = _fingerprints(train), _fingerprints(held_out)
    candidates = held_out.take(np.isin(eval_keys, train_keys))
    hashes = [hash(example.input_ids.tobytes()) for example in candidates]
    unseen = set(hashes)
    for example in train.take(np.isin(train_keys, eval_keys)):
        unseen.discard(hash(example.input_ids.tobytes()))
        if not unseen:
            break
    return sum(digest not in unseen for digest in hashes)


def _fingerprints(examples: Examples) -> NDArray[np.int64]:
    """Hash each example's length and a few of its tokens, as a cheap test for equality."""
    fingerprints = examples.lengths.astype(np.int64)
    for source, store in enumerate(examples.stores):
        in_source = examples.places["source"] == source
        starts, lengths = examples.places["start"][in_source], fingerprints[in_source]
        fingerprint = lengths
        for index in range(_FINGERPRINT_TOKENS):
            signed = store[starts + 1 + (lengths - 1) * index // _FINGERPRINT_TOKENS]
            fingerprint = fingerprint * 1_000_003 + from_signed(signed)
        fingerprints[in_source] = fingerprint
    return fingerprints

"""Build a run's train and eval rows: hold out, sample, mix sources by weight, shuffle and pack.

Each of these moves whole groups: `Config.group_size` consecutive examples, which are a preference
pair or a single example.
"""

import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from finetune.config.schema import Config, Source
from finetune.data.batch import BatchShape, round_up_to_tile
from finetune.data.examples import Examples, Role, Rows, from_signed
from finetune.data.packing.balance import describe_imbalance
from finetune.data.packing.pack import pack
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

MAX_GROWTH = 100  # the factor by which the sources' weights may lengthen an epoch
MAX_HELD_OUT_BESIDE_SAMPLE = 1000
_FINGERPRINT_TOKENS = 8
_SAMPLE_STREAM = 1  # keeps the draws of `data.max_examples` apart from the split and the shuffle


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows
    max_length: int  # `data.max_length`, which only a row of preference pairs may exceed
    overlap: int = 0  # held-out examples that are training examples too
    sample: Examples | None = None  # what `data.max_examples` kept, if it left any out

    def shape(self, batch_size: int) -> BatchShape:
        """Return the smallest shape of `batch_size` rows that fits any micro-batch of this data."""
        splits = [rows for rows in (self.train, self.eval) if rows]
        longest_row = max(int(rows.lengths.max()) for rows in splits)
        padded = round_up_to_tile(longest_row)
        return BatchShape(
            batch_size=batch_size,
            seq_len=padded if longest_row > self.max_length else min(self.max_length, padded),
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
            if not (desirable := rows.examples.desirable).all():
                hasher.update(desirable.tobytes())
        return hasher.hexdigest()


def build_corpus(train: Examples, held_out: Examples | None, config: Config) -> Corpus:
    """Build the rows. If `held_out` is None, the eval set is split off from `train`."""
    data, rng = config.data, np.random.default_rng(config.train.seed)
    group_size = config.group_size
    if held_out is None:
        train, held_out = hold_out(train, data.eval_fraction, rng, group_size)
    sample = None
    if data.max_examples:
        sample, held_out = _sample_splits(train, held_out, config)
        train = sample or train
    if overlap := count_overlap(train, held_out):
        log.warning(
            "%s of the %s eval examples also occur in the training set, so the held-out loss "
            "will look better than it is. Remove the duplicates",
            f"{overlap:,}",
            f"{len(held_out):,}",
        )
    train = mix_sources(train, data.train, rng, group_size)
    if imbalance := describe_imbalance(train, config):
        log.warning("%s", imbalance)
    if config.train.shuffle:
        train = _take_groups(train, rng.permutation(len(train) // group_size), group_size)
    splits, capacity = (train, held_out), data.max_length
    if group_size > 1:
        capacity = max(int(_group_lengths(s, group_size).max(initial=capacity)) for s in splits)
    train_rows, eval_rows = (_make_rows(s, group_size, data.packing, capacity) for s in splits)
    return Corpus(train_rows, eval_rows, data.max_length, overlap, sample)


def _take_groups(examples: Examples, groups: NDArray[np.integer], group_size: int) -> Examples:
    return examples.take((groups[:, None] * group_size + np.arange(group_size)).ravel())


def _group_lengths(examples: Examples, group_size: int) -> NDArray[np.int32]:
    return examples.lengths.reshape(-1, group_size).sum(axis=1, dtype=np.int32)


def _make_rows(examples: Examples, group_size: int, packing: bool, capacity: int) -> Rows:
    if not packing:
        return Rows(examples, np.full(len(examples) // group_size, group_size))
    order, sizes = array("q"), array("q")
    for row in pack(array("i", _group_lengths(examples, group_size).tobytes()), capacity):
        order.extend(row)
        sizes.append(len(row) * group_size)
    return Rows(_take_groups(examples, np.asarray(order), group_size), np.asarray(sizes))


def _starts_group(examples: Examples, group_size: int) -> NDArray[np.bool_]:
    is_rejected = examples.places["role"] == Role.REJECTED
    return ~is_rejected & (np.arange(len(examples)) % group_size == 0)


def hold_out(
    examples: Examples, fraction: float, rng: np.random.Generator, group_size: int = 1
) -> tuple[Examples, Examples]:
    """Split off a share of the groups. A pair stays together, even if KTO scores each side."""
    starts_group = _starts_group(examples, group_size)
    total = int(starts_group.sum())
    is_eval = np.zeros(total, bool)
    if fraction:
        count = min(max(round(fraction * total), 1), total - 1)
        if not count:
            unit = "pair" if len(examples) > 1 else "example"
            log.warning("data.eval_fraction: one %s cannot be split, so there is no eval set", unit)
        is_eval[rng.permutation(total)[:count]] = True
    is_eval = is_eval[np.cumsum(starts_group) - 1]
    return examples.take(~is_eval), examples.take(is_eval)


def _sample_splits(
    train: Examples, held_out: Examples, config: Config
) -> tuple[Examples | None, Examples]:
    """Return the sample of `data.max_examples`, or None if it is all of `train`, and the eval set.

    The eval set does not depend on the sample's size, so that runs of several sizes compare.
    """
    data, group_size, count = config.data, config.group_size, config.data.max_examples or 0
    unit = "pairs" if (train.places["role"] == Role.CHOSEN).sum() * 2 == len(train) else "examples"
    if (total := int(_starts_group(train, group_size).sum())) <= count:
        log.info("data.max_examples: there are only %s %s, so all are used", f"{total:,}", unit)
        return None, held_out
    sample = _draw(train, count, config, [source.weight for source in data.train])
    kept = int(_starts_group(sample, group_size).sum())
    log.info("data.max_examples: a sample of %s of %s training %s", f"{kept:,}", f"{total:,}", unit)
    limit = MAX_HELD_OUT_BESIDE_SAMPLE
    if not data.eval and (total := int(_starts_group(held_out, group_size).sum())) > limit:
        held_out = _draw(held_out, limit, config, [None])
        log.info("data.max_examples: and of %s of %s held-out ones", f"{limit:,}", f"{total:,}")
    return sample, held_out


def _draw(
    examples: Examples, count: int, config: Config, weights: Sequence[float | None]
) -> Examples:
    """Draw `count` groups, and keep their order. Without weights, a larger draw holds a smaller.

    With them, each source gives about its share of the tokens. One that is too small for its share
    is taken whole, and `mix_sources` repeats it.
    """
    starts_group = _starts_group(examples, config.group_size)
    origins = examples.places["source"][starts_group]
    order = np.random.default_rng([config.train.seed, _SAMPLE_STREAM]).permutation(len(origins))
    is_drawn = np.zeros(len(origins), bool)
    if not weights[0]:
        is_drawn[order[:count]] = True
    elif count < len(weights):
        raise InputError(
            f"data.max_examples: each of the {len(weights)} sources needs an example to have its "
            "weight. Raise it."
        )
    else:
        sizes = np.bincount(origins, minlength=len(weights))
        tokens = np.bincount(examples.places["source"], examples.lengths, len(weights))
        shares = np.array(weights) * sizes / np.maximum(tokens, 1)
        ends = np.rint((count - len(weights)) * np.cumsum(shares) / shares.sum()).astype(int)
        for source, quota in enumerate(1 + np.diff(ends, prepend=0)):
            is_drawn[order[origins[order] == source][:quota]] = True
    return examples.take(is_drawn[np.cumsum(starts_group) - 1])


def mix_sources(
    examples: Examples, sources: Sequence[Source], rng: np.random.Generator, group_size: int = 1
) -> Examples:
    """Repeat sources until each has its weight's share of the tokens. No example is left out."""
    if not sources[0].weight:
        return examples
    origins, lengths = examples.places["source"][::group_size], _group_lengths(examples, group_size)
    members = [np.flatnonzero(origins == index) for index in range(len(sources))]
    tokens = np.array([lengths[indices].sum(dtype=np.int64) for indices in members])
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
    return _take_groups(examples, np.concatenate(chosen), group_size)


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

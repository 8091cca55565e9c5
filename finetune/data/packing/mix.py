"""Decide which examples are held out, and how often the others are seen."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import Source
from finetune.data.examples import Examples, unmark
from finetune.utils.errors import InputError

log = logging.getLogger(__name__)

MOST_GROWTH = 100  # of an epoch, through weights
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
    if not passes @ tokens <= MOST_GROWTH * tokens.sum():
        raise InputError(
            f"data.train: these weights would repeat {sources[passes.argmax()].path} "
            f"{passes.max():,.0f} times, and make an epoch more than {MOST_GROWTH} times the data. "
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

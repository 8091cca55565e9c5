"""Merge the common prefixes of a step's examples, and cut the result into trees of bounded size."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune.config.schema import PAIRED_OBJECTIVES, PREFERENCE_OBJECTIVES, TrainConfig
from finetune.data.batch import (
    IGNORE_INDEX,
    TILE,
    Example,
    Row,
    Tree,
    count_tokens,
    examples_of,
    groups_of,
    prompt_length,
)
from finetune.data.examples import Rows, to_signed
from finetune.data.packing.sampler import Sampler

# A sample has at most this many steps, and after MIN_STEPS, no more once it has this many examples.
MIN_STEPS, MAX_STEPS, MAX_EXAMPLES = 4, 128, 4096
OVERHEAD_TOKENS = 512  # A micro-batch reads all weights, which takes as long as this many tokens.

Key = NDArray[np.int32]


class Merging(NamedTuple):
    """The rules by which an objective's examples may be merged into prefix trees."""

    group_size: int = 1  # This many consecutive examples stay in one tree.
    # If set, examples share only tokens that they train alike, so that each example's
    # log-probability is a sum along its path.
    by_labels: bool = False

    @classmethod
    def of(cls, objective: str) -> "Merging":
        return cls(2 if objective in PAIRED_OBJECTIVES else 1, objective in PREFERENCE_OBJECTIVES)

    def key(self, example: Example) -> Key:
        ids = example.input_ids
        return to_signed(ids, example.labels != IGNORE_INDEX) if self.by_labels else ids


def _shared(first: Key, second: Key) -> int:
    """Return how many leading tokens two examples have in common, each with the same next token."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return max((index if differs[index] else length) - 1, 0)


def merge(examples: Row, merging: Merging) -> Tree:
    """Return the examples' prefix tree. Sorting them puts each after its longest match."""
    keys = list(map(merging.key, examples))
    order = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    shared = [_shared(keys[before], keys[after]) for before, after in pairwise(order)]
    return Tree(examples, order, [0, *shared][: len(order)])


class _SortedGroups(NamedTuple):
    """Groups in the order of their first examples, with bounds on the tokens that each adds."""

    groups: list[Row]
    alone: list[int]  # to an empty tree
    following: list[int]  # to a tree that has the group before

    @classmethod
    def of(cls, examples: Row, merging: Merging) -> "_SortedGroups":
        groups = groups_of(examples, merging.group_size)
        keyed = [(group, list(map(merging.key, group))) for group in groups]
        keyed.sort(key=lambda entry: entry[1][0].tobytes())
        alone = [sum(map(len, k)) - sum(_shared(*two) for two in pairwise(k)) for _, k in keyed]
        shared = [0, *(_shared(a[1][0], b[1][0]) for a, b in pairwise(keyed))]
        following = [size - saved for size, saved in zip(alone, shared, strict=False)]
        return cls([group for group, _ in keyed], alone, following)


def trees(examples: Row, capacity: int, merging: Merging) -> Iterator[Tree]:
    """Yield trees of at most `capacity` tokens. Each has its own copy of a prefix that it needs."""
    members: list[Example] = []
    size = 0
    for group, alone, following in zip(*_SortedGroups.of(examples, merging), strict=True):
        if members and size + following > capacity:
            yield merge(members, merging)
            members = []
        size = size + following if members else alone
        members += group
    if members:
        yield merge(members, merging)


class TreeSize(NamedTuple):
    tokens: int  # in a micro-batch, padding included
    micro_batches: float  # on one rank, in the average step


class SampledSteps:
    """The prefixes of a run's first steps, from which the size of its trees is chosen.

    The sample does not depend on the run's length, so a run that is extended keeps its shape.
    """

    def __init__(self, rows: Sequence[Row], config: TrainConfig, min_tokens: int = 1) -> None:
        """`min_tokens` is the size of tree that any one group of examples needs."""
        self.min_tokens = min_tokens
        self._steps: list[tuple[list[int], list[int]]] = []
        self._sizes: dict[tuple[int, int], TreeSize] = {}
        sampler, merging = Sampler(rows, config), Merging.of(config.objective)
        count = tokens = merged = 0
        for step in range(1, min(sampler.steps_per_epoch, MAX_STEPS) + 1):
            examples = examples_of(sampler.rows(step))
            _, alone, following = _SortedGroups.of(examples, merging)
            self._steps.append((alone, following))
            count, merged = count + len(examples), merged + sum(following)
            tokens += count_tokens([examples])
            if step >= MIN_STEPS and count >= MAX_EXAMPLES:
                break
        self.saved_fraction = 1 - merged / max(tokens, 1)

    def best_size(self, max_tokens: int, world_size: int) -> TreeSize:
        """Return the size, up to `max_tokens`, at which the steps compute the fewest tokens."""
        if (max_tokens, world_size) not in self._sizes:
            largest = max(self.min_tokens, *(sum(following) for _, following in self._steps))
            tiles = np.arange(-(-self.min_tokens // TILE), -(-largest // TILE) + 1)
            sizes = np.minimum(TILE * tiles, max(max_tokens, self.min_tokens))
            sizes = np.unique(sizes)
            counts = [np.ceil(_count_trees(*step, sizes) / world_size) for step in self._steps]
            means = np.mean(counts, 0)
            best = int((means * (sizes + OVERHEAD_TOKENS)).argmin())
            self._sizes[max_tokens, world_size] = TreeSize(int(sizes[best]), float(means[best]))
        return self._sizes[max_tokens, world_size]


def _count_trees(
    alone: list[int], following: list[int], capacities: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return how many trees `trees` would yield at each of the capacities."""
    counts, sizes = np.ones_like(capacities), np.full_like(capacities, alone[0])
    for if_first, if_following in zip(alone[1:], following[1:], strict=True):
        overflows = sizes + if_following > capacities
        counts += overflows
        sizes = np.where(overflows, if_first, sizes + if_following)
    return counts


def shared_fraction(rows: Sequence[Row], config: TrainConfig) -> float:
    """Return the share of the first steps' tokens that merging each step's prefixes saves."""
    return SampledSteps(rows, config).saved_fraction


def largest_group(rows: Rows, merging: Merging) -> int:
    """Return the tokens that a tree needs for any one group, if only its prompt is shared."""
    examples, size, largest = rows.examples, merging.group_size, 0
    totals = examples.lengths.reshape(-1, size).sum(1)
    for index in np.argsort(-totals).tolist():
        if totals[index] <= largest:
            break
        group = [examples[size * index + member] for member in range(size)]
        prompts = [example.input_ids[: prompt_length(example)] for example in group]
        shared = sum(_shared(*two) for two in pairwise(prompts))
        largest = max(largest, int(totals[index]) - shared)
    return largest

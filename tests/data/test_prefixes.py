import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.schema import TrainConfig
from finetune.data.batch import IGNORE_INDEX, BatchShape, Example, collate, count_tokens, groups_of
from finetune.data.examples import Rows
from finetune.data.micro_batches import rounds
from finetune.data.prefixes import Merging, SampledSteps, largest_group, merge, trees
from finetune.ops.attention.base import tree_mask

CPU = torch.device("cpu")


def example(ids, trained_from=1):
    ids = np.array(ids, np.int32)
    return Example(ids, np.where(np.arange(len(ids)) < trained_from, IGNORE_INDEX, ids))


# With so few tokens, examples repeat, and are prefixes of each other.
EXAMPLE = st.lists(st.integers(1, 2), min_size=2, max_size=7).flatmap(
    lambda ids: st.builds(example, st.just(ids), st.integers(1, len(ids) - 1))
)
PAIRS = st.lists(st.tuples(EXAMPLE, EXAMPLE), min_size=1, max_size=5).map(lambda p: [*sum(p, ())])


def size(tree):
    return count_tokens([tree.examples]) - sum(tree.shared)


def as_batch(tree):
    return collate([tree], BatchShape(1, 8, 8, 1).as_tree(80), CPU)


def test_a_tree_holds_a_prefix_once_and_the_token_before_a_branch_for_each():
    batch = as_batch(merge([example([5, 6, 7, 8]), example([5, 6, 7, 9], 2)], Merging()))
    assert batch.input_ids[0, :7].tolist() == [5, 6, 7, 8, 7, 9, 0]
    assert batch.positions[0, :7].tolist() == [0, 1, 2, 3, 2, 3, 0]
    assert batch.ends[0, :7].tolist() == [6, 6, 4, 4, 6, 6, 7]
    assert batch.targets[0, :6].tolist() == [6, 7, 8, -100, 9, -100]
    assert batch.counts[0, :6].tolist() == [1, 2, 1, 0, 1, 0]


@given(PAIRS, st.booleans(), st.sampled_from([None, 2]))
def test_every_token_sees_its_own_example_and_trains_as_often(examples, by_labels, window):
    batch = as_batch(merge(examples, Merging(1, by_labels)))
    mask = tree_mask(batch.positions, batch.ends, window, range(80))[0, 0]
    whole, counts = tree_mask(batch.positions, batch.ends, None, range(80))[0, 0], torch.zeros(80)
    for (ids, labels, _), last in zip(examples, batch.last_tokens, strict=False):
        path = whole[last].nonzero().flatten()
        assert batch.input_ids[0, path].tolist() == ids.tolist()
        assert batch.positions[0, path].tolist() == list(range(len(ids)))
        for position, token in enumerate(path):
            assert mask[token].nonzero().flatten().equal(path[: position + 1][-(window or 0) :])
        trained = labels[1:] != IGNORE_INDEX
        assert batch.targets[0, path[:-1][trained]].tolist() == labels[1:][trained].tolist()
        counts[path[:-1][trained]] += 1
    assert counts.equal(batch.counts[0].float())
    assert (batch.targets[0] != IGNORE_INDEX).equal(counts > 0)


@given(PAIRS, st.booleans())
def test_sums_along_the_paths_count_each_example_s_own_trained_tokens(examples, shared):
    rows = [examples[:2], examples[2:]]
    plain = collate(rows, BatchShape(2, 80, 8, 10), CPU)
    batch = as_batch(merge(examples, Merging(2, by_labels=True))) if shared else plain
    sums = batch.sum_by_example(batch.targets.clamp(min=0).flatten())
    assert sums[: len(examples)].tolist() == [e.labels[1:].clip(0).sum() for e in examples]


@given(PAIRS, st.integers(14, 40), st.integers(1, 3))
def test_ranks_get_whole_pairs_in_trees_that_fit(examples, capacity, world_size):
    shape, rows = BatchShape(1, 8, 8, 1).as_tree(capacity), groups_of(examples, 2)
    by_round, is_last = zip(*rounds(rows, shape, Merging(2, True), world_size), strict=True)
    assert is_last == (*[False] * (len(is_last) - 1), True)
    assert {len(by_rank) for by_rank in by_round} == {world_size}
    found = [tree for by_rank in by_round for own in by_rank for tree in own]
    assert max(map(size, found)) <= capacity
    pairs = [tuple(map(id, pair)) for tree in found for pair in groups_of(tree.examples, 2)]
    assert sorted(pairs) == sorted(tuple(map(id, pair)) for pair in rows)


@given(PAIRS)
def test_the_smallest_tree_holds_any_pair(examples):
    pairs, merging = groups_of(examples, 2), Merging(2, True)
    needed = largest_group(Rows.of(pairs), merging)
    assert max(size(merge(pair, merging)) for pair in pairs) <= needed <= 14


@pytest.mark.parametrize(("limit", "tokens", "count"), [(4096, 1920, 1), (1500, 1408, 2)])
def test_the_tree_is_as_small_as_the_steps_allow(limit, tokens, count):
    rows = [[example([*[1] * 1000, *[2 + index] * 100])] for index in range(32)]
    steps = SampledSteps(rows, TrainConfig(batch_size=8), min_tokens=1100)
    assert steps.saved_fraction == pytest.approx(7 * 999 / 8800)
    assert steps.best_size(limit, world_size=1) == (tokens, count)
    assert len(list(trees([row[0] for row in rows[:8]], tokens, Merging()))) == count

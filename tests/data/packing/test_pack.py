import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.packing.pack import pack


@given(st.lists(st.integers(1, 50), max_size=200))
def test_each_example_lands_in_one_row_that_holds_it(lengths):
    rows = list(pack(lengths, 50))
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= 50 for row in rows)


@pytest.mark.parametrize("seed", range(10))
def test_every_row_of_short_examples_but_the_last_is_nearly_full(seed):
    lengths = np.random.default_rng(seed).lognormal(5, 0.35, 1500).astype(int)
    fills = [lengths[row].sum() / 2048 for row in pack(lengths.tolist(), 2048)]
    assert min(fills[:-1]) >= 0.99 < np.mean(fills)

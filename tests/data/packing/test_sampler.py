import numpy as np

from finetune.config.schema import TrainConfig
from finetune.data.packing.sampler import Sampler


def test_each_epoch_sees_every_row_once_in_a_new_order():
    sampler = Sampler(range(10), TrainConfig(batch_size=4, epochs=2))
    steps = [sampler.rows(step) for step in range(1, sampler.steps + 1)]
    assert list(map(len, steps)) == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(steps).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert sampler.rows(2) == steps[1]


def test_steps_win_over_epochs_and_order_is_kept_without_shuffle():
    sampler = Sampler(range(4), TrainConfig(batch_size=2, epochs=9, steps=3, shuffle=False))
    assert (sampler.steps, sampler.rows(2), sampler.rows(3)) == (3, [2, 3], [0, 1])

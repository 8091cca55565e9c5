import numpy as np
import torch

from finetune.data.batch import BatchShape, Example, collate, count_tokens, count_trained_tokens


def example(ids, labels):
    return Example(np.array(ids, np.int32), np.array(labels, np.int32))


def test_positions_restart_and_no_target_crosses_into_the_next_example():
    row = [example([5, 6, 0], [5, 6, 0]), example([7, 8, 0], [-100, -100, 0])]
    batch = collate([row], BatchShape(2, 8, 3, 2), torch.device("cpu"))
    assert batch.input_ids[0, :6].tolist() == [5, 6, 0, 7, 8, 0]
    assert batch.targets.tolist() == [[6, 0, -100, -100, 0, -100, -100, -100], [-100] * 8]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]] * 2
    assert (count_tokens([row]), count_trained_tokens([row])) == (6, 3)


def test_the_sample_spreads_over_the_tokens_with_a_target():
    row = [example([5, 6, 0], [5, 6, 0]), example([7, 8, 0], [-100, -100, 0])]
    batch = collate([row, row[1:]], BatchShape(3, 8, 3, 2), torch.device("cpu"))
    indices, counts = batch.sample.unique(return_counts=True)
    assert (indices.tolist(), counts.tolist()) == ([0, 1, 4, 9], [64] * 4)

"""Choose the numbers of scored tokens for which a run captures a CUDA graph."""

import numpy as np

from finetune.config.schema import TrainConfig
from finetune.data.batch import (
    IGNORE_INDEX,
    BatchShape,
    count_trained_tokens,
    examples_of,
    round_up_to_tile,
)
from finetune.data.examples import Rows
from finetune.data.packing.sampler import Sampler
from finetune.data.prefixes import Merging, trees

SAMPLED_ROWS, SAMPLED_MICRO_BATCHES, SAMPLED_STEPS = 256, 1024, 16
QUANTILES = (0.2, 0.6, 0.99)
MIN_SPACING = 1 / 32  # Sizes closer than this share of a micro-batch are not worth two graphs.


def scored_sizes(rows: Rows, shape: BatchShape, config: TrainConfig) -> list[int]:
    """Return the sizes of `Batch.scored` to capture a graph for, the largest first.

    The LM head runs only on trained tokens, whose number varies, and a graph has fixed shapes. The
    sizes are quantiles of that number in random micro-batches, and the whole micro-batch.
    """
    tokens = shape.batch_size * shape.seq_len
    trained = (
        _trained_in_trees(rows, shape, config) if shape.shared else _trained_in_rows(rows, shape)
    )
    sizes = [tokens]
    for size in map(round_up_to_tile, np.quantile(trained, QUANTILES[::-1])):
        if 0 < size <= sizes[-1] - MIN_SPACING * tokens:
            sizes.append(size)
    return sizes


def _trained_in_rows(rows: Rows, shape: BatchShape) -> list[int]:
    rng = np.random.default_rng(0)
    sample = rng.choice(len(rows), min(len(rows), SAMPLED_ROWS), replace=False)
    per_row = [count_trained_tokens([rows[int(index)]]) for index in sample]
    return rng.choice(per_row, (SAMPLED_MICRO_BATCHES, shape.batch_size)).sum(1).tolist()


def _trained_in_trees(rows: Rows, shape: BatchShape, config: TrainConfig) -> list[int]:
    sampler, merging, counts = Sampler(rows, config), Merging.of(config.objective), []
    for step in range(1, min(sampler.steps_per_epoch, SAMPLED_STEPS) + 1):
        for tree in trees(examples_of(sampler.rows(step)), shape.seq_len, merging):
            is_trained = np.zeros(shape.seq_len, bool)
            for index, _, path in tree.paths():
                is_trained[path[:-1]] |= tree.examples[index].labels[1:] != IGNORE_INDEX
            counts.append(int(is_trained.sum()))
    return counts
